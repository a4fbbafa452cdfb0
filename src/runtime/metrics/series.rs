//! Families of series, and the way each is taken out again when its model goes.

use std::{any::Any, hash::Hash};

use prometheus_client::{
    encoding::{EncodeLabelSet, EncodeMetric},
    metrics::{TypedMetric, family::Family},
    registry::Registry,
};

type Removal = Box<dyn FnOnce() + Send + Sync>;

/// Registers a family the first time that it is asked for, so that each is named in one place.
pub struct Families {
    pub registry: Registry,
    by_name: Vec<(&'static str, Box<dyn Any + Send + Sync>)>,
}

impl Families {
    pub fn new() -> Self {
        Self { registry: Registry::with_prefix("berth"), by_name: Vec::new() }
    }

    /// The series with these labels. What removes it goes into `removals`.
    pub fn series<L, M>(
        &mut self,
        (name, help): (&'static str, &str),
        new: fn() -> M,
        labels: L,
        removals: &mut Removals,
    ) -> M
    where
        L: Clone + Hash + Eq + EncodeLabelSet + std::fmt::Debug + Send + Sync + 'static,
        M: Clone + EncodeMetric + TypedMetric + std::fmt::Debug + Send + Sync + 'static,
    {
        let known = self.by_name.iter().find(|(known, _)| *known == name);
        let known = known.and_then(|(_, family)| family.downcast_ref::<Family<L, M>>()).cloned();
        let family = known.unwrap_or_else(|| {
            let family = Family::new_with_constructor(new);
            self.registry.register(name, help, family.clone());
            self.by_name.push((name, Box::new(family.clone())));
            family
        });
        let series = family.get_or_create_owned(&labels);
        removals.0.push(Box::new(move || _ = family.remove(&labels)));
        series
    }
}

#[derive(Default)]
pub struct Removals(Vec<Removal>);

impl Removals {
    pub fn run(&mut self) {
        self.0.drain(..).for_each(|remove| remove());
    }
}
