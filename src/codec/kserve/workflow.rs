//! A workflow's inputs and answers as v2 tensors.

use berth_core::{bail, error::Result, memory::Permit, tensor::Named};

use super::{strings::Strings, tasks::OUTPUT};
use crate::workflow::Datum;

/// Several inputs become the fields of each row.
pub fn rows_of(columns: &[Strings]) -> Result<Vec<Datum>> {
    let count = columns.first().map_or(0, |first| first.elements.len());
    if columns.iter().any(|column| column.elements.len() != count) {
        bail!("each input needs the same number of elements");
    }
    let row = |index: usize| {
        let element = |column: &Strings| Datum::of_element(column.elements[index].clone());
        let field = |column: &Strings| (column.name.clone(), element(column));
        match columns {
            [only] => element(only),
            _ => Datum::Map(columns.iter().map(field).collect()),
        }
    };
    Ok((0..count).map(row).collect())
}

/// Tensors if all of the answer is numbers, and else one string.
pub fn outputs(answer: Datum, memory: &Permit) -> Result<Vec<Named>> {
    answer.to_response().map(|response| response.named()).or_else(|_| as_strings(&[answer], memory))
}

pub fn as_strings(answers: &[Datum], memory: &Permit) -> Result<Vec<Named>> {
    let elements =
        answers.iter().map(|answer| Ok(answer.to_body(None, memory)?.1)).collect::<Result<_>>()?;
    Ok(vec![Strings::flat_output(OUTPUT, elements)])
}
