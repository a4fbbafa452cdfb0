//! ggml's blocks, as GGUF files have them. Their scales are in FP16.

use berth_core::{error::Result, tensor::Datatype};
use half::f16;

use super::{
    coded::{Code, Coded, CodedRow, Coding, Fine, RUN},
    format::{Format, Source},
};

pub const FORMAT: Format = Format { method: "gguf", check: |_| Ok(()), take };

/// Ends the name of a tensor that has each input's column, where the converter has moved them.
pub const PLACES: &str = "places";

/// The block of a K type, whose groups have small scales of their own.
const SUPER: usize = 256;

pub struct Type {
    pub number: u32,
    pub name: &'static str,
    pub block: usize,
    pub block_bytes: usize,
    code: Code,
    scales: Scales,
    /// Given a block, and its index in the row.
    read: fn(&[u8], usize, &mut CodedRow),
}

#[derive(Clone, Copy)]
enum Scales {
    /// A step for each block, about a fixed middle.
    Step,
    /// A step and a least value for each block.
    Both,
    /// The same, and a byte for each in every group.
    Nested,
}

#[rustfmt::skip]
pub const TYPES: [Type; 8] = [
    Type { number: 2, name: "Q4_0", block: RUN, block_bytes: 18, code: Code::Bits4, scales: Scales::Step, read: q4_0 },
    Type { number: 3, name: "Q4_1", block: RUN, block_bytes: 20, code: Code::Bits4, scales: Scales::Both, read: q4_1 },
    Type { number: 6, name: "Q5_0", block: RUN, block_bytes: 22, code: Code::Bits5, scales: Scales::Step, read: q5_0 },
    Type { number: 7, name: "Q5_1", block: RUN, block_bytes: 24, code: Code::Bits5, scales: Scales::Both, read: q5_1 },
    Type { number: 8, name: "Q8_0", block: RUN, block_bytes: 34, code: Code::Bits8, scales: Scales::Step, read: q8_0 },
    Type { number: 12, name: "Q4_K", block: SUPER, block_bytes: 144, code: Code::Bits4, scales: Scales::Nested, read: q4_k },
    Type { number: 13, name: "Q5_K", block: SUPER, block_bytes: 176, code: Code::Bits5, scales: Scales::Nested, read: q5_k },
    Type { number: 14, name: "Q6_K", block: SUPER, block_bytes: 210, code: Code::Bits6, scales: Scales::Nested, read: q6_k },
];

/// For a type that is not among them.
pub fn name_of(number: u32) -> String {
    const NAMES: [(u32, &str); 14] = [
        (10, "Q2_K"),
        (11, "Q3_K"),
        (16, "IQ2_XXS"),
        (17, "IQ2_XS"),
        (18, "IQ3_XXS"),
        (19, "IQ1_S"),
        (20, "IQ4_NL"),
        (21, "IQ3_S"),
        (22, "IQ2_S"),
        (23, "IQ4_XS"),
        (29, "IQ1_M"),
        (34, "TQ1_0"),
        (35, "TQ2_0"),
        (39, "MXFP4"),
    ];
    NAMES
        .iter()
        .find(|known| known.0 == number)
        .map_or(format!("of ggml's type {number}"), |known| known.1.into())
}

fn take(source: &mut Source<'_>) -> Result<Option<Coded>> {
    let Some(kind) = TYPES.iter().find(|kind| source.get(kind.name).is_some()) else {
        return Ok(None);
    };
    let [outputs, inputs] = source.shape();
    let row_bytes = inputs.div_ceil(kind.block) * kind.block_bytes;
    let blocks = source.take_whole(kind.name, Datatype::Uint8, &[outputs, row_bytes])?;
    if !inputs.is_multiple_of(kind.block) {
        let name = source.name(kind.name);
        return Err(source.tensors.mismatch(format_args!("{name} does not have {inputs} columns")));
    }
    let (span, fine) = match kind.scales {
        Scales::Step => (inputs, Some(Fine::Fp16)),
        Scales::Both => (RUN, None),
        Scales::Nested => (SUPER, Some(Fine::Bytes)),
    };
    let read = kind.read;
    let block_bytes = kind.block_bytes;
    let mut coded =
        Coded::new(Coding { code: kind.code, span, fine }, inputs, move |output, row| {
            let own = &blocks.data()[output * row_bytes..][..row_bytes];
            for (index, block) in own.chunks_exact(block_bytes).enumerate() {
                read(block, index, row);
            }
        });
    coded.order = source.take_order(PLACES, 1)?;
    Ok(Some(coded))
}

