//! llama.cpp's and vLLM's form of grammar, as llguidance's Lark.

use std::{collections::HashMap, sync::LazyLock};

use berth_core::{
    bad_input, bail,
    error::{Result, quoted},
};
use regex_automata::meta::Regex;

/// In the order of their numbers.
const PIECES: [&str; 7] = [
    r"\s+|#[^\n]*",
    r"[A-Za-z_][A-Za-z0-9_-]*\s*::=",
    r"[A-Za-z_][A-Za-z0-9_-]*",
    r#"(?s)"(?:\\.|[^"\\])*""#,
    r"(?s)\[(?:\\.|[^\]\\])*\]|\.",
    r"[()|*+?]|\{[0-9, ]+\}",
    r"(?s).",
];

static LEXER: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new_many(&PIECES).ok());

enum Symbol<'a> {
    Rule(&'a str),
    Lark(String),
}

fn pieces(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let found = LEXER.iter().flat_map(move |lexer| lexer.find_iter(text));
    found
        .map(|found| (found.pattern().as_usize(), &text[found.range()]))
        .filter(|piece| piece.0 > 0)
}

pub fn is_gbnf(text: &str) -> bool {
    matches!(pieces(text).next(), Some((1, _)))
}

pub fn to_lark(text: &str) -> Result<String> {
    let mut rules: Vec<(&str, Vec<Symbol<'_>>)> = Vec::new();
    for (kind, piece) in pieces(text) {
        let symbol = match kind {
            1 => {
                rules.push((piece.trim_end_matches("::=").trim_end(), Vec::new()));
                continue;
            }
            2 => Symbol::Rule(piece),
            3 => Symbol::Lark(format!("/{}/", as_pattern(&piece[1..piece.len() - 1], &[]))),
            4 if piece == "." => Symbol::Lark("/(?s:.)/".into()),
            4 => {
                Symbol::Lark(format!("/[{}]/", as_pattern(&piece[1..piece.len() - 1], &['^', '-'])))
            }
            5 => Symbol::Lark(piece.replace(' ', "")),
            _ => bail!("the grammar has {}, which is not GBNF", quoted(piece)),
        };
        if let Some((_, body)) = rules.last_mut() {
            body.push(symbol);
        }
    }
    let numbers =
        HashMap::<_, _>::from_iter(rules.iter().enumerate().map(|(number, rule)| (rule.0, number)));
    let number = |name| {
        numbers
            .get(name)
            .copied()
            .ok_or_else(|| bad_input!("the grammar has no rule {}", quoted(name)))
    };
    let mut uses = Vec::new();
    for (_, body) in &rules {
        let used = body.iter().filter_map(|symbol| {
            if let Symbol::Rule(name) = symbol { Some(number(*name)) } else { None }
        });
        uses.push(used.collect::<Result<Vec<_>>>()?);
    }
    let is_regular = find_regular(&uses);
    let name = |number: usize| format!("{}{number}", if is_regular[number] { "R" } else { "r" });
    let mut lark = format!("start: {}\n", name(number("root")?));
    for (own, (_, body)) in rules.iter().enumerate() {
        let mut used = uses[own].iter();
        let symbols = body.iter().map(|symbol| match symbol {
            Symbol::Rule(_) => used.next().map(|&number| name(number)).unwrap_or_default(),
            Symbol::Lark(text) => text.replace("//", "\"\""),
        });
        lark += &format!("{}: {}\n", name(own), Vec::from_iter(symbols).join(" "));
    }
    Ok(lark)
}

/// Escapes all signs but `kept`.
fn as_pattern(text: &str, kept: &[char]) -> String {
    let mut pattern = String::new();
    let mut characters = text.chars();
    while let Some(next) = characters.next() {
        let escaped = if next == '\\' { characters.next() } else { None };
        match (next, escaped) {
            (_, Some(letter @ ('n' | 'r' | 't' | 'x' | 'u' | 'U'))) => {
                pattern.extend(['\\', letter])
            }
            (_, None) if next.is_alphanumeric() || kept.contains(&next) => pattern.push(next),
            _ => pattern += &format!("\\x{{{:x}}}", u32::from(escaped.unwrap_or(next))),
        }
    }
    pattern
}

/// The rules that lead to no recursion. As terminals they cost far less for each token.
fn find_regular(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (rule, used) in uses.iter().enumerate() {
        used.iter().for_each(|&other| users[other].push(rule));
    }
    let mut unsettled = Vec::from_iter(uses.iter().map(Vec::len));
    let mut settled = Vec::from_iter((0..uses.len()).filter(|&rule| unsettled[rule] == 0));
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    unsettled.into_iter().map(|count| count == 0).collect()
}
