//! Cuts text into records.

use std::{borrow::Cow, sync::Arc};

use berth_core::{bad_input, bail, error::Result, text};

use super::{
    json,
    layout::{Layout, Records, Source},
    record::{Content, Input, Record},
    table,
};
use crate::csv::{Row, Rows, Scope};

pub struct Splitter<'a> {
    layout: &'a Layout,
    rows: Rows<'a>,
    /// The text of a [`Source::Document`], once all of it is there and until it is read.
    document: Option<&'a [u8]>,
    document_end: usize,
}

impl Records {
    /// `find` gets the body as UTF-8, which a bad record need not be.
    pub fn split(body: &[u8], find: impl FnOnce(&[u8]) -> Result<Layout>) -> Result<Self> {
        let is_binary = body.contains(&0) && str::from_utf8(body).is_err();
        let text = if text::is_utf16(body) || is_binary {
            Cow::Owned(text::decode(body)?.into_owned().into_bytes())
        } else {
            Cow::Borrowed(body)
        };
        let layout = Arc::new(find(&text)?);
        if let Some(columns) = layout.columns().filter(|_| layout.scope == Scope::Piece) {
            table::check_start(Rows::new(&text, layout.syntax), columns)?;
        }
        let all = Splitter::new(&layout, 0, &text, true).collect::<Result<_>>()?;
        Ok(Self::new(all, layout))
    }
}

impl<'a> Splitter<'a> {
    /// `bytes` follow this many `lines` of their file, and end it if `is_final`.
    pub fn new(layout: &'a Layout, lines: usize, bytes: &'a [u8], is_final: bool) -> Self {
        let is_document = matches!(layout.source, Source::Document);
        let text = if is_document { &[] } else { bytes };
        let rows = Rows::after(lines, text, layout.syntax, is_final);
        let drops_end = layout.scope == Scope::File && !layout.marks;
        Self {
            layout,
            rows: if drops_end { rows.without_empty_end() } else { rows },
            document: Some(bytes).filter(|bytes| is_document && is_final && !bytes.is_empty()),
            document_end: 0,
        }
    }

    /// Where the next record starts: the bytes and the lines before it.
    pub fn position(&self) -> (usize, usize) {
        let (bytes, lines) = self.rows.position();
        (bytes + self.document_end, lines)
    }

    /// Passes over a record or a line. Says whether there was one.
    pub fn skip_one(&mut self) -> bool {
        self.take_document().is_some() || self.rows.next().is_some()
    }

    /// As `next`, but `Some(Ok(None))` stands for a line that is no record.
    pub fn read_one(&mut self) -> Option<Result<Option<Record>>> {
        if let Some(document) = self.take_document() {
            let text = text::decode(document).map(|text| text.replace(['\r', '\n'], " "));
            return Some(Ok(Some(Record::new(1, text.map(Input::Json)))));
        }
        let row = self.rows.next()?;
        Some(self.record(row))
    }

    fn take_document(&mut self) -> Option<&'a [u8]> {
        self.document.take().inspect(|document| self.document_end = document.len())
    }

    fn record(&self, row: Row<'a>) -> Result<Option<Record>> {
        let Layout { source, id_names, marks, scope, .. } = self.layout;
        let line = row.line;
        let columns = self.layout.columns();
        if columns.is_some_and(|columns| line < columns.first_line) {
            let title = Record { line, ids: Vec::new(), content: Content::Header };
            return Ok((*scope == Scope::Piece).then_some(title));
        }
        if line == 1 && *scope == Scope::File && row.text.contains('\0') {
            bail!("it is not UTF-8 text; save it as UTF-8");
        }
        let has_cells = columns.is_some_and(|columns| !columns.is_opaque && columns.width > 1);
        if row.is_blank() || (has_cells && row.is_empty()) {
            // Where ids tell the answers apart, a gap shifts nothing.
            let may_pass = !id_names.is_empty() && (!marks || matches!(source, Source::Requests));
            if may_pass && *scope == Scope::File {
                return Ok(None);
            }
            let problem = if row.is_blank() { "it is blank" } else { "its cells are empty" };
            let error = bad_input!("{problem}, and a record is expected");
            let advice = "remove it, or keep its place with --on-bad-record mark";
            return Ok(Some(Record::new(
                line,
                Err(if *marks { error } else { error.advise(advice) }),
            )));
        }
        let is_utf8 = row.is_utf8;
        let mut record = match source {
            Source::Csv(columns) => table::record(row, &self.rows, columns, *scope)?,
            Source::JsonLines(keys) => keys.record(line, row.text.trim_start_matches('\u{feff}')),
            Source::Requests => json::request_record(line, &row.text),
            _ => Record::new(line, Ok(Input::Texts(vec![row.text.into_owned()]))),
        };
        if !is_utf8 {
            record.content = Content::Bad(bad_input!("it is not UTF-8 text; save it as UTF-8"));
        }
        Ok(Some(record))
    }
}

impl Iterator for Splitter<'_> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        std::iter::from_fn(|| self.read_one()).find_map(Result::transpose)
    }
}
