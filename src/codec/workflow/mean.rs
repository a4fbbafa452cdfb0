//! The mean of an ensemble's answers.

use berth_core::{
    error::{Error, Result},
    infer::Response,
    tensor::{Element, HostTensor},
};

use super::datum::Datum;

/// Of each output, element by element. Whole numbers give FP32.
pub fn mean(members: &Datum) -> Result<Datum> {
    let Datum::Map(members) = members else { return Ok(members.clone()) };
    let unlike = |name: &str, why: &str| {
        Error::internal(format!("there is no mean, since the answer of {name} {why}"))
    };
    let numbers = |(name, answer): &(String, Datum)| {
        answer.to_response().map_err(|_| unlike(name, "is not all numbers"))
    };
    let answers: Vec<Response> = members.iter().map(numbers).collect::<Result<_>>()?;
    let is_like_first = |answer: &Response| {
        let shapes = answer.tensors.iter().map(HostTensor::shape);
        answer.layout == answers[0].layout
            && shapes.eq(answers[0].tensors.iter().map(HostTensor::shape))
    };
    if let Some(odd) = answers.iter().position(|answer| !is_like_first(answer)) {
        let why = format!("has another shape than that of {}", members[0].0);
        return Err(unlike(&members[odd].0, &why));
    }
    let of_output = |(index, first): (usize, &HostTensor)| {
        let mut sums = vec![0.0; first.elements().len()];
        for answer in &answers {
            for (sum, each) in sums.iter_mut().zip(answer.tensors[index].elements()) {
                *sum += each.as_f64();
            }
        }
        let means = sums.into_iter().map(|sum| Element::Float(sum / answers.len() as f64));
        HostTensor::from_elements(first.datatype().of_mean(), first.shape().to_vec(), means)
            .ok_or_else(|| Error::internal("the mean does not fit its datatype"))
    };
    let tensors = answers[0].tensors.iter().enumerate().map(of_output).collect::<Result<_>>()?;
    Ok(Datum::of_response(&Response { layout: answers[0].layout.clone(), tensors }))
}
