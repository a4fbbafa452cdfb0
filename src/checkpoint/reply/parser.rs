//! Cuts a message into its parts as it grows. They do not depend on the pieces that it comes in.

use std::sync::Arc;

use berth_core::guidance::{Guidance, Part, Tool, Tools};
use serde_json::{Map, Value};

use super::{
    content::Unreadable,
    delimiter::{Delimiter, Found},
    field::{Field, Role},
    format::ReplyFormat,
};

/// Each try reads the whole call again.
const MAX_FALSE_CLOSES: usize = 64;

/// What the answers to one request are read by.
pub struct Reader {
    fields: Vec<Arc<Field>>,
    tools: Vec<Tool>,
    is_parallel: bool,
    /// A grammar writes the text, so nothing within it is a mark, and no space is dropped.
    is_verbatim: bool,
}

#[derive(Clone)]
pub struct Parser {
    reader: Arc<Reader>,
    /// What may be the start of a delimiter.
    held: String,
    before: Option<u8>,
    open: Option<Region>,
    text: Trimmed,
    reasoning: Trimmed,
    has_marks: bool,
    has_calls: bool,
    pub has_reasoned: bool,
}

/// A part that a delimiter has opened.
#[derive(Clone)]
struct Region {
    field: Arc<Field>,
    /// A call's, from its delimiter on, in case it has to be given as text.
    written: String,
    body_start: usize,
    captures: Map<String, Value>,
    false_closes: usize,
}

/// Keeps spaces back until it is known that they are not at an end.
#[derive(Clone, Default)]
struct Trimmed {
    spaces: String,
    has_begun: bool,
}

impl Reader {
    /// `None` if there is nothing to look for.
    pub fn new(format: &ReplyFormat, guidance: &Guidance) -> Option<Self> {
        let is_enforced = guidance.enforces_calls();
        let reads_calls = guidance.tools.is_some() && !is_enforced;
        let usual = format.fields.iter().filter(|field| reads_calls || field.role != Role::Calls);
        let fields =
            Vec::from_iter(usual.chain(format.enforced.iter().filter(|_| is_enforced)).cloned());
        let (tools, is_parallel) = match &guidance.tools {
            Some(Tools { callable, is_parallel, .. }) => (callable.clone(), *is_parallel),
            None => (Vec::new(), true),
        };
        let is_verbatim = guidance.constraint.is_some();
        (guidance.is_message && !fields.is_empty()).then_some(Self {
            fields,
            tools,
            is_parallel,
            is_verbatim,
        })
    }

    /// Whether it needs to be shown this special token.
    pub fn mentions(&self, token: &str) -> bool {
        let token = token.replace('\\', "");
        self.fields.iter().any(|field| field.mentioned.contains(&token))
    }
}

impl Trimmed {
    fn push(&mut self, text: &str, drops_start: bool) -> String {
        let words = text.trim_end();
        if words.is_empty() {
            self.spaces += text;
            return String::new();
        }
        let ready = std::mem::replace(&mut self.spaces, text[words.len()..].into()) + words;
        let is_start = !std::mem::replace(&mut self.has_begun, true);
        if is_start && drops_start { ready.trim_start().into() } else { ready }
    }
}

impl Parser {
    /// A template may have begun the message, with the start of its reasoning or all of it.
    pub fn after(prompt: &str, format: &ReplyFormat, reader: Arc<Reader>) -> Self {
        let mut parser = Self {
            reader,
            held: String::new(),
            before: None,
            open: None,
            text: Trimmed::default(),
            reasoning: Trimmed::default(),
            has_marks: false,
            has_calls: false,
            has_reasoned: false,
        };
        let anchored = format.anchor.as_ref().and_then(|anchor| anchor.last_end(prompt));
        let start = anchored.or_else(|| {
            let [open, close] = format.reasoning_marks();
            let (before, after) = prompt.rsplit_once(open?)?;
            ["", close.unwrap_or_default()].contains(&after.trim()).then_some(before.len())
        });
        parser.push(start.and_then(|start| prompt.get(start..)).unwrap_or_default(), false);
        parser.text.spaces.clear();
        parser.has_marks = parser.open.is_some();
        parser
    }

    pub fn is_reasoning(&self) -> bool {
        self.open.as_ref().is_some_and(|region| region.field.role == Role::Reasoning)
    }

    /// It has the one call that was allowed.
    pub fn is_complete(&self) -> bool {
        self.has_calls && !self.reader.is_parallel
    }

