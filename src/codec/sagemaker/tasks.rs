//! `{"inputs", "parameters"}` on `/invocations`, answered as the Hugging Face container would.

use std::sync::Arc;

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Place, Result},
    format::{Format, InvocationsFormat},
    memory::Permit,
    task::{Answer, Content, Item, Task},
};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::{
    Encoded, Fields, Framing, Heading, csv,
    openai::tasks as openai,
    tasks::{
        Answers, Decoded, Inputs, PAIRS, Purpose, Reply, datum_of, each_answer, form, images,
        item_of, joined, options::EVERY_LABEL,
    },
    workflow::Datum,
    write,
};

/// What the model and the caller's headers say about a body and its reply.
#[derive(Clone, Copy)]
pub struct Style {
    pub takes_files: bool,
    pub purpose: Purpose,
    pub format: Format,
}

impl Style {
    /// `names_pooling` says that the task was set to sentence embeddings by name.
    pub fn new(task: Task, shape: InvocationsFormat, names_pooling: bool, format: Format) -> Self {
        let is_unpooled = shape == InvocationsFormat::HuggingFace && !names_pooling;
        let purpose = if is_unpooled { Purpose::Unpooled } else { Purpose::Default };
        Self { takes_files: task.takes_files(), purpose, format }
    }
}

pub fn decode(body: Value, style: Style) -> Result<Decoded> {
    let mut fields = open(if body.is_object() { body } else { json!({"inputs": body}) })?;
    if !fields.has("inputs") && (fields.has("input") || fields.has("query")) {
        if !matches!(style.format, Format::Json | Format::JsonLines) {
            return Err(Error::new(
                Kind::NotAcceptable,
                "a body with input or query is answered in JSON",
            ));
        }
        let decode = if fields.has("input") { openai::embeddings } else { openai::rerank };
        return decode(fields);
    }
    let (items, is_list) = read_inputs(&mut fields, style.takes_files)?;
    of_items(items, is_list, fields, style)
}

pub fn of_items(items: Vec<Item>, is_list: bool, fields: Fields, style: Style) -> Result<Decoded> {
    // The pipeline puts a lone text's label in a list, but not a lone pair's.
    let wraps_label = is_list || matches!(items[..], [Item::Text(_)]);
    let reply = move |_: &Heading, answers: Answers| {
        let is_bare = match &answers[..] {
            [(Task::QuestionAnswering | Task::FillMask, _)] => true,
            [(Task::SentenceEmbedding, _)] => false,
            [
                (Task::TextClassification, Answer { content: Content::Json(Value::Object(_)), .. }),
            ] => !wraps_label,
            _ => !is_list,
        };
        let mut all = each_answer(answers);
        Ok(if is_bare { all.swap_remove(0) } else { Datum::List(all) })
    };
    Ok((Inputs::new(items, is_list, fields, style.purpose)?, Box::new(reply)))
}

pub fn of_item(item: Item, style: Style) -> Result<Decoded> {
    of_items(vec![item], false, Fields::default(), style)
}

pub fn of_form(body: Bytes, content_type: &str, style: Style) -> Result<Decoded> {
    let form::Form { files: items, others: parameters } = form::read(body, content_type)?;
    let is_list = items.len() > 1;
    of_items(items, is_list, open(form::as_parameters(parameters).into())?, style)
}

/// A body's fields, with its parameters among them.
pub(crate) fn open(mut body: Value) -> Result<Fields> {
    for path in ["/top_k", "/parameters/top_k"] {
        if let Some(count) = body.pointer_mut(path).filter(|count| count.is_null()) {
            *count = EVERY_LABEL.into();
        }
    }
    let mut fields = Fields::of(body)?;
    fields.open("parameters").map(|()| fields)
}

/// The items, and whether they came as a list.
pub(crate) fn read_inputs(fields: &mut Fields, takes_files: bool) -> Result<(Vec<Item>, bool)> {
    let mut inputs = fields.take("inputs")?.or(fields.take("instances")?);
    if inputs.is_none() {
        let keys = if takes_files { &images::KEYS[..] } else { PAIRS.as_flattened() };
        let mut object = Map::new();
        for key in keys {
            object.extend(fields.take::<Value>(key)?.map(|value| (key.to_string(), value)));
        }
        inputs = (!object.is_empty()).then(|| object.into());
    }
    let one = |input| if takes_files { images::from_json(input) } else { read_item(input) };
    let items = match inputs.ok_or_else(|| bad_input!("the body needs inputs"))? {
        Value::Array(items) => items,
        Value::Object(columns) if columns.values().any(Value::is_array) => {
            return Ok((by_row(&columns, one)?, true));
        }
        input => return Ok((vec![one(input)?], false)),
    };
    let located =
        |(index, input)| one(input).map_err(|error| error.at(Place::Item("input", index)));
    Ok((items.into_iter().enumerate().map(located).collect::<Result<_>>()?, true))
}

