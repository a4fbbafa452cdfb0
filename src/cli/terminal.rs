//! What the commands print on standard output.

use std::io::Write;

/// Prints `text` and a newline. A closed pipe is the reader's choice, and no error.
pub fn print(text: &str) {
    _ = writeln!(std::io::stdout(), "{text}");
}

/// `text` with a space for each control character, so that a record or a reply cannot break a line.
pub fn on_one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
