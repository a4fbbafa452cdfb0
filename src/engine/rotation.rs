//! Rotary positions: turns each pair of a head's two halves by its token's angle.

use berth_checkpoint::Rope;
use tch::Tensor;

use crate::options::{Result, TensorOptions};

#[derive(Clone, Copy)]
pub struct Position {
    pub index: usize,
    /// How long its sequence is taken to be, on which some ropes' frequencies depend.
    pub length: usize,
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
            let frequencies = rope.frequencies(position.length);
            for sign in [-1.0, 1.0] {
                angles.extend(frequencies.iter().map(|each| sign * position.index as f32 * each));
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