/// Lists go together entry by entry, and anything else goes with every entry.
fn by_row(columns: &Map<String, Value>, read: impl Fn(Value) -> Result<Item>) -> Result<Vec<Item>> {
    const MAX_REPEATED: usize = 128 << 20;
    let lengths = || columns.values().filter_map(Value::as_array).map(Vec::len);
    let count = lengths().max().unwrap_or(0);
    let repeated = columns.iter().map(|(key, column)| {
        key.len() + if column.is_array() { 0 } else { column.to_string().len() }
    });
    if lengths().any(|length| length != count)
        || count.saturating_mul(repeated.sum::<usize>() + 64) > MAX_REPEATED
    {
        bail!("the lists in inputs must be equally long, and come to at most {MAX_REPEATED} bytes");
    }
    let row = |row: usize| {
        let cell = |column: &Value| column.get(row).unwrap_or(column).clone();
        columns.iter().map(|(key, column)| (key.as_str(), cell(column))).collect::<Value>()
    };
    let mut items = Vec::new();
    for index in 0..count {
        let mut item = read(row(index)).map_err(|error| error.at(Place::Item("input", index)))?;
        // A text that goes with every entry is kept once.
        if let (Item::Pair(first, second), Some(Item::Pair(before, after))) =
            (&mut item, items.last())
        {
            for (text, earlier) in [(first, before), (second, after)] {
                if text == earlier {
                    *text = Arc::clone(earlier);
                }
            }
        }
        items.push(item);
    }
    Ok(items)
}

fn read_item(input: Value) -> Result<Item> {
    let texts = match input {
        Value::Object(mut object) => {
            object.retain(|_, value| !value.is_null());
            let keys = PAIRS.iter().find(|[first, _]| object.contains_key(*first));
            let texts: Vec<Value> =
                keys.into_iter().flatten().filter_map(|key| object.remove(*key)).collect();
            if object.is_empty() { texts } else { Vec::new() }
        }
        Value::Array(mut texts) if texts.len() == 1 => return read_item(texts.remove(0)),
        Value::Array(texts) => texts,
        text => vec![text],
    };
    let texts: Option<Vec<String>> =
        texts.into_iter().map(|text| serde_json::from_value(text).ok()).collect();
    texts.and_then(item_of).ok_or_else(|| {
        bad_input!("an input is a string, {{text, text_pair}} or {{question, context}}")
    })
}

pub fn encode(
    format: Format,
    reply: Reply,
    heading: &Heading,
    answers: Answers,
) -> Result<Encoded> {
    let memory = &heading.memory;
    match format {
        Format::Json => reply(heading, answers)?.encode(memory),
        Format::JsonLines => {
            let mut encoded = reply(heading, answers)?.encode(memory)?;
            encoded.body.push(b'\n');
            Ok(encoded)
        }
        Format::Csv => {
            let (columns, lines) = table(answers, memory)?;
            memory.charge(lines.iter().map(Vec::len).sum())?;
            let lines = [columns.join(",").into_bytes()].into_iter().chain(lines);
            Ok(Vec::from_iter(lines.flat_map(|line| line.into_iter().chain([b'\n']))).into())
        }
        Format::Npy => {
            let numbers =
                joined(&answers, memory)?.filter(|numbers| crate::can_encode(format, numbers));
            let message = "this answer is not one array; ask for application/json";
            let numbers = numbers.ok_or_else(|| Error::new(Kind::NotAcceptable, message))?;
            crate::encode(format, &numbers, Framing::default(), memory)
        }
    }
}

/// The columns, and a line of CSV for each answer.
fn table(answers: Answers, memory: &Permit) -> Result<(Vec<String>, Vec<Vec<u8>>)> {
    let mut header = None;
    let mut lines = Vec::new();
    for (task, answer) in answers {
        let (columns, line) = cells(task, answer, memory)?;
        if *header.get_or_insert_with(|| columns.clone()) != columns {
            return Err(unfit_for_csv());
        }
        lines.push(line);
    }
    Ok((header.unwrap_or_default(), lines))
}

/// The columns, and the line of CSV, of one record's answer.
pub fn row(answers: Answers, memory: &Permit) -> Result<(Vec<String>, Vec<u8>)> {
    let Ok::<[_; 1], _>([(task, answer)]) = answers.try_into() else { return Err(unfit_for_csv()) };
    cells(task, answer, memory)
}

fn unfit_for_csv() -> Error {
    bad_input!("these answers do not fit a line of CSV each; ask for JSON")
}

/// The columns of a task's answers, where no answer is there to show them.
pub fn usual_columns(task: Task) -> Vec<String> {
    let names: &[&str] = match task {
        Task::TextClassification => &["label", "score"],
        Task::SpeechRecognition => &["text"],
        Task::QuestionAnswering => &["score", "start", "end", "answer"],
        _ => &["output"],
    };
    names.iter().map(|name| name.to_string()).collect()
}

/// A vector or a flat object has a cell for each value. Anything else is one cell of JSON.
fn cells(task: Task, answer: Answer, memory: &Permit) -> Result<(Vec<String>, Vec<u8>)> {
    let is_flat = |value: &Value| !value.is_array() && !value.is_object();
    // TorchServe's keys are labels, which differ from one answer to the next.
    let has_columns = |fields: &Map<String, Value>| {
        fields.values().all(is_flat)
            && (task != Task::ImageClassification
                || fields.get("label").is_some_and(Value::is_string))
    };
    Ok(match &answer.content {
        Content::Numbers(numbers) if task != Task::FeatureExtraction => {
            let mut line = write::csv(numbers, false, memory)?.body;
            line.pop();
            (write::column_names_of(&numbers.specs()), line)
        }
        Content::Json(Value::Object(fields)) if has_columns(fields) => {
            let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), csv::cell);
            let line = Vec::from_iter(fields.values().map(cell)).join(",");
            (fields.keys().cloned().collect(), line.into())
        }
        _ => {
            let json = datum_of(answer).encode(memory)?.body;
            (vec!["output".to_owned()], csv::in_quotes(&String::from_utf8_lossy(&json)).into())
        }
    })
}
