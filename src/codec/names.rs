//! The names of a table's columns, which match whatever their case or padding.

use std::collections::HashMap;

use berth_core::{
    bad_input,
    error::{Error, Result, quoted, some_of},
};

pub struct Names<'a> {
    all: &'a [String],
    positions: HashMap<String, Vec<usize>>,
}

/// A file that was joined from several has a byte order mark before each header.
pub fn bare(name: &str) -> &str {
    name.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}

pub fn folded(name: &str) -> String {
    bare(name).to_lowercase()
}

impl<'a> Names<'a> {
    pub fn new(all: &'a [String]) -> Self {
        let mut positions = HashMap::<_, Vec<_>>::new();
        for (position, name) in all.iter().enumerate() {
            positions.entry(folded(name)).or_default().push(position);
        }
        Self { all, positions }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.positions.contains_key(&folded(name))
    }

    /// Where case tells two columns apart, it counts.
    pub fn position(&self, name: &str) -> Result<usize> {
        let alike = self.positions.get(&folded(name)).ok_or_else(|| self.lacks(name))?;
        let exact = Vec::from_iter(alike.iter().filter(|&&at| bare(&self.all[at]) == name));
        match (&alike[..], &exact[..]) {
            ([only], _) | (_, &[only]) => Ok(*only),
            _ => Err(bad_input!("{} columns are named {}", alike.len(), quoted(name))),
        }
    }

    fn lacks(&self, name: &str) -> Error {
        let names = Vec::from_iter(self.all.iter().map(|name| quoted(name)));
        bad_input!("there is no column {}, only {}", quoted(name), some_of(&names))
    }
}
