//! How many records were answered, and why others were not.

use serde::{Deserialize, Serialize};

use super::{layout::Records, record::Content};

/// Callers' text can make causes, so they need a bound.
const MAX_CAUSES: usize = 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub answered: usize,
    pub marked: usize,
    /// In order of their first records. Some of the marked may have none.
    pub causes: Vec<Cause>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Cause {
    pub count: usize,
    /// The whole message of its first record.
    pub first: String,
    /// That message without what it quotes, which is fit for a log.
    pub redacted: String,
}

impl Cause {
    /// Messages that differ only in their numbers have one cause.
    fn words(&self) -> impl Iterator<Item = u8> {
        self.redacted.bytes().filter(|byte| !byte.is_ascii_digit())
    }
}

impl Tally {
    pub fn of(records: &Records) -> Self {
        let mut tally = Self::default();
        for record in &records.all {
            match &record.content {
                Content::Answer(_) | Content::Row(..) => tally.answered += 1,
                Content::Bad(error) => {
                    tally.marked += 1;
                    let error = records.layout.locate(error.clone(), record.line);
                    tally.count(Cause {
                        count: 1,
                        first: error.to_string(),
                        redacted: error.redacted(),
                    });
                }
                Content::Header | Content::Input(_) => {}
            }
        }
        tally
    }

    pub fn records(&self) -> usize {
        self.answered + self.marked
    }

    pub fn add(&mut self, other: Self) {
        self.answered += other.answered;
        self.marked += other.marked;
        other.causes.into_iter().for_each(|cause| self.count(cause));
    }

    fn count(&mut self, cause: Cause) {
        let has_room = self.causes.len() < MAX_CAUSES;
        match self.causes.iter_mut().find(|known| known.words().eq(cause.words())) {
            Some(known) => known.count += cause.count,
            None if has_room => self.causes.push(cause),
            None => {}
        }
    }
}
