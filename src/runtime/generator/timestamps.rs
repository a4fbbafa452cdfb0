//! Which tokens Whisper may not choose next, if its timestamps are to make sense.

use std::ops::Range;

use berth_core::generation::Timestamps;

/// `answer` has the tokens of one window so far.
pub fn banned(settings: Timestamps, answer: &[u32], vocabulary: u32) -> Vec<Range<u32>> {
    let Timestamps { first, latest_start, end_token } = settings;
    let is_timestamp = |id: &u32| *id >= first;
    let Some((last, earlier)) = answer.split_last() else {
        let late = latest_start
            .map_or(vocabulary, |latest| first.saturating_add(latest).saturating_add(1));
        return vec![0..first, late..vocabulary];
    };
    let opens = is_timestamp(last) && earlier.last().is_none_or(is_timestamp);
    let closes = is_timestamp(last) && !opens;
    // A segment may start where the one before has ended, and then takes some time.
    let latest = answer.iter().rfind(|id| is_timestamp(id));
    let earliest = latest.map_or(first, |latest| latest + u32::from(!closes));
    vec![
        0..if closes { end_token } else { 0 },
        first - 1..if opens { vocabulary } else { earliest },
    ]
}
