//! Weights as levels and scales: for the CPU's kernels, or as tensors that libtorch expands each
//! time that their layer runs.

use berth_checkpoint::{Code, CodedPart, CodedRow, Coding, Fine, Shape, WeightPart};
use berth_kernels::{Isa, Packed, Packing, spread};
use parking_lot::Mutex;
use tch::{Kind, Tensor};

use crate::options::{Result, TensorOptions};

/// It bounds the floats that an expansion holds beside its result.
const VALUES_AT_ONCE: usize = 1 << 24;

pub fn pack(isa: Isa, part: &CodedPart<'_>, shape: Shape) -> Option<Packed> {
    Packed::coded(isa, part.coding, shape.of_matrix(), part.order.clone(), &|row| part.read(row))
}

pub fn size_of(weight: &WeightPart<'_>, is_packed: bool) -> usize {
    let Some(part) = weight.levels() else { return 0 };
    let rows = weight.shape().of_matrix()[0];
    match is_packed {
        true => Packing::Coded(part.coding).size_of([rows, part.columns.len()]),
        false => rows * row_bytes(&part).iter().sum::<usize>(),
    }
}

fn has_nibbles(code: Code) -> bool {
    matches!(code, Code::Bits4 | Code::Fp4 | Code::Nf4)
}

/// Of the spans' scales, the finer ones, and the levels.
fn row_bytes(CodedPart { coding, columns, .. }: &CodedPart<'_>) -> [usize; 3] {
    let columns = columns.len();
    [
        columns.div_ceil(coding.span) * 8,
        coding.fine.map_or(0, |_| columns / coding.code.group() * 2),
        if has_nibbles(coding.code) { columns / 2 } else { columns },
    ]
}

/// Takes some rows of a tensor that has one for each output.
type Pick<'a> = dyn Fn(&Tensor) -> Result<Tensor, tch::TchError> + 'a;

pub struct CodedMatrix {
    pub coding: Coding,
    /// Each has a row of bytes for each output.
    spans: Tensor,
    fine: Tensor,
    pub levels: Tensor,
    /// What each value of a byte of levels stands for: one number, or two.
    table: Tensor,
    /// For each input, its column.
    pub columns: Option<Tensor>,
    pub inputs: usize,
}

// SAFETY: only its lane's thread uses it, and nothing writes to it.
unsafe impl Sync for CodedMatrix {}

impl CodedMatrix {
    pub fn upload(part: &CodedPart<'_>, shape: Shape, options: TensorOptions) -> Result<Self> {
        let [rows, inputs] = shape.of_matrix();
        let Coding { code, .. } = part.coding;
        let widths = row_bytes(part);
        let all = Mutex::new(widths.map(|width| vec![0_u8; rows * width]));
        spread(rows, &|run| {
            for row in run {
                let CodedRow { mut levels, spans, fine } = part.read(row);
                if has_nibbles(code) {
                    levels = levels.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect();
                }
                let own = [bytemuck::cast_slice(&spans), bytemuck::cast_slice(&fine), &levels[..]];
                for (all, own) in all.lock().iter_mut().zip(own) {
                    all[row * own.len()..][..own.len()].copy_from_slice(own);
                }
            }
        });
        let [spans, fine, levels] = all.into_inner().map(|bytes| {
            let shape = [rows, bytes.len() / rows].map(|size| size as i64);
            Tensor::f_from_slice(&bytes)?.f_view(shape)?.f_to_device(options.device)
        });
        let value = |level| code.value(level);
        let table = match has_nibbles(code) {
            true => {
                Vec::from_iter((0..=255).flat_map(|byte: u8| [value(byte & 15), value(byte >> 4)]))
            }
            false => Vec::from_iter((0..=255).map(value)),
        };
        let columns = part.order.as_ref().map(|order| {
            let mut columns = Vec::from_iter(0..order.len());
            columns.sort_by_key(|&column| order[column]);
            options.indices(columns.into_iter().take(inputs))
        });
        Ok(Self {
            coding: part.coding,
            spans: spans?,
            fine: fine?,
            levels: levels?,
            table: options.send(&table)?.f_view([256, -1])?,
            columns: columns.transpose()?,
            inputs,
        })
    }

    pub fn rows(&self, indices: &Tensor, kind: Kind) -> Result<Tensor> {
        Ok(self.values(&|all| all.f_index_select(0, indices))?.f_to_kind(kind)?)
    }

    pub fn expand(&self, options: TensorOptions) -> Result<Tensor> {
        let whole = options.empty(self.levels.size2()?.0 as usize, self.inputs)?;
        let mut start = 0;
        for mut piece in whole.f_split(VALUES_AT_ONCE.div_ceil(self.inputs) as i64, 0)? {
            let count = piece.size2()?.0;
            piece.f_copy_(&self.values(&|all| all.f_narrow(0, start, count))?)?;
            start += count;
        }
        Ok(whole)
    }

    /// In FP32, for the rows that `pick` takes.
    fn values(&self, pick: &Pick<'_>) -> Result<Tensor> {
        let levels = pick(&self.levels)?;
        let rows = levels.size2()?.0;
        let values =
            self.table.f_index_select(0, &levels.f_flatten(0, 1)?.f_to_kind(Kind::Int)?)?;
        let mut values = values.f_view([rows, -1, self.coding.code.group() as i64])?;
        let scales = self.scales(pick)?;
        let values =
            values.f_mul_(&scales.f_narrow(2, 0, 1)?)?.f_add_(&scales.f_narrow(2, 1, 1)?)?;
        let values = values.f_flatten(1, 2)?;
        Ok(match &self.columns {
            Some(columns) => values.f_index_select(1, columns)?,
            None => values,
        })
    }

    /// For each of those rows, each group's `step` and `least`.
    pub fn scales(&self, pick: &Pick<'_>) -> Result<Tensor> {
        let Coding { code, span, fine } = self.coding;
        let columns = self.levels.size2()?.1 << u8::from(has_nibbles(code));
        let groups = columns / code.group() as i64;
        let scales = pick(&self.spans)?.f_view_dtype(Kind::Float)?.f_unflatten(1, [-1, 2])?;
        let scales = scales.f_repeat_interleave_self_int((span / code.group()) as i64, 1, None)?;
        let scales = scales.f_narrow(1, 0, groups)?;
        let kind = match fine {
            None => return Ok(scales),
            Some(Fine::Fp16) => Kind::Half,
            Some(Fine::Bf16) => Kind::BFloat16,
            Some(Fine::Bytes) => Kind::Int8,
        };
        Ok(scales.f_mul(&pick(&self.fine)?.f_view_dtype(kind)?.f_unflatten(1, [groups, -1])?)?)
    }
}
