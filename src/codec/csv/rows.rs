//! Cuts text into rows and cells, as Python's `csv` does, and keeps count of lines and bytes.

use std::{
    borrow::Cow,
    io::{Cursor, SeekFrom},
};

use berth_core::text::BYTE_ORDER_MARK;
use csv::{ByteRecord, Position, Reader, ReaderBuilder, StringRecord};

/// A quote that is still open after this many bytes is taken for a stray one.
const LONGEST_SPAN: usize = 16 << 20;

#[derive(Clone, Copy)]
pub enum Syntax {
    /// With this delimiter.
    Csv(u8),
    /// With this ending. Quotes mean nothing.
    Lines(u8),
}

#[derive(Clone)]
pub struct Row<'a> {
    /// Where it starts, counted from 1.
    pub line: usize,
    /// As it was written, without its end.
    pub text: Cow<'a, str>,
    pub is_utf8: bool,
    /// A quote is not closed, and the row is only its first line.
    pub has_open_quote: bool,
    delimiter: u8,
    /// `None` if it has no quotes.
    quoted: Option<StringRecord>,
}

pub struct Rows<'a> {
    bytes: &'a [u8],
    syntax: Syntax,
    /// Otherwise more may follow, and a row that may be cut short is not read.
    is_final: bool,
    /// Blank lines after this are nothing.
    content_end: usize,
    position: usize,
    lines: usize,
    /// A stray quote has been followed this far, and no other is, which keeps the cost linear.
    searched: usize,
    parser: Option<Reader<Cursor<&'a [u8]>>>,
}

impl Syntax {
    pub fn lines_of(text: &[u8]) -> Self {
        let has_only = |ending, other| text.contains(&ending) && !text.contains(&other);
        Self::Lines(if has_only(b'\r', b'\n') { b'\r' } else { b'\n' })
    }
}

impl Row<'_> {
    pub fn cells(&self) -> impl Iterator<Item = &str> + Clone {
        let plain = self.quoted.is_none().then(|| self.text.split(char::from(self.delimiter)));
        plain.into_iter().flatten().chain(self.quoted.iter().flatten())
    }

    pub fn width(&self) -> usize {
        let count = || memchr::memchr_iter(self.delimiter, self.text.as_bytes()).count() + 1;
        self.quoted.as_ref().map_or_else(count, StringRecord::len)
    }

    pub fn has_quotes(&self) -> bool {
        self.quoted.is_some()
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim_start().is_empty()
    }

    /// Blank, or with nothing but delimiters.
    pub fn is_empty(&self) -> bool {
        let is_filler = |letter: char| letter.is_whitespace() || letter == self.delimiter.into();
        self.text.chars().all(is_filler)
    }

    pub fn into_owned(self) -> Row<'static> {
        Row { text: self.text.into_owned().into(), ..self }
    }
}

impl<'a> Rows<'a> {
    pub fn new(bytes: &'a [u8], syntax: Syntax) -> Self {
        Self::after(0, bytes, syntax, true)
    }

    /// `bytes` follow this many `lines` of their file.
    pub fn after(lines: usize, bytes: &'a [u8], syntax: Syntax, is_final: bool) -> Self {
        let last = bytes.iter().rposition(|byte| !b"\r\n \x1a".contains(byte));
        let has_mark = lines == 0 && bytes.starts_with(BYTE_ORDER_MARK);
        Self {
            bytes,
            syntax,
            is_final,
            content_end: last.map_or(0, |last| last + 1),
            position: if has_mark { BYTE_ORDER_MARK.len() } else { 0 },
            lines,
            searched: 0,
            parser: None,
        }
    }

    /// Spreadsheets leave rows of nothing but delimiters at the end.
    pub fn without_empty_end(self) -> Self {
        let Syntax::Csv(delimiter) = self.syntax else { return self };
        let is_content = |byte: &u8| *byte != delimiter && !b"\r\n ".contains(byte);
        let last = self.bytes[..self.content_end].iter().rposition(is_content);
        Self { content_end: last.map_or(0, |last| last + 1), ..self }
    }

    /// Where the next row starts: the bytes and the lines before it.
    pub fn position(&self) -> (usize, usize) {
        (self.position, self.lines)
    }

    /// The rows that have yet to be read.
    pub fn rest(&self) -> Self {
        Self { parser: None, ..*self }
    }

    fn line_end(&self, from: usize) -> usize {
        let rest = &self.bytes[from..];
        let end = match self.syntax {
            Syntax::Csv(_) => memchr::memchr2(b'\n', b'\r', rest),
            Syntax::Lines(ending) => memchr::memchr(ending, rest),
        };
        from + end.unwrap_or(rest.len())
    }

