//! For streams that open each part of a message, add to it and close it.

use berth_core::generation::{Completion, Delta};

/// Each has the index of a part of the completion.
pub enum Change<'a> {
    Open(usize),
    Add(usize, &'a str),
    Close(usize),
}

/// What the latest token has done, given how many parts there were before it.
pub fn changes<'a>(before: usize, completion: &Completion, delta: &'a Delta) -> Vec<Change<'a>> {
    let mut changes = Vec::new();
    let first = completion.parts.len() - delta.parts.len();
    for (index, part) in (first..).zip(&delta.parts) {
        if index >= before {
            changes.extend(index.checked_sub(1).map(Change::Close));
            changes.push(Change::Open(index));
        }
        changes.push(Change::Add(index, part.written()));
    }
    if completion.finish.is_some() {
        changes.extend(completion.parts.len().checked_sub(1).map(Change::Close));
    }
    changes
}
