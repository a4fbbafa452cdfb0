//! What opens or closes a part of a message. It can tell whether a text may yet turn into it.

use regex_automata::{
    Anchored,
    dfa::{Automaton, StartKind, dense},
    meta::Regex,
    nfa::thompson,
    util::{primitives::StateID, start, syntax},
};
use serde_json::{Map, Value};

/// No more is ever held back, and no more is read again for each token.
const MAX_LENGTH: usize = 512;
const MAX_AUTOMATON: usize = 1 << 20;

pub struct Delimiter {
    automaton: dense::DFA<Vec<u32>>,
    regex: Regex,
    /// One way to write it, unless it is a pattern.
    pub literal: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    No,
    /// More text will tell.
    Perhaps,
    /// With its length.
    Yes(usize),
}

/// Its classes are those of ASCII, which keeps an automaton small.
fn python_syntax() -> syntax::Config {
    syntax::Config::new().dot_matches_new_line(true).unicode(false).utf8(false)
}

fn from_python(pattern: &str) -> String {
    pattern.replace(r"\Z", r"\z").replace(r"\<", "<").replace(r"\>", ">")
}

pub fn regex(pattern: &str) -> Result<Regex, String> {
    let built = Regex::builder().syntax(python_syntax()).build(&from_python(pattern));
    built.map_err(|_| format!("the pattern {pattern} is not implemented"))
}

/// The named groups of each match.
pub fn groups<'a>(regex: &'a Regex, text: &'a str) -> impl Iterator<Item = Map<String, Value>> {
    regex.captures_iter(text).map(|found| {
        let names = regex.group_info().all_names().filter_map(|(.., name)| name);
        let group = |name: &str| {
            Some((name.into(), text.get(found.get_group_by_name(name)?.range())?.into()))
        };
        names.filter_map(group).collect()
    })
}

impl Delimiter {
    pub fn of_literals(mut literals: Vec<String>) -> Result<Self, String> {
        let literal = literals.first().cloned();
        literals.sort_by_key(|literal| std::cmp::Reverse(literal.len()));
        let patterns = Vec::from_iter(literals.iter().map(|text| regex_syntax::escape(text)));
        Ok(Self { literal, ..Self::of_pattern(&patterns.join("|"))? })
    }

    pub fn of_pattern(pattern: &str) -> Result<Self, String> {
        let regex = regex(pattern)?;
        let config = dense::Config::new()
            .start_kind(StartKind::Anchored)
            .determinize_size_limit(Some(MAX_AUTOMATON))
            .dfa_size_limit(Some(MAX_AUTOMATON));
        let automaton = dense::Builder::new()
            .configure(config)
            .syntax(python_syntax())
            .thompson(thompson::Config::new().utf8(false))
            .build(&from_python(pattern))
            .map_err(|_| format!("the pattern {pattern} is too large"))?;
        Ok(Self { automaton, regex, literal: None })
    }

    /// Whether `text`, which follows the byte `before`, starts with it. It is never empty.
    pub fn starts(&self, text: &str, before: Option<u8>, is_last: bool) -> Found {
        let automaton = &self.automaton;
        let start = start::Config::new().anchored(Anchored::Yes).look_behind(before);
        let Ok(mut state) = automaton.start_state(&start) else { return Found::No };
        let mut found = Found::No;
        for (index, byte) in text.bytes().enumerate() {
            // An automaton tells of a match one byte late.
            state = automaton.next_state(state, byte);
            if automaton.is_match_state(state) && index > 0 && text.is_char_boundary(index) {
                found = Found::Yes(index);
            }
            if automaton.is_dead_state(state) || index == MAX_LENGTH {
                return found;
            }
        }
        let is_whole = automaton.is_match_state(automaton.next_eoi_state(state));
        let is_settled = |next| automaton.is_match_state(next) && self.is_spent(next);
        if is_whole && (is_last || self.successors(state).all(is_settled)) {
            Found::Yes(text.len())
        } else if is_last || self.is_spent(state) {
            found
        } else {
            Found::Perhaps
        }
    }

    fn successors(&self, state: StateID) -> impl Iterator<Item = StateID> {
        let bytes =
            self.automaton.byte_classes().representatives(..).filter_map(|unit| unit.as_u8());
        bytes.map(move |byte| self.automaton.next_state(state, byte))
    }

    /// Whether nothing that follows can make another match.
    fn is_spent(&self, state: StateID) -> bool {
        let automaton = &self.automaton;
        !automaton.is_match_state(automaton.next_eoi_state(state))
            && self.successors(state).all(|next| automaton.is_dead_state(next))
    }

    /// For a text that is this delimiter.
    pub fn captures(&self, text: &str) -> Map<String, Value> {
        groups(&self.regex, text).next().unwrap_or_default()
    }

    /// Where its last match ends.
    pub fn last_end(&self, text: &str) -> Option<usize> {
        self.regex.find_iter(text).last().map(|found| found.end())
    }
}
