//! Text as editors save it.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

use crate::{bad_input, error::Result};

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads UTF-8, or UTF-16 behind its byte order mark, and drops the mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let bytes = &bytes[mark..];
    encoding.decode_without_bom_handling_and_without_replacement(bytes).ok_or_else(|| {
        if encoding != UTF_8 {
            return bad_input!("the text is not valid {}", encoding.name());
        }
        let line = line_at(bytes, Encoding::utf8_valid_up_to(bytes));
        bad_input!("line {line} is not UTF-8 text; save it as UTF-8")
    })
}

/// Without its byte order mark, and the white space after that.
pub fn trim_start(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes).trim_ascii_start()
}

pub fn is_utf16(bytes: &[u8]) -> bool {
    Encoding::for_bom(bytes).is_some_and(|(encoding, _)| encoding != UTF_8)
}

/// The number of the line that holds this byte, from 1.
pub fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &bytes[..offset.min(bytes.len())]).count()
}

/// Numbered lines, ended by LF, CRLF or CR. Blank lines at the end are nothing; any other is an
/// error, since leaving it out would shift every later answer.
pub fn records(text: &str) -> impl Iterator<Item = Result<(usize, &str)>> + Clone {
    let text = text.trim_end_matches(['\r', '\n', ' ']);
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    (1..).zip(text.split_terminator(ending)).map(|(number, line)| match line.trim() {
        "" => Err(bad_input!("line {number} is blank, and a record is expected")),
        _ => Ok((number, line.trim_end_matches('\r'))),
    })
}
