//! Records as the rows of one request.

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result},
    format::Format,
    infer::Form,
};

use super::{layout::Layout, record::Input};
use crate::{
    CsvHeader, Decoded, Hints,
    csv::{Columns, Scope, Table, is_figure, looks_like_header},
    decoded::DatatypeOf,
    json::decode_records,
    numbers::Numbers,
};

/// Each row must get the answer that it would get alone. An error names no line, since a failed
/// run is halved to find it.
pub fn decode_rows(
    rows: &[Input],
    layout: &Layout,
    datatype_of: DatatypeOf<'_>,
) -> Result<Decoded> {
    let hints = Hints { datatype_of, csv_header: CsvHeader::default() };
    let mut decoded = match (rows, layout.columns()) {
        (_, Some(columns)) => decode_csv(rows, columns, layout.scope, hints)?,
        ([Input::Numbers(batch, first), ..], _) => {
            batch.decode(*first..first + rows.len(), hints)?
        }
        ([Input::File(_, file)], _) if Format::recognise(file) == Some(Format::Npy) => {
            return crate::decode(Format::Npy, file, hints);
        }
        ([Input::Json(_), ..], _) => decode_records(
            rows.iter().map(|row| Ok((None, row.json().unwrap_or_default()))),
            hints,
        )?,
        _ => bail!("the model takes only numbers"),
    };
    decoded.request.form = Form::SeparateRecords;
    Ok(decoded)
}

fn decode_csv(
    rows: &[Input],
    columns: &Columns,
    scope: Scope,
    hints: Hints<'_>,
) -> Result<Decoded> {
    let numbers = Numbers::new((hints.datatype_of)("", 0));
    let mut table = Table::new(numbers, columns.delimiter, columns.has_decimal_point);
    for row in rows {
        let Input::Csv(row) = row else { continue };
        let picks = (!columns.takes_all_of(row)).then_some(&columns.choice.inputs[..]);
        table.push(row, picks).map_err(|error| {
            // Where the model gets every cell, a row may have any width.
            let cells = picks.map_or_else(|| row.cells().collect(), |_| columns.inputs_of(row));
            if row.line == 1 && columns.may_have_header && looks_like_header(cells.iter().copied())
            {
                stray_header(scope)
            } else if cells.len() > 1 && !cells.into_iter().any(is_figure) {
                bad_input!("its input cells are not numbers")
            } else {
                error
            }
        })?;
    }
    table.ambiguity().map_or_else(|| table.finish(), Err)
}

fn stray_header(scope: Scope) -> Error {
    let error = Error::new(Kind::StrayHeader, "this looks like a header, not numbers");
    error.advise(match scope {
        Scope::File => "remove it, or set --header-line 1",
        Scope::Body | Scope::Piece => {
            "remove it, or declare it with --csv-header or, in a request, with \
             Content-Type: text/csv; header=present"
        }
    })
}
