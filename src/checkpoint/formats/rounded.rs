//! `--quantize` as levels: each weight goes to the nearest.

use berth_core::{bad_input, error::Result, tensor::Quantization};
use berth_kernels::largest;

use super::{
    bitsandbytes,
    coded::{Code, Coded, Coding, RUN},
    dense::Dense,
};
use crate::modules::Module;

const NF4_BLOCK: usize = 64;
/// Halfway between neighbouring levels.
const NF4_BORDERS: [f32; 15] = [
    -0.848_096_4,
    -0.610_632_9,
    -0.459_995_27,
    -0.339_679_43,
    -0.234_607_4,
    -0.137_911_73,
    -0.045_525_018,
    0.039_790_15,
    0.120_255_25,
    0.203_521_25,
    0.292_013_77,
    0.389_312_54,
    0.501_663_4,
    0.642_786_9,
    0.861_478_4,
];

pub fn levels(floats: Dense, quantization: Quantization, module: &Module) -> Result<Coded> {
    let shape @ [_, inputs] = module.shape.of_matrix();
    match quantization {
        Quantization::Int8 | Quantization::W8a8 => Ok(whole(floats, inputs, Code::Bits8, 4 * RUN)),
        Quantization::Int4 => Ok(whole(floats, inputs, Code::Bits4, 2 * RUN)),
        Quantization::Nf4 => nf4(floats, shape).ok_or_else(|| {
            let path = &module.path;
            bad_input!("--quantize nf4 cannot be used: {path} has {inputs} inputs, and not a multiple of {RUN}")
        }),
    }
}

/// 8 bits lie evenly about zero, as on a CPU. 4 bits cover just their span's range.
fn whole(floats: Dense, inputs: usize, code: Code, span: usize) -> Coded {
    Coded::new(Coding { code, span, fine: None }, inputs, move |output, row| {
        let mut values = vec![0.0; inputs];
        floats.read(output, 0, &mut values);
        for ((values, levels), scales) in
            values.chunks(span).zip(row.levels.chunks_mut(span)).zip(&mut row.spans)
        {
            let most = largest(values);
            let [step, least] = if code == Code::Bits8 || most.is_nan() {
                [most / 127.0, -most]
            } else {
                let least = values.iter().copied().fold(most, f32::min);
                [(values.iter().copied().fold(least, f32::max) - least) / 15.0, least]
            };
            *scales = [step, least];
            for (level, value) in levels.iter_mut().zip(values) {
                *level = ((value - least) / step + 0.5) as u8;
            }
        }
    })
}

/// As bitsandbytes does it without double quantisation.
fn nf4(floats: Dense, [outputs, inputs]: [usize; 2]) -> Option<Coded> {
    let coding @ Coding { span, .. } = bitsandbytes::coding(NF4_BLOCK, inputs)?;
    Some(Coded::new(coding, inputs, move |output, row| {
        for (index, (levels, scales)) in row.levels.chunks_mut(span).zip(&mut row.spans).enumerate()
        {
            let start = output * inputs + index * span;
            let first = start / NF4_BLOCK * NF4_BLOCK;
            let mut block = [0.0; NF4_BLOCK];
            for (at, values) in (first..outputs * inputs).step_by(span).zip(block.chunks_mut(span))
            {
                floats.read(at / inputs, at % inputs, values);
            }
            scales[0] = largest(&block);
            let inverse = 1.0 / scales[0];
            for (level, value) in levels.iter_mut().zip(&block[start - first..]) {
                *level =
                    NF4_BORDERS.iter().filter(|&&border| value * inverse > border).count() as u8;
            }
        }
    }))
}