    /// Gives what is now certain.
    pub fn push(&mut self, piece: &str, is_last: bool) -> Vec<Part> {
        let text = std::mem::take(&mut self.held) + piece;
        let reader = self.reader.clone();
        let mut parts = Vec::new();
        let mut rest = &text[..];
        while let Some(first) = rest.chars().next().filter(|_| !self.is_complete()) {
            let length = match self.look(&reader, rest, is_last) {
                (Found::Perhaps, _) => break,
                (Found::Yes(length), opened) => {
                    self.pass(&rest[..length], opened, &mut parts);
                    length
                }
                (Found::No, _) => {
                    self.add(&rest[..first.len_utf8()], &mut parts);
                    first.len_utf8()
                }
            };
            self.before = Some(rest.as_bytes()[length - 1]);
            rest = &rest[length..];
        }
        self.held = rest.into();
        if is_last {
            self.close(None, &mut parts);
            if !self.has_calls && !self.drops_spaces() && !self.text.spaces.is_empty() {
                Part::Text(std::mem::take(&mut self.text.spaces)).add_to(&mut parts);
            }
        }
        parts
    }

    /// A message with no marks in it stays just as it was written.
    fn drops_spaces(&self) -> bool {
        self.has_marks && !self.reader.is_verbatim
    }

    /// The longest delimiter that counts here, with the field that it opens.
    fn look<'a>(
        &self,
        reader: &'a Reader,
        text: &str,
        is_last: bool,
    ) -> (Found, Option<&'a Arc<Field>>) {
        let mut best = (Found::No, None);
        if reader.is_verbatim && self.text.has_begun {
            return best;
        }
        let mut consider = |delimiter: &Option<Delimiter>, opened| {
            let found =
                delimiter.as_ref().map_or(Found::No, |own| own.starts(text, self.before, is_last));
            let is_better = match (best.0, found) {
                (Found::Yes(longest), Found::Yes(length)) => length > longest,
                (Found::Perhaps, _) | (_, Found::No) => false,
                _ => true,
            };
            if is_better {
                best = (found, opened);
            }
        };
        for field in &reader.fields {
            match &self.open {
                Some(region) if !Arc::ptr_eq(&region.field, field) => {}
                // With nothing to close it, a call lasts until the next.
                Some(_) if field.close.is_none() && field.role == Role::Calls => {
                    consider(&field.open, Some(field))
                }
                Some(_) => consider(&field.close, None),
                None if field.open.is_some() => consider(&field.open, Some(field)),
                None => consider(&field.close, None),
            }
        }
        best
    }

    fn pass(&mut self, mark: &str, opened: Option<&Arc<Field>>, parts: &mut Vec<Part>) {
        self.has_marks = true;
        if !self.close(Some((mark, opened.is_none())), parts) {
            return;
        }
        self.open = opened.filter(|_| !self.is_complete()).map(|field| Region {
            field: field.clone(),
            written: mark.into(),
            body_start: mark.len(),
            captures: field.open.as_ref().map(|open| open.captures(mark)).unwrap_or_default(),
            false_closes: 0,
        });
    }

    fn add(&mut self, text: &str, parts: &mut Vec<Part>) {
        let part = match &mut self.open {
            Some(region) if region.field.role == Role::Calls => return region.written += text,
            Some(region) if region.field.role == Role::Reasoning => {
                Part::Reasoning(self.reasoning.push(text, true))
            }
            _ => {
                let drops_start = self.drops_spaces();
                Part::Text(self.text.push(text, drops_start))
            }
        };
        if part.text().or(part.reasoning()) != Some("") {
            part.add_to(parts);
        }
    }

    /// `mark` is what ends it, and whether that is its own. False if that is only text in a call.
    fn close(&mut self, mark: Option<(&str, bool)>, parts: &mut Vec<Part>) -> bool {
        let Some(mut region) = self.open.take() else { return true };
        self.has_reasoned |= region.field.role == Role::Reasoning;
        if region.field.role != Role::Calls {
            return true;
        }
        let own_mark = mark.filter(|(_, is_own)| *is_own).map_or("", |(mark, _)| mark);
        let mut scope = region.captures.clone();
        scope.extend(region.field.close.iter().flat_map(|close| close.captures(own_mark)));
        let body = &region.written[region.body_start..];
        match (region.field.calls(body, scope, &self.reader.tools), mark) {
            (Ok(calls), _) => {
                let most = if self.reader.is_parallel { usize::MAX } else { 1 };
                parts.extend(calls.into_iter().take(most).map(Part::Call));
                self.has_calls = true;
            }
            (Err(Unreadable::Unfinished), Some((mark, _)))
                if region.false_closes < MAX_FALSE_CLOSES =>
            {
                region.written += mark;
                region.false_closes += 1;
                self.open = Some(region);
                return false;
            }
            (Err(_), _) => self.add(&(region.written + own_mark), parts),
        }
        true
    }
}
