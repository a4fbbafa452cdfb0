//! `{"inputs", "parameters"}` on `/invocations`, answered as the Hugging Face container would.

use serde_json::{Map, Value, json};

use super::{
    Answers, Exchange, Purpose, Reply, finish, images, joined, openai, options::EVERY_LABEL,
    write_answer,
};
use crate::{
    codec::{self, Fields, Format, Framing, Heading, Whole, records, write::Writer},
    config::{InvocationsFormat, TextSettings},
    error::{Error, Kind, Result},
    task::{Answer, Content, Item, Task},
};

/// The keys of an input that is two texts.
pub const PAIRS: [[&str; 2]; 2] = [["text", "text_pair"], ["question", "context"]];

/// What the model and the caller's headers say about a body and its reply.
#[derive(Clone, Copy)]
pub struct Style {
    pub takes_images: bool,
    pub purpose: Purpose,
    pub format: Format,
    /// The reply is one line of a longer one.
    pub is_record: bool,
}

impl Style {
    pub fn new(task: Task, settings: &TextSettings, format: Format) -> Self {
        let shape = settings.format_for(task);
        let names_pooling =
            settings.task.as_deref().and_then(Task::named) == Some(Task::SentenceEmbedding);
        let purpose = if shape == InvocationsFormat::HuggingFace && !names_pooling {
            Purpose::Unpooled
        } else {
            Purpose::Own
        };
        Self { takes_images: task.takes_images(), purpose, format, is_record: false }
    }
}

pub fn decode(body: Value, style: Style) -> Result<Exchange> {
    let mut fields = open(if body.is_object() { body } else { json!({"inputs": body}) })?;
    if !style.takes_images && !fields.has("inputs") && (fields.has("input") || fields.has("query"))
    {
        if !matches!(style.format, Format::Json | Format::JsonLines) {
            return Err(Error::new(
                Kind::NotAcceptable,
                "a body with input or query is answered in JSON",
            ));
        }
        return if fields.has("input") {
            openai::embeddings(fields)
        } else {
            openai::rerank(fields)
        };
    }
    let (items, is_list) = read_inputs(&mut fields, style.takes_images)?;
    of_items(items, is_list, fields, style)
}

pub fn of_items(items: Vec<Item>, is_list: bool, fields: Fields, style: Style) -> Result<Exchange> {
    let is_text = matches!(items[..], [Item::Text(_)]);
    let reply = Shaped { style, is_list, wraps_label: is_text && !is_list };
    Exchange::new(items, is_list, fields, style.purpose, reply)
}

/// A body's fields, with its parameters among them.
pub(super) fn open(mut body: Value) -> Result<Fields> {
    for path in ["/top_k", "/parameters/top_k"] {
        body.pointer_mut(path)
            .filter(|count| count.is_null())
            .into_iter()
            .for_each(|count| *count = EVERY_LABEL.into());
    }
    let mut fields = Fields::of(body)?;
    fields.open("parameters").map(|()| fields)
}

/// The items, and whether they came as a list.
pub(super) fn read_inputs(fields: &mut Fields, takes_images: bool) -> Result<(Vec<Item>, bool)> {
    let mut inputs = fields.take("inputs")?.or(fields.take("instances")?);
    if inputs.is_none() {
        let keys = if takes_images { &images::KEYS[..] } else { PAIRS.as_flattened() };
        let mut own = Map::new();
        for key in keys {
            own.extend(fields.take::<Value>(key)?.map(|value| (key.to_string(), value)));
        }
        inputs = (!own.is_empty()).then(|| own.into());
    }
    let one = |input| if takes_images { images::from_json(input) } else { read_item(input) };
    let items = match inputs.ok_or_else(|| Error::bad_input("the body needs inputs"))? {
        Value::Array(items) => items,
        Value::Object(columns) if columns.values().any(Value::is_array) => by_row(&columns)?,
        input => return Ok((vec![one(input)?], false)),
    };
    let located =
        |(index, input)| one(input).map_err(|error| error.at(format_args!("input {index}")));
    Ok((items.into_iter().enumerate().map(located).collect::<Result<_>>()?, true))
}

/// Lists go together entry by entry, and anything else goes with every entry.
fn by_row(columns: &Map<String, Value>) -> Result<Vec<Value>> {
    const MAX_REPEATED: usize = 128 << 20;
    let lengths = || columns.values().filter_map(Value::as_array).map(Vec::len);
    let count = lengths().max().unwrap_or(0);
    let repeated = columns.iter().map(|(key, column)| {
        key.len() + if column.is_array() { 0 } else { column.to_string().len() }
    });
    if lengths().any(|length| length != count)
        || count.saturating_mul(repeated.sum::<usize>() + 64) > MAX_REPEATED
    {
        return Err(Error::bad_input(format!(
            "the lists in inputs must be equally long, and come to at most {MAX_REPEATED} bytes"
        )));
    }
    let row = |row| {
        columns
            .iter()
            .map(move |(key, column)| (key.as_str(), column.get(row).unwrap_or(column).clone()))
            .collect()
    };
    Ok((0..count).map(row).collect())
}

