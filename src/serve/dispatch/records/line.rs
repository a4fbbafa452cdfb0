//! One record as a dialect, for a model that is asked once for each.

use std::sync::Arc;

use berth_codec::{
    Encoded, Fields, Heading,
    generation::defaults,
    media::Accept,
    openai::batch::Decoder,
    parse_json,
    records::{self, Input, Layout, Source},
    sagemaker,
    workflow::Datum,
};
use berth_core::{
    bad_input, bail,
    error::{Error, Result},
    format::Format,
    infer::Form,
    raw::{Message, Route},
    task::Task,
    text,
};
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::dispatch::{Dialect, Exchange, Target};

/// What the records of one body have in common.
pub struct Shared {
    pub layout: Arc<Layout>,
    reply_format: Format,
    /// The header that a script may get with every record.
    header: Option<String>,
    envelope: Message,
}

pub struct Line {
    pub input: Input,
    /// Its line in the body or the file.
    pub number: usize,
    pub has_header: bool,
    pub shared: Arc<Shared>,
}

pub struct Answer {
    /// Without its end.
    pub line: Encoded,
    /// The names of its cells, if it is CSV and has any.
    pub columns: Option<Vec<String>>,
}

impl<T: Into<Encoded>> From<T> for Answer {
    fn from(line: T) -> Self {
        Self { line: line.into(), columns: None }
    }
}

impl Shared {
    pub fn new(target: &Target, layout: Arc<Layout>, reply_format: Format) -> Self {
        let is_script = target.model.services.raw.is_some();
        let header = layout.columns().filter(|_| is_script).and_then(|all| all.input_header());
        let is_announced = target
            .envelope
            .header("content-type")
            .is_some_and(|given| given.contains("header=present"));
        let is_declared = is_announced || target.model.settings.csv_header.is_some();
        if header.is_none() || is_declared || target.model.is_tabular() {
            layout.script_reads_header.get_or_init(|| header.is_some());
        }
        let mut content_type = layout.format().media_type().to_owned();
        if header.is_some() && target.model.is_tabular() {
            content_type += "; header=present";
        }
        let accept = if reply_format == Format::Csv { reply_format } else { Format::Json };
        let route =
            if matches!(layout.source, Source::File) { Route::Plain } else { Route::Record };
        let mut envelope = Message { route, ..target.envelope.clone() };
        for (name, usual) in [("content-type", &*content_type), ("accept", accept.media_type())] {
            if envelope.header(name).is_none_or(|value| value == "*/*") {
                envelope.set_header(name, usual);
            }
        }
        Self { layout, reply_format, header, envelope }
    }

    /// From a body that a handler, or a workflow, has given for one record.
    fn one_line(&self, body: &[u8]) -> Result<Answer> {
        let is_csv = self.reply_format == Format::Csv;
        let is_json = serde_json::from_slice::<IgnoredAny>(body).is_ok();
        if matches!(self.layout.source, Source::File) && !is_json {
            // It has a file to itself.
            let text = str::from_utf8(body).map(|text| text.trim_end_matches('\n').as_bytes());
            return Ok(text.unwrap_or(body).to_vec().into());
        }
        let has_ids = !self.layout.id_names.is_empty();
        let lines: Vec<_> = body.trim_ascii_end().split(|&byte| byte == b'\n').collect();
        match lines[..] {
            [line @ [_, ..]] if has_ids && !is_csv && !is_json => {
                Ok(Value::from(String::from_utf8_lossy(line)).into())
            }
            [line @ [_, ..]] => Ok(line.to_vec().into()),
            // No string in JSON spans lines.
            _ if is_json => {
                Ok(Vec::from_iter(lines.iter().flat_map(|line| line.trim_ascii()).copied()).into())
            }
            [names, line] if self.header.is_some() && is_csv && has_names(names) => {
                Ok(Answer { line: line.to_vec().into(), columns: Some(records::names_in(names)) })
            }
            [_, _] if self.layout.script_reads_header.get() == Some(&true) => Err(Error::internal(
                "the handler gave two lines for a header and a record; if it reads no header, leave out --csv-header",
            )),
            [[]] if self.layout.script_reads_header.get().is_none() => Ok(Vec::new().into()),
            _ => Err(Error::internal(
                "the handler's answer to one record is not one line; declare a header with --csv-header, or set --whole-bodies",
            )),
        }
    }
}

impl Line {
    fn body(&self) -> Bytes {
        let body = self.input.body(self.shared.layout.columns());
        let with_header = |header: &String| [header.as_bytes(), &body].concat().into();
        self.shared.header.as_ref().filter(|_| self.has_header).map(with_header).unwrap_or(body)
    }

    fn content_type(&self) -> &str {
        match &self.input {
            Input::File(media_type, _) => media_type,
            _ => self.shared.envelope.header("content-type").unwrap_or_default(),
        }
    }

