//! The text of each setting from every source, and which one wins.

use berth_core::{bad_input, error::Result, kind::ModelKind, units::Limit};

use crate::{
    origin::Origin,
    table::{self, SETTINGS},
    values::Parsed,
};

/// One source's text for one setting.
#[derive(Clone)]
pub struct Given {
    pub name: &'static str,
    pub value: String,
    pub origin: Origin,
}

impl Given {
    fn parse<T>(&self, parse: fn(&str) -> Parsed<T>) -> Result<T> {
        let Self { value, origin, .. } = self;
        parse(value).map_err(|why| bad_input!("{origin} cannot be {value:?}").advise(why))
    }
}

/// Sources are added strongest first. Defaults yield to all of them.
#[derive(Clone, Default)]
pub struct Layers {
    given: Vec<Given>,
    /// Where those from the platform's variables begin.
    platform_start: usize,
    defaults: Vec<Given>,
    pub warnings: Vec<String>,
    /// What another server's launch line asks for, and berth cannot do.
    pub(super) refusals: Vec<String>,
}

impl Layers {
    pub(super) fn new() -> Self {
        let mut layers = Self::default();
        for setting in SETTINGS {
            setting.default.into_iter().for_each(|value| layers.set_default(setting.name, value));
        }
        layers
    }

    /// An empty value counts as not given.
    pub(super) fn add(&mut self, name: &'static str, value: &str, origin: &Origin) {
        if !value.trim().is_empty() {
            self.given.push(Given { name, value: value.trim().to_owned(), origin: origin.clone() });
        }
    }

    /// Other servers write a duration or a size as a bare number.
    pub(super) fn add_with_unit(
        &mut self,
        name: &'static str,
        value: &str,
        unit: &str,
        origin: &Origin,
    ) {
        let unit = if value.trim().parse::<f64>().is_ok() { unit } else { "" };
        self.add(name, &format!("{}{unit}", value.trim()), origin);
    }

    pub(super) fn start_platform(&mut self) {
        self.platform_start = self.given.len();
    }

    pub(super) fn add_above_platform(&mut self, other: Self) {
        let at = self.platform_start;
        self.platform_start += other.given.len();
        self.given.splice(at..at, other.given);
    }

    /// For a source that beats all so far. Values that add up stay in the order of their sources.
    pub(super) fn add_stronger(&mut self, other: Self) {
        let (lists, single): (Vec<_>, Vec<_>) =
            other.given.into_iter().partition(|entry| table::adds_up(entry.name));
        self.platform_start += single.len();
        self.given.splice(..0, single);
        self.given.extend(lists);
        self.warnings.extend(other.warnings);
        self.refusals.extend(other.refusals);
    }

    pub(super) fn add_weaker(&mut self, other: Self) {
        self.given.extend(other.given);
        self.warnings.extend(other.warnings);
        self.refusals.extend(other.refusals);
    }

    pub(super) fn forget(&mut self, names: &[&str]) {
        self.given.retain(|entry| !names.contains(&entry.name));
    }

    /// Where each setting that was given, but is for other kinds of model, came from.
    pub fn without_effect_on(&self, kind: ModelKind) -> impl Iterator<Item = &Origin> {
        let others = SETTINGS.iter().filter(move |setting| !setting.applies_to.contains(&kind));
        let given = others.filter_map(|setting| self.winner(setting.name));
        given.map(|entry| &entry.origin).filter(|origin| **origin != Origin::Default)
    }

    pub(super) fn set_default(&mut self, name: &'static str, value: &str) {
        self.imply(name, value, Origin::Default);
    }

    /// A default that another setting brings with it.
    pub(super) fn imply(&mut self, name: &'static str, value: &str, origin: Origin) {
        self.defaults.insert(0, Given { name, value: value.to_owned(), origin });
    }

    /// All that was given for a setting, or else its defaults.
    fn entries<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Given> {
        let source = if self.is_given(name) { &self.given } else { &self.defaults };
        source.iter().filter(move |entry| entry.name == name)
    }

    fn winner(&self, name: &str) -> Option<&Given> {
        self.given.iter().chain(&self.defaults).find(|entry| entry.name == name)
    }

    pub(super) fn origin_of(&self, name: &str) -> Option<&Origin> {
        self.winner(name).map(|entry| &entry.origin)
    }

    pub fn is_given(&self, name: &str) -> bool {
        self.given.iter().any(|entry| entry.name == name)
    }

    pub(super) fn optional<T>(
        &self,
        name: &str,
        parse: fn(&str) -> Parsed<T>,
    ) -> Result<Option<T>> {
        self.winner(name).map(|entry| entry.parse(parse)).transpose()
    }

    /// Every value of a setting that adds up.
    pub(super) fn every<T>(&self, name: &str, parse: fn(&str) -> Parsed<T>) -> Result<Vec<T>> {
        self.entries(name).map(|entry| entry.parse(parse)).collect()
    }

    pub(super) fn required<T>(&self, name: &str, parse: fn(&str) -> Parsed<T>) -> Result<T> {
        self.optional(name, parse)?.ok_or_else(|| bad_input!("--{name} needs a value"))
    }

    /// For a switch, which is off unless it is set.
    pub fn is_on(&self, name: &str) -> Result<bool> {
        Ok(self.optional(name, crate::values::boolean)? == Some(true))
    }

    pub(super) fn limit<T>(&self, name: &str, parse: fn(&str) -> Parsed<T>) -> Result<Limit<T>> {
        let wording = match self.winner(name) {
            Some(Given {
                value,
                origin: Origin::Argument(by) | Origin::Variable(by) | Origin::Key(by, _),
                ..
            }) => {
                format!("{value} (set by {by}; --{name} raises it)")
            }
            entry => format!("{} (--{name} raises it)", entry.map_or("", |entry| &entry.value)),
        };
        Ok(Limit { value: self.required(name, parse)?, wording })
    }

    /// The name, value and origin of each setting that has a value.
    pub fn effective(&self, kind: ModelKind) -> impl Iterator<Item = (&str, &str, &Origin)> {
        let settings = SETTINGS.iter().filter(move |setting| setting.applies_to.contains(&kind));
        let entries = settings.flat_map(|setting| {
            self.entries(setting.name).take(if setting.adds_up { usize::MAX } else { 1 })
        });
        // Other servers' flags each give one of the `parameters`.
        entries.chain(self.entries("parameter")).map(|entry| {
            let value = if entry.name == "api-key" { "(hidden)" } else { &entry.value };
            (entry.name, value, &entry.origin)
        })
    }
}
