//! Gathers the requests of some files. Each line may be in any of the formats.

use std::collections::HashMap;

use berth_core::{
    bad_input,
    error::{Place, Result},
    text,
};
use serde_json::{Deserializer, Value};

use super::{
    capture,
    events::{self, Event},
    plain,
    recorded::{Body, Recorded},
};

#[derive(Default)]
pub struct Traffic {
    requests: Vec<Recorded>,
    /// KServe's, by id. One may come before its request, or in another file.
    replies: HashMap<String, Body>,
    /// The places of the requests that wait for those.
    logged: Vec<usize>,
}

/// A list of these is several requests. Any other list is one body.
fn is_recorded(value: &Value) -> bool {
    events::is_event(value) || capture::is_capture(value) || plain::is_wrapper(value)
}

impl Traffic {
    pub fn count(&self) -> usize {
        self.requests.len()
    }

    /// Whether some request's reply may be in a later file.
    pub fn lacks_replies(&self, among_first: usize) -> bool {
        let mut waiting = self.logged.iter().take_while(|&&index| index < among_first);
        waiting.any(|&index| !self.replies.contains_key(&self.requests[index].id))
    }

    pub fn add_file(&mut self, name: &str, file: &[u8]) -> Result<()> {
        let text = text::decode(file)?;
        let mut values = Deserializer::from_str(&text).into_iter::<Value>();
        let mut line = 1;
        let mut counted = 0;
        loop {
            let start = text.len() - text[values.byte_offset()..].trim_start().len();
            line += memchr::memchr_iter(b'\n', &text.as_bytes()[counted..start]).count();
            counted = start;
            let Some(value) = values.next() else { return Ok(()) };
            let value = value.map_err(|error| bad_input!("this is not JSON Lines: {error}"))?;
            self.add(&value, format!("{name}:{line}"))
                .map_err(|error| error.at(Place::Line(line)))?;
        }
    }

    fn add(&mut self, value: &Value, place: String) -> Result<()> {
        match value {
            Value::Array(all) if all.first().is_some_and(is_recorded) => {
                for (index, each) in all.iter().enumerate() {
                    self.add(each, format!("{place}[{index}]"))?;
                }
            }
            _ if events::is_event(value) => self.log(events::read(value)?),
            _ if capture::is_capture(value) => self.requests.push(capture::read(value, place)?),
            _ => self.requests.push(plain::read(value, place)?),
        }
        Ok(())
    }

    fn log(&mut self, Event { id, is_request, is_predictors, body }: Event) {
        if is_predictors && is_request {
            self.logged.push(self.requests.len());
            let path = events::path_of(&body);
            self.requests.push(Recorded { id, path, request: body, ..Recorded::default() });
        } else if is_predictors {
            self.replies.insert(id, body);
        }
    }

    pub fn finish(mut self) -> Vec<Recorded> {
        for index in self.logged {
            let request = &mut self.requests[index];
            request.reply = self.replies.get(&request.id).cloned();
        }
        self.requests
    }
}
