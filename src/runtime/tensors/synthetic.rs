//! Made-up inputs, for warming up and for probing. They stay within what most models accept.

use berth_core::{
    infer::{Form, Input, Request, Values},
    tensor::{Element, HostTensor},
};

use super::signature::{Column, KnownInput};

/// A request of the known shapes, whose integers are all `whole`.
pub fn request(inputs: &[KnownInput], whole: i128) -> Option<Request> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut fill = |KnownInput { spec, example_shape, .. }: &KnownInput| {
        let shape = example_shape.clone()?;
        let elements = (0..shape.iter().product()).map(|_: usize| {
            if spec.datatype.is_float() {
                Element::Float(f64::from(random.u8(1..8)) / 8.0)
            } else {
                Element::Integer(whole)
            }
        });
        let tensor = HostTensor::from_elements(spec.datatype, shape, elements)?;
        Some(Input { name: spec.name.clone(), values: Values::typed(tensor) })
    };
    let inputs: Vec<_> = inputs.iter().map(&mut fill).collect::<Option<_>>()?;
    (!inputs.is_empty()).then_some(Request { inputs, form: Form::Shaped })
}

/// A row like this one, with other values. Integers move towards zero, so indices stay in range.
pub fn vary(row: &[Column], seed: u64) -> Vec<Column> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut vary = |column: &Column| {
        let tensor = &column.values.tensor;
        let all_zero = tensor.data().iter().all(|&byte| byte == 0);
        let scale = 0.2 + 0.3 * random.f64();
        let shift = 0.25 * (1 + seed % 2) as f64;
        // Every other value stays, so that a mask never becomes all zeros.
        let stays = |index: usize| tensor.elements().len() > 1 && index as u64 % 2 == seed % 2;
        let elements = tensor.elements().enumerate().map(|(index, element)| match element {
            Element::Float(value) if value.is_finite() => {
                Element::Float(value * scale + shift * random.f64())
            }
            Element::Float(_) => Element::Float(random.f64()),
            _ if stays(index) => element,
            Element::Integer(_) if all_zero => Element::Integer(1),
            Element::Integer(value) => Element::Integer(value / (2 + i128::from(seed))),
            Element::Bool(value) => Element::Bool(!value),
        });
        with_elements(column, elements)
    };
    row.iter().map(&mut vary).collect()
}

/// This row with its floats multiplied, where their datatype can hold that.
pub fn scale(row: &[Column], factor: f64) -> Vec<Column> {
    let scale = |element| match element {
        Element::Float(value) => Element::Float(value * factor),
        other => other,
    };
    let scaled =
        |column: &Column| with_elements(column, column.values.tensor.elements().map(scale));
    row.iter().map(scaled).collect()
}

/// The column stays as it is if its datatype cannot hold them.
fn with_elements(column: &Column, elements: impl Iterator<Item = Element>) -> Column {
    let old = &column.values.tensor;
    let new = HostTensor::from_elements(old.datatype(), old.shape().to_vec(), elements);
    Column { slot: column.slot.clone(), values: Values::typed(new.unwrap_or_else(|| old.clone())) }
}
