//! Rotary positions: turns each pair of a head's two halves by its token's angle.

use berth_checkpoint::{Axis, Rope};
use tch::Tensor;

use crate::options::{Result, TensorOptions};

#[derive(Clone, Copy)]
pub struct Position {
    pub index: usize,
    /// How long its sequence is taken to be, on which some ropes' frequencies depend.
    pub length: usize,
    /// Within an image, its row and its column. Some ropes add them to the index.
    pub place: [usize; 2],
}

impl Position {
    pub fn new(index: usize, length: usize) -> Self {
        Self { index, length, place: [0, 0] }
    }

    /// One for each pair.
    pub fn angles(self, rope: &Rope) -> impl Iterator<Item = f32> {
        let frequencies = rope.frequencies(self.length);
        (0..frequencies.len()).map(move |pair| {
            let offset = match rope.axes.get(pair) {
                Some(Axis::Row) => self.place[0],
                Some(Axis::Column) => self.place[1],
                Some(Axis::Time) | None => 0,
            };
            (self.index + offset) as f32 * frequencies[pair]
        })
    }
}

pub struct Rotation {
    cosines: Tensor,
    /// Negative in the first half.
    sines: Tensor,
    /// How many of a head's first values are turned.
    size: i64,
}

impl Rotation {
    pub fn new(rope: &Rope, positions: &[Position], options: TensorOptions) -> Result<Self> {
        let mut angles = Vec::new();
        for position in positions {
            for sign in [-1.0, 1.0] {
                angles.extend(position.angles(rope).map(|angle| sign * angle));
            }
        }
        let size = (angles.len() / positions.len()) as i64;
        let angles = options.send(&angles)?.f_view([-1, 1, size])?;
        let finish =
            |wave: Tensor| wave.f_mul_scalar(f64::from(rope.amplitude))?.f_to_kind(options.kind);
        let cosines = finish(angles.f_cos()?)?;
        let sines = finish(angles.f_sin()?)?;
        Ok(Self { cosines, sines, size })
    }

    pub fn apply(&self, heads: Tensor) -> Result<Tensor> {
        let head_size = heads.size3()?.2;
        let mut part = heads.f_narrow(2, 0, self.size)?;
        let swapped = part.f_roll([self.size / 2], [2])?;
        let turned = part.f_mul(&self.cosines)?.f_addcmul_(&swapped, &self.sines)?;
        if self.size == head_size {
            return Ok(turned);
        }
        part.f_copy_(&turned)?;
        Ok(heads)
    }
}
