//! The time, as replies and the status page give it.

use std::time::SystemTime;

pub fn seconds_since_1970() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
