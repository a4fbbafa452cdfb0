//! A server's table, for the manual.

use berth_core::error::listed;

use super::entry::{Effect, Entry, Server};
use crate::table;

pub fn markdown(server: &Server) -> String {
    let mut page = format!("| {}'s | In berth |\n|---|---|\n", server.title);
    let defaults = server.defaults.iter().filter(|(name, _)| table::find(name).is_some());
    let defaults = listed(defaults.map(|(name, value)| format!("`--{name}={value}`")));
    page += &format!("| Defaults | {defaults} |\n");
    page.extend(server.entries.iter().map(row));
    page
}

fn row(entry: &Entry) -> String {
    let written = |(name, _): (&str, _)| {
        let is_long_flag = name.starts_with(char::is_lowercase);
        format!("`{}{name}`", if is_long_flag { "--" } else { "" })
    };
    let effect = match entry.effect {
        Effect::Sets("weights" | "source", _) => "MODEL".to_owned(),
        Effect::Sets(name, _) if table::find(name).is_some() => format!("`--{name}`"),
        Effect::Sets(..) => "Honoured".to_owned(),
        Effect::Becomes(_, about) => about.to_owned(),
        Effect::Harmless => "Harmless".to_owned(),
        Effect::Warned(why) => format!("A warning: {why}"),
        Effect::Refused("false", advice) => format!("Refused: {advice}"),
        Effect::Refused(neutral, advice) => {
            format!("Refused unless it is {}: {advice}", neutral.replace(' ', " or "))
        }
    };
    format!("| {} | {effect} |\n", listed(entry.spellings().map(written)))
}