    /// Python on Windows ends lines with two CRs and an LF, unless it is told not to.
    fn next_start(&self, end: usize) -> Option<usize> {
        match &self.bytes[end..] {
            [b'\r', b'\r', b'\n', ..] => Some(end + 3),
            [b'\r', b'\n', ..] => Some(end + 2),
            [] | [b'\r'] | [b'\r', b'\r'] if !self.is_final => None,
            [] => Some(end),
            _ => Some(end + 1),
        }
    }

    /// The first row of `text`, and its length.
    fn parse(&mut self, text: &'a [u8], delimiter: u8) -> (ByteRecord, usize) {
        let parser = self.parser.get_or_insert_with(|| {
            let mut builder = ReaderBuilder::new();
            builder.delimiter(delimiter).flexible(true).buffer_capacity(256);
            let mut parser = builder.from_reader(Cursor::new(text));
            parser.set_byte_headers(ByteRecord::new());
            parser
        });
        *parser.get_mut() = Cursor::new(text);
        let mut cells = ByteRecord::with_capacity(256, 8);
        // Neither can fail on bytes in memory.
        _ = parser.seek_raw(SeekFrom::Start(0), Position::new());
        _ = parser.read_byte_record(&mut cells);
        let read = &text[..parser.position().byte() as usize];
        let length = read.iter().rposition(|byte| !b"\r\n".contains(byte));
        (cells, length.map_or(0, |last| last + 1))
    }

    /// For a row whose first line ends within quotes: its cells and its end, if they are closed.
    /// `None` if that is not known yet.
    fn parse_lines(&mut self, delimiter: u8) -> Option<Option<(ByteRecord, usize)>> {
        let start = self.position;
        if start < self.searched {
            return Some(None);
        }
        let bytes = self.bytes;
        let span = &bytes[start..bytes.len().min(start + LONGEST_SPAN)];
        let (cells, length) = self.parse(span, delimiter);
        let is_cut = span[length..].iter().all(|byte| b"\r\n".contains(byte));
        if is_cut && !self.is_final && span.len() < LONGEST_SPAN {
            return None;
        }
        let text = &span[..length];
        let is_closed = length < LONGEST_SPAN && !ends_within_quotes(text, &cells, delimiter);
        if is_closed && is_well_quoted(text, &cells) {
            return Some(Some((cells, start + length)));
        }
        self.searched = start + memchr::memrchr2(b'\n', b'\r', text).unwrap_or(0);
        Some(None)
    }
}

impl<'a> Iterator for Rows<'a> {
    type Item = Row<'a>;

    fn next(&mut self) -> Option<Row<'a>> {
        let bytes = self.bytes;
        let start = self.position;
        if start >= self.content_end {
            return None;
        }
        let mut end = self.line_end(start);
        self.next_start(end)?;
        let mut quoted = None;
        let mut has_open_quote = false;
        let mut lines = 1;
        let (Syntax::Csv(delimiter) | Syntax::Lines(delimiter)) = self.syntax;
        // A line with no quote needs no parser, and rows of numbers are read much faster without.
        let line = &bytes[start..end];
        if matches!(self.syntax, Syntax::Csv(_)) && memchr::memchr(b'"', line).is_some() {
            let (mut cells, _) = self.parse(line, delimiter);
            if ends_within_quotes(line, &cells, delimiter) {
                match self.parse_lines(delimiter)? {
                    Some(whole) => (cells, end) = whole,
                    None => has_open_quote = true,
                }
                lines = count_lines(&bytes[start..end]);
            }
            quoted = Some(with_padded_quotes(cells, &bytes[start..end], delimiter));
        }
        self.position = self.next_start(end)?;
        self.lines += lines;

        let written = &bytes[start..end];
        let written = written.strip_suffix(b"\r").unwrap_or(written);
        let text = str::from_utf8(written);
        Some(Row {
            line: self.lines - lines + 1,
            is_utf8: text.is_ok(),
            text: text.map_or_else(|_| String::from_utf8_lossy(written), Cow::Borrowed),
            has_open_quote,
            delimiter,
            quoted,
        })
    }
}

fn count_lines(text: &[u8]) -> usize {
    let is_end = |&at: &usize| text[at] == b'\n' || text.get(at + 1) != Some(&b'\n');
    1 + memchr::memchr2_iter(b'\n', b'\r', text).filter(is_end).count()
}

