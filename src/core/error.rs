//! The one way to fail, for a request and for a load alike.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use derive_more::Display;

/// Why something failed. Each dialect gives it its own status and body.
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
    /// The parts of a request are too large together, and no one of them is to blame.
    TooMuch,
    UnsupportedMedia,
    Unavailable,
    /// Too many requests wait already.
    Full,
    Deadline,
    OutOfMemory,
    Internal,
    /// The model cannot answer, whatever its input.
    Unfit,
    /// An architecture or a task that berth has no code for.
    Unimplemented,
    /// A handler script chose this status.
    Handler(u16),
}

/// Where a fault is.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
pub enum Place {
    #[display("{}", _0.display())]
    File(PathBuf),
    /// Counted from 1.
    #[display("line {_0}")]
    Line(usize),
    /// Counted from 1.
    #[display("column {_0}")]
    Column(usize),
    /// An input tensor, by the caller's name for it.
    #[display("input {}", quoted(_0))]
    Input(String),
    /// One of a list, such as `prompt 2`, counted from 0.
    #[display("{_0} {_1}")]
    Item(&'static str, usize),
    /// A field, a parameter or a step.
    Named(String),
}

/// It prints on one line. With `{:#}`, its headings, its cause and its advice have a line each.
///
/// A caller's own text appears in it only through [`quoted`], so that logs can leave it out.
#[derive(Clone)]
pub struct Error {
    pub kind: Kind,
    /// Boxed, since a parser returns a `Result` for every number.
    details: Box<Details>,
}

#[derive(Clone)]
struct Details {
    /// Outermost first.
    context: Vec<Context>,
    cause: String,
    advice: Vec<String>,
}

#[derive(Clone)]
enum Context {
    Heading(String),
    Place(Place),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// [`Error::bad_input`], with the arguments of `format!`.
#[macro_export]
macro_rules! bad_input {
    ($($message:tt)+) => { $crate::error::Error::bad_input(format!($($message)+)) };
}

/// Returns a [`bad_input!`].
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => { return Err($crate::bad_input!($($message)+)) };
}

impl Error {
    #[cold]
    pub fn new(kind: Kind, cause: impl Into<String>) -> Self {
        let details = Details { context: Vec::new(), cause: cause.into(), advice: Vec::new() };
        Self { kind, details: Box::new(details) }
    }

    /// For a request, a setting or a model that is at fault.
    pub fn bad_input(cause: impl Into<String>) -> Self {
        Self::new(Kind::BadInput, cause)
    }

    pub fn internal(cause: impl Into<String>) -> Self {
        Self::new(Kind::Internal, cause)
    }

    pub fn bad_file(path: &Path, cause: impl fmt::Display) -> Self {
        Self::bad_input(cause.to_string()).at(Place::File(path.to_owned()))
    }

    /// Whoever named the file is to blame, unless the machine has run out of something.
    pub fn io(path: &Path, cause: io::Error) -> Self {
        use io::ErrorKind::{QuotaExceeded, StaleNetworkFileHandle, StorageFull, TimedOut};
        let kind = match cause.kind() {
            io::ErrorKind::OutOfMemory => Kind::OutOfMemory,
            QuotaExceeded | StaleNetworkFileHandle | StorageFull | TimedOut => Kind::Unavailable,
            _ => Kind::BadInput,
        };
        Self::new(kind, cause.to_string()).at(Place::File(path.to_owned()))
    }

    pub fn deadline(limit: impl fmt::Display) -> Self {
        Self::new(Kind::Deadline, format!("there was no answer within {limit}"))
    }

    pub fn queue_full(limit: impl fmt::Display) -> Self {
        Self::new(Kind::Full, format!("the queue is full at {limit}"))
    }

    pub fn dropped() -> Self {
        Self::internal("the model stopped while it held this request")
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Adds a place, around any that it has.
    pub fn at(mut self, place: Place) -> Self {
        self.details.context.insert(0, Context::Place(place));
        self
    }

    /// Puts a wider statement of what failed above this one.
    pub fn under(mut self, heading: impl Into<String>) -> Self {
        self.details.context.insert(0, Context::Heading(heading.into()));
        self
    }

    /// Adds a line below, such as what to do about it.
    pub fn advise(mut self, line: impl fmt::Display) -> Self {
        self.details.advice.push(line.to_string());
        self
    }

    /// Outermost first.
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.details.context.iter().filter_map(|context| match context {
            Context::Place(place) => Some(place),
            Context::Heading(_) => None,
        })
    }

    /// The message without what it quotes. serde quotes numbers in backticks.
    pub fn redacted(&self) -> String {
        let message = self.to_string();
        let mut characters = message.chars();
        let mut redacted = String::new();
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

    /// The HTTP status that stands for it, which the metrics count on every protocol.
    pub fn status(&self) -> u16 {
        match self.kind {
            Kind::BadInput | Kind::StrayHeader | Kind::Unimplemented => 400,
            Kind::Unauthenticated => 401,
            Kind::Forbidden => 403,
            Kind::NotFound => 404,
            Kind::WrongMethod => 405,
            Kind::NotAcceptable => 406,
            Kind::Conflict => 409,
            Kind::TooLarge | Kind::TooMuch => 413,
            Kind::UnsupportedMedia => 415,
            Kind::Internal | Kind::Unfit => 500,
            Kind::Unavailable | Kind::Full => 503,
            Kind::Deadline => 504,
            Kind::OutOfMemory => 507,
            Kind::Handler(status) => status,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if formatter.alternate() { "\n  " } else { "; " };
        for context in &self.details.context {
            match context {
                Context::Heading(heading) => write!(formatter, "{heading}{separator}")?,
                Context::Place(place) => write!(formatter, "{place}: ")?,
            }
        }
        formatter.write_str(&self.details.cause)?;
        self.details.advice.iter().try_for_each(|line| write!(formatter, "{separator}{line}"))
    }
}

/// actix logs a stream's error in this form.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.to_string();
        formatter
            .debug_struct("Error")
            .field("kind", &self.kind)
            .field("message", &message)
            .finish()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redaction_drops_all_quoted_text() {
        let error = Error::bad_input(format!("line 2: {} or `17` is odd", quoted("a\"b\\")));
        assert_eq!(error.redacted(), "line 2: \"…\" or `…` is odd");
    }

    #[test]
    fn places_are_kept_and_printed_from_the_outside_in() {
        let error = Error::bad_input("odd").at(Place::Column(3)).at(Place::Line(2));
        let error = error.under("it failed").advise("mend it");
        assert!(error.places().eq(&[Place::Line(2), Place::Column(3)]));
        assert_eq!(error.to_string(), "it failed; line 2: column 3: odd; mend it");
        assert_eq!(format!("{error:#}"), "it failed\n  line 2: column 3: odd\n  mend it");
    }

    #[test]
    fn a_full_disk_is_not_the_callers_fault() {
        let status = |kind: io::ErrorKind| Error::io(Path::new("a"), kind.into()).status();
        assert_eq!(status(io::ErrorKind::StorageFull), 503);
        assert_eq!(status(io::ErrorKind::NotFound), 400);
    }
}
