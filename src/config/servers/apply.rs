//! From another server's flags and variables to berth's settings.

use berth_core::words::is_among;

use super::entry::{Arity, Effect, Match, Server, WARNING};
use crate::{Layers, Origin};

/// Docker and the Hub's clients have these for their own ends.
const NOT_READ: [&str; 4] = ["ENV", "HF_TOKEN", "HOSTNAME", "HUGGINGFACE_HUB_CACHE"];

/// A flag's name, with its dash if it is a short one, and any value after its `=`.
pub fn flag_in(argument: &str) -> Option<(&str, Option<&str>)> {
    let is_short =
        argument.strip_prefix('-').is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    let flag = if is_short { argument } else { argument.strip_prefix("--")? };
    let (name, value) =
        flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
    // vLLM writes a key of a JSON flag after a dot.
    name.split('.').next().filter(|name| !name.is_empty()).map(|name| (name, value))
}

/// Whether it is a flag, and not one that `is_ours`.
pub fn is_foreign(argument: &str, is_ours: impl Fn(&str) -> bool) -> bool {
    flag_in(argument).is_some_and(|(name, _)| !is_ours(name))
}

/// Takes the server's flags out of `arguments`, and returns what they set.
pub fn take_flags(server: &Server, arguments: &mut Vec<String>) -> Layers {
    let is_boolean = |word: &String| ["true", "false"].contains(&word.to_lowercase().as_str());
    let mut taken = Vec::new();
    let mut rest = std::mem::take(arguments).into_iter().peekable();
    while let Some(argument) = rest.next() {
        let found = flag_in(&argument).and_then(|(name, value)| match server.flag(name) {
            Some(found) => Some((name, found, value)),
            None => {
                let found = server.flag(name.replace('_', "-").strip_prefix("no-")?)?;
                Some((name, found, Some("false")))
            }
        });
        let Some((name, found, value)) = found else {
            arguments.push(argument);
            continue;
        };
        let most = match found.arity {
            Arity::Several if value.is_none() => usize::MAX,
            Arity::One if value.is_none() => 1,
            Arity::Switch if value.is_none() && rest.peek().is_some_and(is_boolean) => 1,
            _ => 0,
        };
        let following = std::iter::from_fn(|| rest.next_if(|next| flag_in(next).is_none()));
        let mut values =
            Vec::from_iter(value.map(String::from).into_iter().chain(following.take(most)));
        if values.is_empty() {
            values.push("true".into());
        }
        let dashes = if name.starts_with('-') { "" } else { "--" };
        taken.push((Origin::Argument(format!("{dashes}{name}")), found, values));
    }
    let mut layers = Layers::default();
    for (origin, found, values) in taken {
        let mut of_flag = Layers::default();
        apply(server, found, &origin, &values, true, &mut of_flag);
        // As with berth's own flags, the last one wins.
        layers.add_stronger(of_flag);
    }
    layers
}

/// False if it is none of the server's.
pub fn add_variable(
    server: &Server,
    is_certain: bool,
    variable: &str,
    value: &str,
    layers: &mut Layers,
) -> bool {
    // A name with no prefix could be anybody's.
    let is_readable = is_certain || server.prefix.is_some_and(|prefix| !prefix.is_empty());
    let Some(found) = server.variable(variable).filter(|_| is_readable) else { return false };
    let is_list = found.arity == Arity::Several && !value.trim_start().starts_with(['{', '[']);
    let values = if is_list { value.split_whitespace().collect() } else { vec![value.trim()] };
    if !NOT_READ.contains(&variable) {
        apply(server, found, &Origin::Variable(variable.into()), &values, is_certain, layers);
    }
    true
}

/// Unless it `may_refuse`, a refusal is a warning, since berth has started with this before.
fn apply(
    server: &Server,
    found: Match,
    origin: &Origin,
    values: &[impl AsRef<str>],
    may_refuse: bool,
    layers: &mut Layers,
) {
    let title = server.title;
    let mut refusals = Vec::new();
    for value in values.iter().map(AsRef::as_ref) {
        match found.effect {
            Effect::Sets("api-key", _) if values.len() > 1 => refusals.push("give one key".into()),
            Effect::Sets(name, unit) => layers.add_with_unit(name, value, unit, origin),
            Effect::Becomes(translate, _) => match translate(value) {
                Ok(settings) => {
                    for (name, value) in settings {
                        match name {
                            WARNING => layers.warnings.push(format!("{origin}: {value}")),
                            _ => layers.add(name, &value, origin),
                        }
                    }
                }
                Err(advice) => refusals.push(advice),
            },
            Effect::Harmless => {}
            Effect::Warned(why) => {
                return layers.warnings.push(format!("{origin} has no effect: {why}"));
            }
            Effect::Refused(..) if value.is_empty() => {}
            Effect::Refused(neutral, _) if is_among(&value.to_lowercase(), &[neutral]) => {}
            Effect::Refused(_, advice) => refusals.push(advice.into()),
        }
    }
    match refusals.first() {
        Some(advice) if may_refuse => {
            layers.refusals.push(format!("{title}'s {origin} is not supported: {advice}"))
        }
        Some(advice) => layers.warnings.push(format!("{origin} has no effect: {advice}")),
        None => {}
    }
}