fn bits(bytes: &[u8]) -> u16 {
    u16::from_le_bytes([bytes[0], bytes[1]])
}

fn float(bytes: &[u8]) -> f32 {
    f16::from_bits(bits(bytes)).to_f32()
}

/// The low halves of the bytes come first, and then the high ones.
fn nibbles(bytes: &[u8], levels: &mut [u8]) {
    let (first, second) = levels.split_at_mut(bytes.len());
    for ((byte, low), high) in bytes.iter().zip(first).zip(second) {
        *low = byte & 15;
        *high = byte >> 4;
    }
}

/// Each level's fifth bit, and then the rest.
fn five_bits(bytes: &[u8], levels: &mut [u8]) {
    nibbles(&bytes[4..], levels);
    for (index, level) in levels[..RUN].iter_mut().enumerate() {
        *level |= (bytes[index / 8] >> (index % 8) & 1) << 4;
    }
}

fn about(middle: f32, block: &[u8], index: usize, row: &mut CodedRow) {
    row.spans[0] = [1.0, -middle];
    row.fine[index] = bits(block);
}

fn q4_0(block: &[u8], index: usize, row: &mut CodedRow) {
    about(8.0, block, index, row);
    nibbles(&block[2..], &mut row.levels[index * RUN..]);
}

fn q4_1(block: &[u8], index: usize, row: &mut CodedRow) {
    row.spans[index] = [float(block), float(&block[2..])];
    nibbles(&block[4..], &mut row.levels[index * RUN..]);
}

fn q5_0(block: &[u8], index: usize, row: &mut CodedRow) {
    about(16.0, block, index, row);
    five_bits(&block[2..], &mut row.levels[index * RUN..]);
}

fn q5_1(block: &[u8], index: usize, row: &mut CodedRow) {
    row.spans[index] = [float(block), float(&block[2..])];
    five_bits(&block[4..], &mut row.levels[index * RUN..]);
}

fn q8_0(block: &[u8], index: usize, row: &mut CodedRow) {
    about(128.0, block, index, row);
    for (level, signed) in row.levels[index * RUN..].iter_mut().zip(&block[2..]) {
        *level = signed ^ 128;
    }
}

/// Two scales, 12 bytes with two 6-bit ones for each group, and at the end the levels' low bits.
fn q4_k(block: &[u8], index: usize, row: &mut CodedRow) {
    row.spans[index] = [float(block), -float(&block[2..])];
    let packed = &block[4..16];
    for group in 0..4 {
        let [step, least, low] = [0, 4, 8].map(|start| packed[start + group]);
        row.fine[8 * index + group] = bits(&[step & 63, least & 63]);
        row.fine[8 * index + group + 4] =
            bits(&[low & 15 | step >> 6 << 4, low >> 4 | least >> 6 << 4]);
    }
    let levels = row.levels[index * SUPER..].chunks_exact_mut(2 * RUN);
    for (bytes, levels) in block[block.len() - SUPER / 2..].chunks_exact(RUN).zip(levels) {
        nibbles(bytes, levels);
    }
}

/// Between those, each byte has one place's fifth bit for every group.
fn q5_k(block: &[u8], index: usize, row: &mut CodedRow) {
    q4_k(block, index, row);
    for (group, levels) in row.levels[index * SUPER..][..SUPER].chunks_exact_mut(RUN).enumerate() {
        for (level, high) in levels.iter_mut().zip(&block[16..]) {
            *level |= (high >> group & 1) << 4;
        }
    }
}

/// The low four bits of each half, their high two, a signed scale for each 16, and the step.
fn q6_k(block: &[u8], index: usize, row: &mut CodedRow) {
    let step = float(&block[208..]);
    row.spans[index] = [step, -32.0 * step];
    for (fine, &scale) in row.fine[16 * index..].iter_mut().zip(&block[192..208]) {
        *fine = bits(&[scale; 2]);
    }
    for (half, levels) in
        row.levels[index * SUPER..][..SUPER].chunks_exact_mut(SUPER / 2).enumerate()
    {
        nibbles(&block[64 * half..][..64], levels);
        for (quarter, levels) in levels.chunks_exact_mut(RUN).enumerate() {
            for (level, high) in levels.iter_mut().zip(&block[128 + RUN * half..]) {
                *level |= (high >> (2 * quarter) & 3) << 4;
            }
        }
    }
}
