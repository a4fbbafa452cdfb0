//! The sessions whose state one worker holds.

use std::{collections::HashMap, sync::Arc};

use berth_core::{
    error::{Error, Kind, Result},
    session::Session,
};

#[derive(Default)]
pub struct Held(HashMap<String, Arc<Session>>);

impl Held {
    /// A worker that has lost a session's state must not answer as if it were new.
    pub fn admit(&mut self, session: &Arc<Session>, model: &str) -> Result<()> {
        if self.0.contains_key(&session.id) {
            return Ok(());
        }
        if !session.begin_in(model) {
            session.close();
            let message = "the session's state has ended with its worker; open a new session";
            return Err(Error::new(Kind::Handler(410), message));
        }
        self.0.insert(session.id.clone(), session.clone());
        Ok(())
    }

    /// Forgets those that are over, and returns their ids.
    pub fn take_ended(&mut self) -> Vec<String> {
        self.0.extract_if(|_, session| session.is_over()).map(|(id, _)| id).collect()
    }
}
