//! Cuts one window's tokens at their timestamps, and finds where the next window starts.

use berth_checkpoint::decoder::FRAMES_PER_ROW;

/// Its times are in frames, from the window's start.
pub struct Segment {
    pub start: usize,
    /// `None` if the model has not closed it.
    pub end: Option<usize>,
    /// With its timestamps.
    pub tokens: Vec<u32>,
}

/// `first` is the first timestamp's token. Also returns how many frames are done with, unless that
/// is all of them. What follows the last pair of timestamps is left for the next window.
pub fn split(tokens: &[u32], first: u32) -> (Vec<Segment>, Option<usize>) {
    let time = |id: &u32| id.checked_sub(first).map(|rows| rows as usize * FRAMES_PER_ROW);
    let segment = |tokens: &[u32]| Segment {
        start: tokens.first().and_then(time).unwrap_or(0),
        end: tokens.iter().skip(1).rev().find_map(time),
        tokens: tokens.to_vec(),
    };
    let mut all = Vec::from_iter(tokens.chunk_by(|a, b| *a < first || *b < first).map(segment));
    let is_closed = matches!(tokens, [.., text, end] if *text < first && *end >= first);
    if is_closed || all.len() < 2 {
        return (all, None);
    }
    all.pop();
    let done = all.last().and_then(|last| last.end);
    (all, done.filter(|&frames| frames > 0))
}
