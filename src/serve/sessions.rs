//! The open sessions, within their limit.

use std::{collections::HashMap, sync::Arc, time::Instant};

use berth_config::Settings;
use berth_core::{
    bad_input,
    error::{Error, Kind, Result, quoted},
    session::Session,
    units::Limit,
};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Sessions(Mutex<Open>);

#[derive(Default)]
struct Open {
    by_id: HashMap<String, Arc<Session>>,
    count_ever: usize,
}

fn limit_of(settings: &Settings) -> Result<&Limit<usize>> {
    let off = || bad_input!("stateful sessions are off; start berth with --sessions");
    settings.max_sessions.as_ref().ok_or_else(off)
}

impl Sessions {
    pub fn open(&self, settings: &Settings) -> Result<Arc<Session>> {
        let limit = limit_of(settings)?;
        // Whoever has the id has the state, so it must not be guessed.
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| Error::internal(error.to_string()))?;
        let id = format!("{:032x}", u128::from_le_bytes(random));
        let mut open = self.0.lock();
        if open.by_id.len() >= limit.value {
            open.by_id.retain(|_, session| !session.is_over());
        }
        if open.by_id.len() >= limit.value {
            let message = format!("the open sessions are at their limit of {limit}");
            return Err(Error::new(Kind::Full, message));
        }
        open.count_ever += 1;
        let expires = Instant::now() + settings.session_timeout;
        let session = Arc::new(Session::new(id.clone(), open.count_ever, expires));
        open.by_id.insert(id, session.clone());
        Ok(session)
    }

    pub fn get(&self, id: &str, settings: &Settings) -> Result<Arc<Session>> {
        limit_of(settings)?;
        let session = self.0.lock().by_id.get(id).cloned().filter(|session| !session.is_over());
        session.ok_or_else(|| bad_input!("session {} is closed, expired or unknown", quoted(id)))
    }
}