    /// For a model that reads text.
    fn value(&self) -> Result<Value> {
        match &self.input {
            Input::Json(json) => parse_json(json),
            _ => Ok(text::decode(&self.body())?.into()),
        }
    }
}

/// pandas numbers the columns that have no names.
fn has_names(line: &[u8]) -> bool {
    let is_name = |(index, name): (usize, &String)| {
        name.parse::<f64>().is_err() || *name == index.to_string()
    };
    records::names_in(line).iter().enumerate().all(is_name)
}

impl Answer {
    /// What a script gives when it has taken its one row for a header.
    pub fn is_empty(&self) -> bool {
        fn is_empty(value: &Value) -> bool {
            match value {
                Value::Array(items) => items.iter().all(is_empty),
                Value::Object(fields) => fields.values().all(is_empty),
                _ => false,
            }
        }
        self.line.body.is_empty()
            || serde_json::from_slice(&self.line.body).is_ok_and(|all| is_empty(&all))
    }
}

fn unfit(url: &str, target: &Target) -> Error {
    bad_input!("model {} {}, and cannot answer {url}", target.model.name, target.model.service())
}

impl Dialect for Line {
    type Reply = Answer;

    fn json(&self) -> Option<Bytes> {
        Some(self.body())
    }

    fn holds_images(&self) -> bool {
        true
    }

    fn tensors(self, _: &Target) -> Result<Exchange<Answer>> {
        Err(Error::internal("rows of numbers are answered together"))
    }

    fn prompts(self, target: &Target) -> Result<Exchange<Answer>> {
        let (prompts, reply) = match &self.input {
            Input::Request(request) => {
                let Decoder::Generate(decode) = request.decoder else {
                    return Err(unfit(request.url, target));
                };
                let mut fields = Fields::parse(request.body.as_bytes())?;
                defaults::apply(&mut fields, &target.parameters);
                decode(fields)?
            }
            _ => target.decode_prompts(self.value()?)?,
        };
        if prompts.is_streamed {
            bail!("a record cannot be streamed");
        }
        let is_csv = self.shared.reply_format == Format::Csv;
        let number = self.number;
        Ok(Exchange::Generate(
            prompts,
            Box::new(move |heading, completions| match &completions[..] {
                [only] if is_csv && only.calls().next().is_some() => Err(bad_input!(
                    "a line of CSV cannot hold calls of tools; ask for application/jsonlines"
                )),
                [only] if is_csv => Ok(records::cell(&only.text).into_bytes().into()),
                _ if is_csv => {
                    Err(bad_input!("a line of CSV holds one answer; ask for application/jsonlines"))
                }
                _ => {
                    let own = Heading { id: format!("{}-{number}", heading.id), ..heading.clone() };
                    Ok(reply.whole(&own, &completions).encode(&heading.memory)?.into())
                }
            }),
        ))
    }

    fn task(self, target: &Target, task: Task) -> Result<Exchange<Answer>> {
        let style = target.task_style(task, self.shared.reply_format);
        let (inputs, reply) = match &self.input {
            Input::Request(request) => match request.decoder {
                Decoder::Perform(decode) => decode(Fields::parse(request.body.as_bytes())?)?,
                Decoder::Generate(_) => return Err(unfit(request.url, target)),
            },
            Input::Json(_) => sagemaker::tasks::decode(self.value()?, style)?,
            Input::File(..) if !style.takes_files => {
                sagemaker::tasks::decode(self.value()?, style)?
            }
            _ => {
                let item = self.input.into_item(self.shared.layout.columns(), style.takes_files)?;
                sagemaker::tasks::of_item(item, style)?
            }
        };
        Ok(Exchange::Task(
            inputs,
            Box::new(move |heading, answers| {
                if style.format != Format::Csv {
                    return Ok(reply(heading, answers)?.encode(&heading.memory)?.into());
                }
                let (columns, line) = sagemaker::tasks::row(answers, &heading.memory)?;
                Ok(Answer { line: line.into(), columns: Some(columns) })
            }),
        ))
    }

    fn raw(self, _: &Target) -> Result<Exchange<Answer>> {
        let mut message = Message { body: self.body(), ..self.shared.envelope.clone() };
        message.set_header("content-type", self.content_type());
        if let Input::Request(request) = &self.input {
            if !request.url.ends_with("/completions") {
                bail!("the model has hooks, which cannot answer {}", request.url);
            }
            message.route = Route::Path(request.url);
        }
        Ok(Exchange::Raw(message, Box::new(move |_, reply| self.shared.one_line(&reply.body))))
    }

    fn workflow(self, _: &Target) -> Result<Exchange<Answer>> {
        let envelope = &self.shared.envelope;
        let input = Datum::of_body(self.content_type(), self.body())?;
        let accept = Accept::unchecked(envelope.header("accept"));
        let encode = move |heading: &Heading, answer: Datum| {
            self.shared.one_line(&answer.to_reply(&accept, &heading.memory)?.1)
        };
        Ok(Exchange::Workflow(input, Form::Arrays, Box::new(encode)))
    }
}
