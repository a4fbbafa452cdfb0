//! Registering and removing adapters while the server runs, and keeping that through a reload.

use std::sync::Arc;

use berth_core::{
    bad_input,
    error::{Error, Kind, Result, quoted},
};

use super::{
    Model, Registry,
    adapters::{Adapters, Registration},
    policy::Change,
};

/// What a caller asks for an adapter. What it leaves out stays as it was, if it is updated.
pub struct AdapterRequest {
    pub if_known: IfKnown,
    pub source: Option<String>,
    pub preload: Option<bool>,
    pub pin: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfKnown {
    Refuse,
    Replace,
    /// It must be known.
    Update,
}

impl Model {
    pub fn adapters(&self) -> Result<&Arc<Adapters>> {
        self.adapters.as_ref().ok_or_else(|| bad_input!("model {} cannot have adapters", self.name))
    }
}

impl Registry {
    /// The old version serves until the new one is loaded, and stays if that fails.
    pub async fn register(&self, model: &str, name: &str, request: AdapterRequest) -> Result<()> {
        let turn = self.changes.take_turn(model, Change::Edit(name.to_owned())).await?;
        turn.claim(name)?;
        let conflict = |what| Error::new(Kind::Conflict, format!("{} {what}", quoted(name)));
        if self.has(name) {
            return Err(conflict("is the name of a model"));
        }
        let adapters = self.get(model, None)?.adapters()?.clone();
        let old = match (request.if_known, adapters.knows(name)) {
            (IfKnown::Refuse, true) => {
                let message = format!("adapter {} is already loaded", quoted(name));
                return Err(Error::new(Kind::Conflict, message));
            }
            (IfKnown::Update, _) | (IfKnown::Replace, true) => Some(adapters.describe(name).await?),
            _ => None,
        };
        let old = old.unwrap_or(Registration { source: String::new(), preload: true, pin: false });
        let pin = request.pin.unwrap_or(old.pin);
        let registration = Registration {
            source: request.source.unwrap_or(old.source),
            preload: request.preload.unwrap_or(old.preload || pin),
            pin,
        };
        adapters.register(name, registration.clone()).await?;
        self.changes.policy.lock().record(&turn.ticket, Some(registration), false);
        Ok(())
    }

    /// Requests that have it finish with it.
    pub async fn unregister(&self, model: &str, name: &str) -> Result<()> {
        let turn = self.changes.take_turn(model, Change::Edit(name.to_owned())).await?;
        self.get(model, None)?.adapters()?.unregister(name)?;
        let versions = self.versions_of(model);
        let mut all = versions.iter().filter_map(|version| version.adapters.as_ref());
        all.clone().for_each(|adapters| _ = adapters.unregister(name));
        let comes_with_model = all.any(|adapters| adapters.came_at_start(name));
        self.changes.policy.lock().record(&turn.ticket, None, comes_with_model);
        Ok(())
    }

    /// Call it within the turn of the switch. Adapters are registered with the highest version, so a
    /// lower one gets only those that it had.
    pub(super) async fn replay(&self, name: &str, new: &[Arc<Model>]) -> Result<()> {
        let mut edits = Vec::from_iter(self.changes.policy.lock().edits(name));
        // Removals first, since they make room.
        edits.sort_by_key(|(_, edit)| edit.is_some());
        let old = self.versions_of(name);
        for (index, model) in new.iter().enumerate() {
            let before = old.iter().find(|old| old.version == model.version);
            let before = before.filter(|_| index + 1 < new.len());
            for (adapter, edit) in &edits {
                let had = |old: &Arc<Model>| old.adapters.iter().any(|all| all.knows(adapter));
                match edit {
                    None => model.adapters.iter().for_each(|all| _ = all.unregister(adapter)),
                    Some(registration) if before.is_none_or(had) => {
                        model.adapters()?.register(adapter, registration.clone()).await?;
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(())
    }
}
