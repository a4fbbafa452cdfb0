//! Finds the model that each record names.

use std::{collections::HashMap, sync::Arc};

use berth_codec::{
    Head,
    records::{Record, Records, Scope, Source},
};
use berth_core::{bad_input, error::Result};

use super::blame::blame;
use crate::dispatch::target::Target;

impl Target {
    /// The records of each model. The first group is this one's, unless it has none.
    pub(super) async fn route<'a>(
        self: &Arc<Self>,
        records: &'a mut Records,
    ) -> Result<Vec<(Arc<Self>, Vec<&'a mut Record>)>> {
        let Records { all, layout, .. } = records;
        let registry = &self.context.app.registry;
        let needs_names = layout.scope == Scope::File && !registry.has_default();
        let has_choice = match layout.source {
            // Outside a job, the platform may have granted access to one model only.
            _ if layout.scope == Scope::Body => false,
            Source::Requests => true,
            // To a script, `model` may be a part of the data.
            Source::JsonLines(_) | Source::Document => {
                needs_names || (registry.names().len() > 1 && !self.model.service().reads_bodies())
            }
            _ => false,
        };
        if !has_choice {
            return Ok(vec![(self.clone(), all.iter_mut().collect())]);
        }

        let mut groups = vec![(self.clone(), Vec::new())];
        let mut known = HashMap::new();
        for record in all {
            let Some(json) = record.input().map(|input| input.json().unwrap_or_default()) else {
                continue;
            };
            let name = Head::of(json.as_bytes()).model.filter(|name| !name.is_empty());
            if !known.contains_key(&name) {
                let found = match &name {
                    Some(name) => self.find_group(name, &mut groups).await,
                    None if needs_names => Err(bad_input!("there are several models")
                        .advise("name one in the record's model, or set --default-model")),
                    None => Ok(0),
                };
                known.insert(name.clone(), found);
            }
            match known[&name].clone() {
                Ok(index) => groups[index].1.push(record),
                Err(error) => record.content = blame(layout, record.line, error)?,
            }
        }
        if groups.len() > 1 && groups[0].1.is_empty() {
            groups.remove(0);
        }
        Ok(groups)
    }

    /// An adapter's name stays in the record, so its group is that of its base.
    async fn find_group<T>(
        &self,
        name: &str,
        groups: &mut Vec<(Arc<Self>, Vec<T>)>,
    ) -> Result<usize> {
        let model = Self::named(self.context.clone(), name, None).await?.model;
        let known = groups.iter().position(|(target, _)| target.model.name == model.name);
        Ok(known.unwrap_or_else(|| {
            let target = Self::unrecorded(self.context.clone(), model);
            groups.push((Arc::new(Self { envelope: self.envelope.clone(), ..target }), Vec::new()));
            groups.len() - 1
        }))
    }
}
