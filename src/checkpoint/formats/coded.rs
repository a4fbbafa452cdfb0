//! What every quantised format comes to. A weight is `step * level + least`, where each span of a
//! row has its own `step` and `least`, and each group within it may multiply them.

pub use berth_kernels::{Code, CodedRow, Coding, Fine, RUN};

type Fill = dyn Fn(usize, &mut CodedRow) + Send + Sync;

pub struct Coded {
    pub coding: Coding,
    inputs: usize,
    /// For each column, its input, where spans are not of neighbouring inputs.
    pub order: Option<Vec<u32>>,
    fill: Box<Fill>,
}

impl Coded {
    /// `fill` is given a row's number, and a row of the right size, with a level for each column.
    pub fn new(
        coding: Coding,
        inputs: usize,
        fill: impl Fn(usize, &mut CodedRow) + Send + Sync + 'static,
    ) -> Self {
        Self { coding, inputs, order: None, fill: Box::new(fill) }
    }

    /// For a `fill` whose levels are by input, and whose spans are of the inputs in this order.
    pub fn sorted(self, order: Option<Vec<u32>>) -> Self {
        let Some(inputs) = order.clone() else { return self };
        let by_input = self.fill;
        let fill = Box::new(move |index, row: &mut CodedRow| {
            by_input(index, row);
            row.levels = inputs.iter().map(|&input| row.levels[input as usize]).collect();
        });
        Self { order, fill, ..self }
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
        row.levels.resize(columns, 0);
        row
    }
}

/// The number at this place, in a list of numbers of `bits` each, from the lowest bits on.
pub fn unpack(bytes: &[u8], index: usize, bits: usize) -> u8 {
    if bits == 8 { bytes[index] } else { bytes[index / 2] >> (index % 2 * 4) & 15 }
}
