//! MXFP4, as gpt-oss has its experts: E2M1 floats, with a power of two for each 32.

use berth_core::{error::Result, tensor::Datatype};

use super::{
    coded::{Code, Coded, Coding, Fine, RUN, unpack},
    format::{Format, Source},
};

pub const FORMAT: Format = Format { method: "mxfp4", check: |_| Ok(()), take };

fn take(source: &mut Source<'_>) -> Result<Option<Coded>> {
    if source.get("blocks").is_none() {
        return Ok(None);
    }
    let [outputs, inputs] = source.shape();
    let groups = inputs.div_ceil(RUN);
    let levels = source.take_whole("blocks", Datatype::Uint8, &[outputs, groups, RUN / 2])?;
    let exponents = source.take_whole("scales", Datatype::Uint8, &[outputs, groups])?;
    let coding = Coding { code: Code::Fp4, span: groups * RUN, fine: Some(Fine::Bf16) };
    Ok(Some(Coded::new(coding, inputs, move |output, row| {
        for (input, level) in row.levels.iter_mut().enumerate() {
            *level = unpack(levels.data(), output * groups * RUN + input, 4);
        }
        row.spans[0] = [0.5, -6.0];
        for (scale, &exponent) in row.fine.iter_mut().zip(&exponents.data()[output * groups..]) {
            *scale = u16::from(exponent) << 7;
        }
    })))
}
