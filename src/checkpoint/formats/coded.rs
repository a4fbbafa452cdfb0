//! What every quantised format comes to. A weight is `step * level + least`, where each span of a
//! row has its own `step` and `least`, and each group within it may multiply them.

/// Spans, and rows as the engine keeps them, are multiples of this.
pub const RUN: usize = 32;

/// What a level stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    /// Itself, in so many bits.
    Bits4,
    Bits5,
    Bits6,
    Bits8,
    /// An E2M1 float, doubled and raised by 12.
    Fp4,
    /// One of bitsandbytes' quantiles. It has no `least`.
    Nf4,
    /// An E4M3 float. It has no `least`.
    Fp8,
}

/// The 16 bits by which each group multiplies its span's `step` and `least`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fine {
    Fp16,
    Bf16,
    /// A signed byte for each of the two.
    Bytes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Coding {
    pub code: Code,
    pub span: usize,
    pub fine: Option<Fine>,
}

pub struct CodedRow {
    pub levels: Vec<u8>,
    /// Each `step` and `least`.
    pub spans: Vec<[f32; 2]>,
    pub fine: Vec<u16>,
}

type Fill = dyn Fn(usize, &mut CodedRow) + Send + Sync;

pub struct Coded {
    pub coding: Coding,
    inputs: usize,
    /// For each column, its input, where spans are not of neighbouring inputs.
    pub order: Option<Vec<u32>>,
    fill: Box<Fill>,
}

impl Code {
    pub fn group(self) -> usize {
        if self == Self::Bits6 { RUN / 2 } else { RUN }
    }
}

impl Coded {
    /// `fill` is given a row's number, and a row of the right size, with a level for each input.
    pub fn new(
        coding: Coding,
        inputs: usize,
        fill: impl Fn(usize, &mut CodedRow) + Send + Sync + 'static,
    ) -> Self {
        Self { coding, inputs, order: None, fill: Box::new(fill) }
    }

    /// Its levels are filled up to whole runs.
    pub fn read(&self, index: usize) -> CodedRow {
        let Coding { code, span, fine } = self.coding;
        let columns = self.inputs.next_multiple_of(RUN);
        let mut row = CodedRow {
            levels: vec![0; self.inputs],
            spans: vec![[0.0; 2]; columns.div_ceil(span)],
            fine: vec![0; fine.map_or(0, |_| columns / code.group())],
        };
        (self.fill)(index, &mut row);
        if let Some(order) = &self.order {
            row.levels = order.iter().map(|&input| row.levels[input as usize]).collect();
        }
        row.levels.resize(columns, 0);
        row
    }
}

/// The number at this place, in a list of numbers of `bits` each, from the lowest bits on.
pub fn unpack(bytes: &[u8], index: usize, bits: usize) -> u8 {
    if bits == 8 { bytes[index] } else { bytes[index / 2] >> (index % 2 * 4) & 15 }
}
