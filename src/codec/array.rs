//! Nested JSON arrays of numbers. serde_json would lose the digits of a large integer that is
//! written as a float, and refuse the `NaN` that Python writes.

use berth_core::{
    bad_input, bail,
    error::{Place, Result, quoted},
    tensor::MAX_RANK,
};

use crate::numbers::Numbers;

/// Reads the array or number that `text` starts with. Returns its shape and the rest of the text.
pub fn read<'a>(text: &'a str, numbers: &mut Numbers) -> Result<(Vec<usize>, &'a str)> {
    let mut reader = Reader { text, at: 0, index: Vec::new(), shape: Vec::new(), rank: None };
    match reader.read(numbers) {
        Ok(()) => Ok((reader.shape.into_iter().flatten().collect(), &text[reader.at..])),
        Err(error) if reader.index.is_empty() => Err(error),
        Err(error) => Err(error.at(Place::Named(format!("at index {:?}", reader.index)))),
    }
}

/// Reads text that holds nothing else.
pub fn read_all(text: &str, numbers: &mut Numbers) -> Result<Vec<usize>> {
    let (shape, rest) = read(text, numbers)?;
    if !rest.trim_ascii().is_empty() {
        bail!("{} follows the value", quoted(rest.trim_ascii()));
    }
    Ok(shape)
}

struct Reader<'a> {
    text: &'a str,
    at: usize,
    /// The position within each array that is open.
    index: Vec<usize>,
    /// The length of each axis, known once its first array has closed.
    shape: Vec<Option<usize>>,
    /// How deep the numbers lie, known from the first.
    rank: Option<usize>,
}

impl Reader<'_> {
    fn read(&mut self, numbers: &mut Numbers) -> Result<()> {
        loop {
            if self.take(b'[') {
                self.open()?;
                if !self.take(b']') {
                    continue;
                }
                self.reach_bottom()?;
                self.close(0)?;
            } else {
                numbers.push(self.token()?)?;
                self.reach_bottom()?;
            }
            loop {
                let Some(&position) = self.index.last() else { return Ok(()) };
                if self.take(b',') {
                    let axis = self.index.len() - 1;
                    self.index[axis] += 1;
                    break;
                } else if self.take(b']') {
                    self.close(position + 1)?;
                } else if self.at == self.text.len() {
                    bail!("the JSON ends before its array does");
                } else {
                    let found = quoted(&self.text[self.at..]);
                    bail!("expected a comma or ] before {found}");
                }
            }
        }
    }

    /// Skips white space, and then `wanted` if it is next.
    #[inline]
    fn take(&mut self, wanted: u8) -> bool {
        let bytes = self.text.as_bytes();
        while bytes.get(self.at).is_some_and(u8::is_ascii_whitespace) {
            self.at += 1;
        }
        let found = bytes.get(self.at) == Some(&wanted);
        self.at += usize::from(found);
        found
    }

    #[inline]
    fn token(&mut self) -> Result<&str> {
        let rest = &self.text[self.at..];
        let ends = |byte: u8| byte == b',' || byte == b']' || byte <= b' ';
        let token = &rest[..rest.bytes().position(ends).unwrap_or(rest.len())];
        self.at += token.len();
        match token.as_bytes().first() {
            Some(b'"') => Err(bad_input!("expected a number, and found a string")),
            Some(b'{') => Err(bad_input!("expected a number, and found an object")),
            _ => Ok(token),
        }
    }

    fn open(&mut self) -> Result<()> {
        if self.index.len() == MAX_RANK {
            self.index.clear();
            bail!("arrays nest at most {MAX_RANK} deep");
        }
        self.index.push(0);
        if self.shape.len() < self.index.len() {
            self.shape.push(None);
        }
        Ok(())
    }

    #[inline]
    fn reach_bottom(&mut self) -> Result<()> {
        if *self.rank.get_or_insert(self.index.len()) == self.index.len() {
            return Ok(());
        }
        Err(bad_input!("numbers and arrays are mixed at one depth"))
    }

    fn close(&mut self, length: usize) -> Result<()> {
        self.index.pop();
        let expected = *self.shape[self.index.len()].get_or_insert(length);
        if expected != length {
            bail!("this array has {length} items, but those before it have {expected}");
        }
        Ok(())
    }
}
