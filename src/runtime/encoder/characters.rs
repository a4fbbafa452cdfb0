//! Text that is sliced by character, as Python slices it.

pub struct Characters {
    text: String,
    starts: Vec<u32>,
}

impl Characters {
    pub fn new(text: String) -> Self {
        Self { starts: text.char_indices().map(|(start, _)| start as u32).collect(), text }
    }

    pub fn slice(&self, start: usize, end: usize) -> &str {
        let byte =
            |index: usize| self.starts.get(index).map_or(self.text.len(), |&start| start as usize);
        self.text.get(byte(start)..byte(end)).unwrap_or_default()
    }
}
