//! A matrix of weights, laid out so that a product reads it straight through. It is cut into panels
//! of two vectors' worth of outputs, and a panel holds those outputs' weights input by input.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use memmap2::{Advice, MmapMut};

use crate::{
    Isa,
    threads::{Shared, spread_over},
};

/// In 8 bits, this many inputs of one output share a scale. Their sum then fits in 32 bits.
pub const GROUP: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Fp32,
    Bf16,
    Fp16,
    Int8,
}

impl Storage {
    pub const ALL: [Self; 4] = [Self::Fp32, Self::Bf16, Self::Fp16, Self::Int8];

    /// The bytes that so many weights take.
    pub fn size_of(self, count: usize) -> usize {
        match self {
            Self::Fp32 => 4 * count,
            Self::Bf16 | Self::Fp16 => 2 * count,
            Self::Int8 => count + 4 * count / GROUP,
        }
    }
}

pub struct Packed {
    pub(super) isa: Isa,
    pub storage: Storage,
    pub inputs: usize,
    pub outputs: usize,
    pub(super) panel_width: usize,
    pub(super) panel_bytes: usize,
    /// Whole pages, which are aligned for any vector, and go back to the system with the model.
    bytes: MmapMut,
    /// In 8 bits, by panel, group and output.
    pub(super) scales: Vec<f32>,
}

impl Packed {
    /// `read` fills in the weights of one output. `None` if there is no memory for them.
    pub fn new(
        isa: Isa,
        storage: Storage,
        [outputs, inputs]: [usize; 2],
        read: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Option<Self> {
        let width = isa.panel_width();
        let panels = outputs.div_ceil(width);
        let is_int8 = storage == Storage::Int8;
        let groups = if is_int8 { inputs.div_ceil(GROUP) } else { 0 };
        let column_bytes =
            if is_int8 { inputs.next_multiple_of(2) } else { storage.size_of(inputs) };
        let panel_bytes = width * column_bytes;
        let mut bytes = MmapMut::map_anon(panels * panel_bytes).ok()?;
        // Only a hint: a product reads through more small pages than the CPU can keep track of.
        _ = bytes.advise(Advice::HugePage);
        let mut scales = vec![0.0; panels * groups * width];
        let all_scales = Shared::new(&mut scales, groups * width);
        spread_over(&mut bytes, panel_bytes.max(1), |panel, bytes| {
            // SAFETY: each panel is packed once.
            let scales = unsafe { all_scales.part(panel, 0..groups * width) };
            let mut row = vec![0.0; inputs];
            for column in 0..width.min(outputs - panel * width) {
                read(panel * width + column, &mut row);
                write_column(storage, &row, Column { index: column, width }, bytes, scales);
            }
        });
        Some(Self { isa, storage, inputs, outputs, panel_width: width, panel_bytes, bytes, scales })
    }

    #[inline(always)]
    pub(super) fn panel(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.panel_bytes..][..self.panel_bytes]
    }

    /// One output's weights, as the product sees them.
    pub fn read(&self, output: usize, row: &mut [f32]) {
        let width = self.panel_width;
        let groups = self.inputs.div_ceil(GROUP);
        let panel = output / width;
        let column = output % width;
        let bytes = self.panel(panel);
        for (input, weight) in row.iter_mut().enumerate() {
            let at = place(self.storage, input, Column { index: column, width });
            *weight = match self.storage {
                Storage::Fp32 => cast_slice(bytes)[at],
                Storage::Bf16 => bf16::from_bits(cast_slice(bytes)[at]).to_f32(),
                Storage::Fp16 => f16::from_bits(cast_slice(bytes)[at]).to_f32(),
                Storage::Int8 => {
                    f32::from(bytes[at] as i8)
                        * self.scales[(panel * groups + input / GROUP) * width + column]
                }
            };
        }
    }
}

/// One output of a panel that has `width` of them.
#[derive(Clone, Copy)]
struct Column {
    index: usize,
    width: usize,
}

/// Where a weight is in its panel, in units of its own size. [`super::lanes::Lanes`] has the reasons.
#[inline(always)]
fn place(storage: Storage, input: usize, Column { index, width }: Column) -> usize {
    match storage {
        Storage::Fp32 | Storage::Fp16 => input * width + index,
        Storage::Bf16 => input * width + 2 * (index % (width / 2)) + index / (width / 2),
        Storage::Int8 => (input / 2 * width + index) * 2 + input % 2,
    }
}

fn write_column(storage: Storage, row: &[f32], at: Column, bytes: &mut [u8], scales: &mut [f32]) {
    fn write<T: Pod>(bytes: &mut [u8], stride: usize, row: &[f32], convert: impl Fn(f32) -> T) {
        let places = cast_slice_mut::<_, T>(bytes).iter_mut().step_by(stride);
        places.zip(row).for_each(|(place, weight)| *place = convert(*weight));
    }
    let first = storage.size_of(place(storage, 0, at));
    match storage {
        Storage::Fp32 => write(&mut bytes[first..], at.width, row, |x| x),
        Storage::Bf16 => write(&mut bytes[first..], at.width, row, |x| bf16::from_f32(x).to_bits()),
        Storage::Fp16 => write(&mut bytes[first..], at.width, row, |x| f16::from_f32(x).to_bits()),
        Storage::Int8 => {
            for (group, weights) in row.chunks(GROUP).enumerate() {
                let scale = largest(weights) / 127.0;
                scales[group * at.width + at.index] = scale;
                for (input, weight) in (group * GROUP..).zip(weights) {
                    bytes[place(storage, input, at)] =
                        rounded(weight / scale.max(f32::MIN_POSITIVE)) as u8;
                }
            }
        }
    }
}

/// The largest magnitude. A NaN beats all, so that it is never rounded away.
#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    let mut bits = 0;
    for value in values {
        bits = bits.max(value.to_bits() & 0x7fff_ffff);
    }
    f32::from_bits(bits)
}

/// Adding this leaves a float no places after its point, and its low bits hold the whole number.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// For a value that fits. Unlike a cast, it can be vectorised.
#[inline(always)]
pub(super) fn rounded(value: f32) -> i16 {
    (value + ROUNDER).to_bits() as i16
}
