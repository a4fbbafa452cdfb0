//! The two ways to fail: one request (`Error`), or a load (`Failure`).

use std::fmt;

/// Why a request failed. Each dialect gives it its own status and body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    BadInput,
    /// A CSV header that was not declared, which no setting lets pass as a bad record.
    StrayHeader,
    Unauthenticated,
    Forbidden,
    NotFound,
    WrongMethod,
    NotAcceptable,
    Conflict,
    TooLarge,
    UnsupportedMedia,
    Unavailable,
    /// Too many requests wait already.
    Full,
    Deadline,
    OutOfMemory,
    Internal,
    /// An architecture or a task that berth has no code for.
    Unimplemented,
    /// A handler script chose this status.
    Handler(u16),
}

#[derive(Debug, Clone)]
pub struct Error {
    pub kind: Kind,
    /// A caller's own text appears here only through [`quoted`], so that logs can leave it out.
    pub message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn bad_input(message: impl Into<String>) -> Self {
        Self::new(Kind::BadInput, message)
    }

    pub fn deadline(limit: impl fmt::Display) -> Self {
        Self::new(Kind::Deadline, format!("there was no answer within {limit}"))
    }

    pub fn queue_full(limit: impl fmt::Display) -> Self {
        Self::new(Kind::Full, format!("the queue is full at {limit}"))
    }

    pub fn dropped() -> Self {
        Self::new(Kind::Internal, "the model stopped while it held this request")
    }

    /// Says where in the request the fault is.
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }

    /// The message without what it quotes. serde quotes numbers in backticks.
    pub fn redacted(&self) -> String {
        let mut redacted = String::new();
        let mut characters = self.message.chars();
        while let Some(character) = characters.next() {
            redacted.push(character);
            if character == '"' || character == '`' {
                while let Some(inside) = characters.next().filter(|&next| next != character) {
                    if inside == '\\' {
                        characters.next();
                    }
                }
                redacted.extend(['…', character]);
            }
        }
        redacted
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// A caller's text, escaped and cut short, for use in a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", shortened(text, 48))
}

pub fn shortened(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

pub fn listed<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The first few, and how many more there are.
pub fn some_of<T: fmt::Display>(items: &[T]) -> String {
    match items.split_at_checked(4) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", listed(first), rest.len()),
        _ => listed(items),
    }
}

/// Why something could not be loaded: what failed, then the cause and the fix, a line each. At
/// start-up it ends the process.
#[derive(Debug, Clone)]
pub struct Failure {
    lines: Vec<String>,
    /// For the request that asked for the load, if one did.
    kind: Kind,
}

impl Failure {
    pub fn new(what: impl Into<String>) -> Self {
        Self { lines: vec![what.into()], kind: Kind::BadInput }
    }

    pub fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn line(mut self, line: impl fmt::Display) -> Self {
        self.lines.push(line.to_string());
        self
    }

    /// Puts a wider statement of what failed above this one.
    pub fn under(mut self, what: impl Into<String>) -> Self {
        self.lines.insert(0, what.into());
        self
    }

    pub fn io(path: &std::path::Path, cause: impl fmt::Display) -> Self {
        Self::new(format!("{}: {cause}", path.display()))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.lines.join("\n  "))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(failure.kind, failure.lines.join("; "))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.message).of_kind(error.kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redaction_drops_all_quoted_text() {
        let error = Error::bad_input(format!("line 2: {} or `17` is odd", quoted("a\"b\\")));
        assert_eq!(error.redacted(), "line 2: \"…\" or `…` is odd");
    }
}
