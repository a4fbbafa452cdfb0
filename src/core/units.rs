//! Sizes and limits, which print as users write them.

use std::fmt;

use derive_more::Display;

/// A number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

pub const UNITS: [&str; 5] = ["B", "KB", "MB", "GB", "TB"];

impl Size {
    fn power(self) -> usize {
        (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1)
    }

    /// For a need, so that what is printed is enough.
    pub fn rounded_up(self) -> Self {
        let tenth = (1_u64 << (10 * self.power())) as f64 / 10.0;
        Self(((self.0 as f64 / tenth).ceil() * tenth).round() as u64)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.power();
        let amount = self.0 as f64 / (1_u64 << (10 * power)) as f64;
        write!(formatter, "{}{}", (amount * 10.0).round() / 10.0, UNITS[power])
    }
}

/// A limit that prints itself with the setting that raises it.
#[derive(Debug, Clone, Display)]
#[display("{wording}")]
pub struct Limit<T> {
    pub value: T,
    pub wording: String,
}
