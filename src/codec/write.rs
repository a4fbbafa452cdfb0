//! Tensors as JSON, JSON Lines and CSV text.

use berth_core::{
    error::Result,
    infer::Response,
    memory::Permit,
    tensor::{Element, HostTensor, TensorSpec},
};

use crate::{Encoded, csv::plain_cell, writer::Writer};

pub fn json(response: &Response, memory: &Permit) -> Result<Encoded> {
    let mut writer = Writer::for_response(response, memory);
    writer.whole(response);
    writer.finish()
}

/// One line for each row, or one line in all when the outputs have no rows in common.
pub fn json_lines(response: &Response, memory: &Permit) -> Result<Encoded> {
    let Some(rows) = response.rows() else {
        let mut whole = json(response, memory)?;
        whole.body.push(b'\n');
        return Ok(whole);
    };
    let mut writer = Writer::for_response(response, memory);
    for row in 0..rows {
        writer.check()?;
        writer.row(response, row);
        writer.text("\n");
    }
    writer.finish()
}

/// KServe v1: an item for each row, or the whole answer when the outputs have no rows in common.
pub fn predictions(response: &Response, memory: &Permit) -> Result<Encoded> {
    let mut writer = Writer::for_response(response, memory);
    writer.text(r#"{"predictions":"#);
    match response.rows() {
        Some(rows) => writer.array(0..rows, |writer, row| writer.row(response, row)),
        None => writer.whole(response),
    }
    writer.text("}");
    writer.finish()
}

/// The cells of a row of these outputs.
pub fn column_names_of(outputs: &[TensorSpec]) -> Vec<String> {
    let names = outputs.iter().flat_map(|TensorSpec { name, shape, .. }| {
        let width: u64 = shape.iter().skip(1).map(|size| size.unsigned_abs()).product();
        (0..width)
            .map(move |column| if width == 1 { name.clone() } else { format!("{name}_{column}") })
    });
    names.collect()
}

/// One line for each row, with every output flattened into it.
pub fn csv(response: &Response, with_header: bool, memory: &Permit) -> Result<Encoded> {
    let mut writer = Writer::for_response(response, memory);
    let width = |tensor: &HostTensor| tensor.row_shape().iter().product::<usize>();
    if with_header {
        writer.separated(column_names_of(&response.specs()), |writer, column| {
            writer.text(&plain_cell(&column, b','));
        });
        writer.text("\n");
    }
    let mut outputs: Vec<_> =
        response.tensors.iter().map(|tensor| (width(tensor), tensor.elements())).collect();
    for _ in 0..response.rows().unwrap_or(1) {
        writer.check()?;
        let cells = outputs.iter_mut().flat_map(|(width, elements)| elements.take(*width));
        writer.separated(cells, |writer, cell| match cell {
            Element::Float(value) if !value.is_finite() => {
                writer.text(&value.to_string().to_lowercase())
            }
            _ => writer.element(cell),
        });
        writer.text("\n");
    }
    writer.finish()
}
