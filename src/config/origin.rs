//! Where a setting's value came from.

use std::{
    fmt,
    path::{Path, PathBuf},
};

#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    Default,
    Flag(&'static str),
    /// Another server's flag, as it was written.
    Argument(String),
    Variable(String),
    /// A key, as it is spelt in this file.
    Key(String, PathBuf),
    /// An argument, a file or a handler that implies the value.
    Implied(&'static str),
}

impl Origin {
    pub fn is_in(&self, path: &Path) -> bool {
        matches!(self, Self::Key(_, file) if file == path)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => formatter.write_str("default"),
            Self::Flag(name) => write!(formatter, "--{name}"),
            Self::Argument(name) | Self::Variable(name) => formatter.write_str(name),
            Self::Key(key, file) => write!(formatter, "{key} in {}", file.display()),
            Self::Implied(by) => formatter.write_str(by),
        }
    }
}