fn read_item(input: Value) -> Result<Item> {
    let texts = match input {
        Value::Object(mut own) => {
            own.retain(|_, value| !value.is_null());
            let keys = PAIRS.iter().find(|[first, _]| own.contains_key(*first));
            let texts: Vec<Value> =
                keys.into_iter().flatten().filter_map(|key| own.remove(*key)).collect();
            if own.is_empty() { texts } else { Vec::new() }
        }
        Value::Array(mut texts) if texts.len() == 1 => return read_item(texts.remove(0)),
        Value::Array(texts) => texts,
        text => vec![text],
    };
    let texts: Option<Vec<String>> =
        texts.into_iter().map(|text| serde_json::from_value(text).ok()).collect();
    texts.and_then(item_of).ok_or_else(|| {
        Error::bad_input("an input is a string, {text, text_pair} or {question, context}")
    })
}

/// `None` unless there are one or two.
pub fn item_of(mut texts: Vec<String>) -> Option<Item> {
    match (texts.pop(), texts.pop(), texts.pop()) {
        (Some(text), None, _) => Some(Item::Text(text)),
        (Some(second), Some(first), None) => Some(Item::Pair(first, second)),
        _ => None,
    }
}

struct Shaped {
    style: Style,
    is_list: bool,
    /// The pipeline puts a lone text's label in a list, but not a lone pair's.
    wraps_label: bool,
}

impl Reply for Shaped {
    fn whole(&self, _: &Heading, answers: Answers) -> Result<(Whole, u64)> {
        let mut writer = Writer::default();
        match self.style.format {
            Format::Csv => return self.table(&answers),
            Format::Npy => {
                let numbers =
                    joined(&answers).filter(|numbers| codec::can_encode(Format::Npy, numbers));
                let numbers = numbers.ok_or_else(|| {
                    Error::new(
                        Kind::NotAcceptable,
                        "this answer is not one array; ask for application/json",
                    )
                })?;
                let body = codec::encode(Format::Npy, &numbers, Framing::default())?.body;
                return Ok((Whole { body, json_length: None }, 0));
            }
            Format::Json | Format::JsonLines => {}
        }
        let is_bare = match &answers[..] {
            [(Task::QuestionAnswering | Task::FillMask, _)] => true,
            [(Task::SentenceEmbedding, _)] => false,
            [
                (Task::TextClassification, Answer { content: Content::Json(Value::Object(_)), .. }),
            ] => !self.is_list && !self.wraps_label,
            _ => !self.is_list,
        };
        match is_bare {
            true => write_answer(&mut writer, &answers[0].1),
            false => writer.array(&answers, |writer, (_, answer)| write_answer(writer, answer)),
        }
        if self.style.format == Format::JsonLines && !self.style.is_record {
            writer.text("\n");
        }
        Ok(finish(writer))
    }
}

impl Shaped {
    /// A header, and a line for each answer. A record's header is taken off again by its sheet.
    fn table(&self, answers: &Answers) -> Result<(Whole, u64)> {
        let (mut header, mut lines) = (None, Vec::new());
        for (task, answer) in answers {
            let (columns, line) = cells(*task, answer);
            if *header.get_or_insert_with(|| columns.clone()) != columns
                || (self.style.is_record && !lines.is_empty())
            {
                return Err(Error::bad_input(
                    "these answers do not fit a line of CSV each; ask for JSON",
                ));
            }
            lines.extend(line);
        }
        Ok((
            Whole {
                body: [header.unwrap_or_default().join(",").as_bytes(), b"\n", &lines].concat(),
                json_length: None,
            },
            0,
        ))
    }
}

/// The columns of a task's answers, where no answer is there to show them.
pub fn usual_columns(task: Task) -> Vec<String> {
    let names: &[&str] = match task {
        Task::TextClassification => &["label", "score"],
        Task::QuestionAnswering => &["score", "start", "end", "answer"],
        _ => &["output"],
    };
    names.iter().map(|name| name.to_string()).collect()
}

/// A vector or a flat object has a cell for each value. Anything else is one cell of JSON.
fn cells(task: Task, answer: &Answer) -> (Vec<String>, Vec<u8>) {
    let is_flat = |value: &Value| !value.is_array() && !value.is_object();
    let (columns, cells): (Vec<String>, Vec<String>) = match &answer.content {
        Content::Numbers(numbers) if task != Task::FeatureExtraction => {
            return (
                codec::column_names_of(&numbers.specs()),
                codec::write::csv(numbers, false).body,
            );
        }
        Content::Json(Value::Object(fields)) if fields.values().all(is_flat) => {
            let cell =
                |value: &Value| value.as_str().map_or_else(|| value.to_string(), records::cell);
            fields.iter().map(|(key, value)| (key.clone(), cell(value))).unzip()
        }
        _ => {
            let mut writer = Writer::default();
            write_answer(&mut writer, answer);
            (
                vec!["output".to_owned()],
                vec![records::in_quotes(&String::from_utf8_lossy(&writer.finish().body))],
            )
        }
    };
    (columns, (cells.join(",") + "\n").into_bytes())
}