/// A quote, and then the cell with its own quotes doubled.
fn opened(cell: &[u8]) -> Vec<u8> {
    let mut written = vec![b'"'];
    for part in cell.split_inclusive(|&byte| byte == b'"') {
        written.extend_from_slice(part);
        written.extend(part.last().filter(|&&last| last == b'"'));
    }
    written
}

/// The parser takes the end of its input for a closing quote.
fn ends_within_quotes(line: &[u8], cells: &ByteRecord, delimiter: u8) -> bool {
    let last = cells.iter().next_back().unwrap_or_default();
    line.strip_suffix(&opened(last)[..])
        .is_some_and(|before| before.last().is_none_or(|&byte| byte == delimiter))
}

/// A stray quote is closed by the next one in the file, which leaves text behind it.
fn is_well_quoted(mut text: &[u8], cells: &ByteRecord) -> bool {
    cells.iter().filter(|cell| memchr::memchr2(b'\n', b'\r', cell).is_some()).all(|cell| {
        let written = [&opened(cell)[..], b"\""].concat();
        let found = memchr::memmem::find(text, &written);
        found.inspect(|start| text = &text[start + written.len()..]).is_some()
    })
}

/// The parser reads a quote after a space as text, but people write `7, "good, I think"`.
fn with_padded_quotes(cells: ByteRecord, text: &[u8], delimiter: u8) -> StringRecord {
    let cells = StringRecord::from_byte_record_lossy(cells);
    let is_padded =
        |cell: &str| cell.starts_with([' ', '\t']) && cell.trim_start().starts_with('"');
    let is_closed =
        |cell: &str| cell.trim_end().ends_with('"') && cell.matches('"').count().is_multiple_of(2);
    let was_quoted = |cell: &str| memchr::memmem::find(text, &opened(cell.as_bytes())).is_some();
    if cells.iter().find(|cell| is_padded(cell)).is_none_or(was_quoted) {
        return cells;
    }
    let mut joined = StringRecord::new();
    let mut rest = cells.iter();
    while let Some(cell) = rest.next() {
        if !is_padded(cell) {
            joined.push_field(cell);
            continue;
        }
        let mut whole = cell.to_owned();
        let mut is_whole = is_closed(cell);
        while !is_whole && let Some(part) = rest.next() {
            whole.push(delimiter.into());
            whole.push_str(part);
            is_whole = part.trim_end().ends_with('"') && !is_closed(part);
        }
        let inner = whole.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let Some(inner) = inner.filter(|_| is_whole) else { return cells };
        joined.push_field(&inner.replace("\"\"", "\""));
    }
    joined
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Vec<(usize, Vec<String>)> {
        let rows = Rows::new(text.as_bytes(), Syntax::Csv(b','));
        rows.map(|row| (row.line, row.cells().map(String::from).collect())).collect()
    }

    #[test]
    fn a_stray_quote_swallows_no_row() {
        let rows = Rows::new(b"1,\"a\n2,b\n3,\"c\nd\"\n4,e", Syntax::Csv(b','));
        let found = Vec::from_iter(rows.map(|row| (row.line, row.has_open_quote)));
        assert_eq!(found, [(1, true), (2, false), (3, false), (5, false)]);
    }

    #[test]
    fn a_quote_may_follow_a_space() {
        assert_eq!(read(r#"7, "a, ""b""", c"#)[0].1, ["7", r#"a, "b""#, " c"]);
        assert_eq!(read(r#"7, "a" b"#)[0].1, ["7", r#" "a" b"#]);
    }

    proptest! {
        #[test]
        fn what_is_written_is_read_wherever_the_text_is_cut(
            table in prop::collection::vec(prop::collection::vec("[a \t,\"\r\n]{0,5}", 2..4), 1..5),
            cut in 0..80_usize,
        ) {
            let mut writer = csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
            table.iter().for_each(|row| writer.write_record(row).unwrap());
            let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();

            let start = &text.as_bytes()[..cut.min(text.len())];
            let mut first = Rows::after(0, start, Syntax::Csv(b','), false);
            let mut rows = Vec::from_iter(first.by_ref());
            let (position, lines) = first.position();
            rows.extend(Rows::after(lines, &text.as_bytes()[position..], Syntax::Csv(b','), true));
            let lines = Vec::from_iter(rows.iter().map(|row| row.line));
            prop_assert_eq!(lines, Vec::from_iter(read(&text).into_iter().map(|(line, _)| line)));
            let cells = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.cells())));
            prop_assert_eq!(cells, table);
        }
    }
}
