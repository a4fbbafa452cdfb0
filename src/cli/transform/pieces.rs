//! Cuts a file of records into pieces of whole lines, holding one piece at a time.

use std::io::Read;

use berth_core::units::{Limit, Size};

pub struct Piece {
    pub text: Vec<u8>,
    /// How many lines come before it.
    pub offset: usize,
}

pub struct Pieces<'a, R> {
    reader: R,
    size: usize,
    limit: &'a Limit<Size>,
    unused: Vec<u8>,
    offset: usize,
    /// What the file is cut at. `None` for one JSON document, which has no place for a cut.
    ending: Option<u8>,
}

impl<'a, R: Read> Pieces<'a, R> {
    pub fn new(reader: R, size: usize, limit: &'a Limit<Size>) -> Self {
        Self { reader, size, limit, unused: Vec::new(), offset: 0, ending: Some(b'\n') }
    }

    /// A piece never ends in blank lines: only the file's own end may drop them.
    fn end_of_last_record(&self) -> Option<usize> {
        let whole = &self.unused[..=memchr::memrchr(self.ending?, &self.unused)?];
        let last = whole.iter().rposition(|byte| !byte.is_ascii_whitespace())?;
        Some(last + memchr::memchr(self.ending?, &whole[last..])? + 1)
    }

    pub fn read(&mut self) -> Result<Option<Piece>, String> {
        let end = loop {
            self.unused.reserve(self.size);
            let read = self.reader.by_ref().take(self.size as u64).read_to_end(&mut self.unused);
            if read.map_err(|error| error.to_string())? < self.size {
                break self.unused.len();
            }
            if self.offset == 0 && self.unused.len() == self.size {
                self.ending = ending_of(&self.unused)?;
            }
            match self.end_of_last_record() {
                Some(end) => break end,
                None if self.unused.len() as u64 > self.limit.value.0 => {
                    let line = self.offset + 1;
                    return Err(format!("the record at line {line} is longer than {}", self.limit));
                }
                None => {}
            }
        };
        let rest = self.unused.split_off(end);
        let text = std::mem::replace(&mut self.unused, rest);
        let offset = self.offset;
        self.offset += memchr::memchr_iter(self.ending.unwrap_or(b'\n'), &text).count();
        Ok((!text.trim_ascii().is_empty()).then_some(Piece { text, offset }))
    }
}

/// From the start of a file that is larger than one piece.
fn ending_of(start: &[u8]) -> Result<Option<u8>, String> {
    if matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err("a file of this size must be UTF-8, and it is UTF-16".into());
    }
    let mut lines = start.split(|&byte| byte == b'\n');
    Ok(match (lines.next().unwrap_or_default().trim_ascii(), lines.next()) {
        (b"[" | b"{", _) => None,
        (only, None) if only.contains(&b'\r') => Some(b'\r'),
        _ => Some(b'\n'),
    })
}
