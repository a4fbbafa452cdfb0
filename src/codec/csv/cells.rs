//! Text as cells, and back.

use berth_core::{bad_input, error::Result};

use super::rows::{Rows, Syntax};
use crate::numbers::is_number;

/// The text of a body that is one cell.
pub fn sole_cell(text: &str) -> Result<String> {
    let mut rows = Rows::new(text.as_bytes(), Syntax::Csv(b','));
    match (rows.next(), rows.next()) {
        (None, _) => Ok(String::new()),
        (Some(row), None) if row.width() == 1 && !row.has_open_quote => Ok(row.cells().collect()),
        _ => Err(bad_input!("a text in CSV is one cell; quote it if it has commas or line breaks")),
    }
}

/// The names in a reply's header line.
pub fn names_in(line: &[u8]) -> Vec<String> {
    let row = Rows::new(line, Syntax::Csv(b',')).next();
    row.iter().flat_map(|row| row.cells().map(str::to_owned)).collect()
}

pub fn in_quotes(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

/// Text as a cell that reads back the same.
pub fn plain_cell(text: &str, delimiter: u8) -> String {
    let needs_quotes = text.contains([delimiter.into(), '"', '\r', '\n']);
    if needs_quotes { in_quotes(text) } else { text.to_owned() }
}

/// Text as one cell on one line: a line's end becomes `\n`, and so a backslash is doubled. One is
/// also put before what a spreadsheet would run as a formula.
pub fn cell(text: &str) -> String {
    let text = text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r");
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && !is_number(text.trim());
    let text = if is_formula { format!("\\{text}") } else { text };
    let needs_quotes = text.is_empty() || text.contains([',', '"']) || text.trim() != text;
    if needs_quotes { in_quotes(&text) } else { text }
}
