//! The form of another server's table of flags and variables.

use crate::values::Parsed;

/// The server whose conventions berth follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Like {
    Vllm,
    Tgi,
    Tei,
    Triton,
    KServe,
    TorchServe,
}

pub struct Server {
    pub like: Like,
    /// As `--like` takes it.
    pub name: &'static str,
    pub title: &'static str,
    /// What its own launch lines start with.
    pub program: Option<&'static str>,
    /// Each flag is also a variable, in capitals, after this.
    pub prefix: Option<&'static str>,
    /// Settings, and their values in that server's image.
    pub defaults: &'static [(&'static str, &'static str)],
    pub entries: &'static [Entry],
    /// It takes this one's flags too.
    pub wraps: Option<&'static Server>,
}

pub struct Entry {
    /// With spaces between them. `name` is a switch, `name=` takes a value and `name+` several.
    /// `*` stands for any ending. A short flag has its dash, and a variable is in capitals.
    pub names: &'static str,
    pub effect: Effect,
}

/// Settings with their values.
pub type Translation = Parsed<Vec<(&'static str, String)>>;
/// In place of a setting's name, it makes the value a warning.
pub const WARNING: &str = "warning";

#[derive(Clone, Copy)]
pub enum Effect {
    /// With the unit of a bare number.
    Sets(&'static str, &'static str),
    /// With what the manual says of it.
    Becomes(fn(&str) -> Translation, &'static str),
    Harmless,
    /// It changes no answer, but its user should know this.
    Warned(&'static str),
    /// Unless it has one of these values, with which it asks for nothing. Then the way out.
    Refused(&'static str, &'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arity {
    Switch,
    One,
    Several,
}

pub const fn sets(names: &'static str, setting: &'static str) -> Entry {
    sets_in(names, setting, "")
}

pub const fn sets_in(names: &'static str, setting: &'static str, unit: &'static str) -> Entry {
    Entry { names, effect: Effect::Sets(setting, unit) }
}

pub const fn becomes(
    names: &'static str,
    translate: fn(&str) -> Translation,
    about: &'static str,
) -> Entry {
    Entry { names, effect: Effect::Becomes(translate, about) }
}

pub const fn harmless(names: &'static str) -> Entry {
    Entry { names, effect: Effect::Harmless }
}

pub const fn warned(names: &'static str, why: &'static str) -> Entry {
    Entry { names, effect: Effect::Warned(why) }
}

pub const fn refused(names: &'static str, advice: &'static str) -> Entry {
    refused_unless(names, "false", advice)
}

pub const fn refused_unless(
    names: &'static str,
    values: &'static str,
    advice: &'static str,
) -> Entry {
    Entry { names, effect: Effect::Refused(values, advice) }
}

pub fn one(setting: &'static str, value: impl ToString) -> Translation {
    Ok(vec![(setting, value.to_string())])
}

impl Entry {
    pub fn spellings(&self) -> impl Iterator<Item = (&'static str, Arity)> {
        self.names.split(' ').map(|name| match name.split_at(name.len() - 1) {
            (name, "=") => (name, Arity::One),
            (name, "+") => (name, Arity::Several),
            _ => (name, Arity::Switch),
        })
    }
}

/// An entry, under the name that has matched.
#[derive(Clone, Copy)]
pub struct Match {
    pub spelling: &'static str,
    pub arity: Arity,
    pub effect: Effect,
}

impl Server {
    /// In its own table. Hyphens and underscores count as the same.
    pub fn own(&self, name: &str) -> Option<Match> {
        let name = name.replace('_', "-");
        let is_named = |spelling: &str| {
            let spelling = spelling.replace('_', "-");
            spelling.strip_suffix('*').map_or(spelling == name, |start| name.starts_with(start))
        };
        self.entries.iter().find_map(|entry| {
            let (spelling, arity) = entry.spellings().find(|(spelling, _)| is_named(spelling))?;
            Some(Match { spelling, arity, effect: entry.effect })
        })
    }

    pub fn flag(&self, name: &str) -> Option<Match> {
        self.own(name).or_else(|| self.wraps?.flag(name))
    }

    pub fn variable(&self, name: &str) -> Option<Match> {
        if name.contains(char::is_lowercase) {
            return None;
        }
        self.own(name).or_else(|| self.own(&name.strip_prefix(self.prefix?)?.to_lowercase()))
    }
}
