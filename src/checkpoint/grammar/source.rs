//! A request's constraint and tools as one grammar, in llguidance's Lark.

use berth_core::{
    error::Result,
    guidance::{Constraint, Guidance, Tool, Tools},
};
use llguidance::{
    api::{GrammarWithLexer, TopLevelGrammar},
    regex_to_lark,
};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::{gbnf, schema};
use crate::{
    reply::{CallSyntax, ReplyFormat},
    tokenizer::is_special,
};

/// For a request that has a grammar.
pub fn source(
    guidance: &Guidance,
    format: &ReplyFormat,
    tokenizer: &Tokenizer,
) -> Result<TopLevelGrammar> {
    let mut writer = Writer { tokenizer, rules: String::new(), inner: Vec::new() };
    let before_text = if guidance.is_message { &format.before_text[..] } else { "" };
    let before_text = writer.literal(before_text);
    let trigger = &format.calls.trigger;
    let mut choices = Vec::new();
    match (&guidance.constraint, &guidance.tools) {
        (_, Some(Tools { is_required: true, .. })) => {}
        (Some(constraint), None) if before_text.is_empty() => {
            return Ok(TopLevelGrammar::from_grammar(of_constraint(constraint)?));
        }
        (Some(constraint), _) => {
            choices.push(format!("{before_text} {}", writer.add(of_constraint(constraint)?)))
        }
        (None, _) => choices.push(format!("{before_text} text")),
    }
    if let Some(tools) = &guidance.tools {
        let is_free = !tools.is_required && guidance.constraint.is_none();
        let head = writer.head(trigger, is_free);
        choices.push(format!("{head} {}", writer.calls(tools, &format.calls)?));
    }
    let lark = format!("start: {}\n{}", choices.join(" | "), writer.rules);
    let mut grammar = TopLevelGrammar::from_lark(lark);
    grammar.grammars.extend(writer.inner);
    Ok(grammar)
}

fn of_constraint(constraint: &Constraint) -> Result<GrammarWithLexer> {
    Ok(GrammarWithLexer::from_lark(match constraint {
        Constraint::JsonSchema(schema) => return of_schema(schema),
        Constraint::Regex(pattern) => format!("start: /{}/", regex_to_lark(pattern, "dw")),
        Constraint::Choice(texts) => {
            format!(
                "start: ONE\nONE: {}",
                Vec::from_iter(texts.iter().map(|text| quoted(text))).join(" | ")
            )
        }
        Constraint::Grammar(text) if gbnf::is_gbnf(text) => gbnf::to_lark(text)?,
        Constraint::Grammar(text) => text.clone(),
    }))
}

pub fn of_arguments(tool: &Tool, tools: &Tools) -> Result<GrammarWithLexer> {
    let any_object = json!({"type": "object"});
    let schema = if tool.is_strict || tools.is_required { &tool.parameters } else { &any_object };
    of_schema(schema).map_err(|error| error.at(tool.place()))
}

fn of_schema(schema: &Value) -> Result<GrammarWithLexer> {
    schema::prepare(schema).map(GrammarWithLexer::from_json_schema)
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    inner: Vec<GrammarWithLexer>,
}

impl Writer<'_> {
    /// Gives what refers to it.
    fn add(&mut self, grammar: GrammarWithLexer) -> String {
        let name = format!("inner_{}", self.inner.len());
        self.inner.push(GrammarWithLexer { name: Some(name.clone()), ..grammar });
        format!("@{name}")
    }

    /// The special tokens in it stand for themselves.
    fn literal(&self, text: &str) -> String {
        let mut symbols = Vec::new();
        let mut rest = text;
        let encoding = self.tokenizer.encode_fast(text, false).unwrap_or_default();
        for &id in encoding.get_ids().iter().filter(|&&id| is_special(self.tokenizer, id)) {
            let token = self.tokenizer.id_to_token(id).unwrap_or_default();
            if let Some((before, after)) = rest.split_once(&token) {
                symbols.extend([quoted(before), format!("<[{id}]>")]);
                rest = after;
            }
        }
        symbols.push(quoted(rest));
        symbols.retain(|symbol| symbol != "\"\"");
        symbols.join(" ")
    }

    /// What comes before the calls. Where text `is_free`, it may lead up to them.
    fn head(&mut self, trigger: &str, is_free: bool) -> String {
        let literal = self.literal(trigger);
        if !is_free {
            return literal;
        }
        self.rules += "text: TEXT\nANY: /(?s:.*)/\n";
        if trigger.is_empty() {
            self.rules += "TEXT: ANY\n";
            literal
        } else if literal == quoted(trigger) {
            self.rules += &format!("TEXT: ANY\nhead[lazy]: ANY {literal}\n");
            "head".into()
        } else {
            // The parser would take the token's text for the token.
            self.rules += &format!("TEXT: ANY & ~(ANY {} ANY)\n", quoted(trigger));
            format!("text {literal}")
        }
    }

    fn calls(&mut self, tools: &Tools, syntax: &CallSyntax) -> Result<String> {
        let (before, after) = syntax.call.split_once("{arguments}").unwrap_or_default();
        let mut each = Vec::new();
        for tool in &tools.callable {
            let arguments = self.add(of_arguments(tool, tools)?);
            each.push(format!(
                "{} {arguments}",
                self.literal(&before.replace("{name}", &tool.name))
            ));
        }
        let each = each.join(" | ");
        self.rules += &format!("call: ({each}) {}\n", self.literal(after));
        let separator = syntax.separator.as_ref().filter(|_| tools.is_parallel);
        let more = separator.map(|separator| format!("({} call)*", self.literal(separator)));
        Ok(format!(
            "{} call {} {}",
            self.literal(&syntax.start),
            more.unwrap_or_default(),
            self.literal(&syntax.end)
        ))
    }
}
