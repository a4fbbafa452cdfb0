//! A workflow's step as a dialect. It reads and answers as `/invocations` does, with no text between.

use berth_codec::{Heading, image, sagemaker, tasks::images, workflow::Datum};
use berth_core::{
    bail,
    error::Result,
    format::Format,
    generation::Completion,
    infer::{Form, Request},
    raw::{self, Message},
    task::Task,
};

use super::{
    dialect::{Dialect, Exchange},
    target::Target,
};
use crate::{
    Reading,
    registry::{Model, Service},
};

/// JSON takes about this many times more as values than as text.
const TREE_COST: usize = 8;

pub struct StepInput {
    pub datum: Datum,
    pub form: Form,
    /// What a Python handler is told that it gets.
    pub content_type: Option<String>,
    pub uses_ports: bool,
}

impl Dialect for StepInput {
    type Reply = Datum;

    fn cost(&self, service: Service) -> usize {
        match service {
            Service::Infer => 4 * self.datum.size(),
            Service::Generate | Service::Task(_) => 2 * self.datum.cost(true),
            Service::Raw | Service::Workflow => 0,
        }
    }

    fn holds_images(&self) -> bool {
        holds_images(&self.datum)
    }

    fn tensors(self, target: &Target) -> Result<Exchange<Datum>> {
        let model = &target.model;
        // A nested workflow's own steps convert what they read.
        if model.workflow.is_some() {
            return self.workflow(target);
        }
        let mut inputs = by_name(self.datum, model)
            .to_inputs(&|name, position| model.datatype_of(name, position))?;
        if self.uses_ports {
            model.ports.shape_inputs(&mut inputs)?;
            let ports = model.ports.clone();
            let encode =
                move |_: &Heading, response| Ok(Datum::of_named(ports.name_outputs(&response)?));
            return Ok(Exchange::Infer(Request { inputs, form: self.form }, Box::new(encode)));
        }
        let request = Request { inputs, form: self.form };
        Ok(Exchange::Infer(request, Box::new(|_, response| Ok(Datum::of_response(&response)))))
    }

    fn prompts(self, target: &Target) -> Result<Exchange<Datum>> {
        let (mut prompts, reply) = target.decode_prompts(self.datum.to_json()?)?;
        if prompts.is_streamed {
            bail!("a step cannot stream");
        }
        // The step has named its model.
        prompts.model = None;
        let encode = move |heading: &Heading, completions: Vec<Completion>| {
            heading
                .memory
                .charge(TREE_COST * completions.iter().map(Completion::size).sum::<usize>())?;
            Ok(Datum::json(reply.whole(heading, &completions).into_value()))
        };
        Ok(Exchange::Generate(prompts, Box::new(encode)))
    }

    fn task(self, target: &Target, task: Task) -> Result<Exchange<Datum>> {
        let style = target.task_style(task, Format::Json);
        let (mut inputs, reply) = match self.datum {
            Datum::File(kind, body) if style.takes_files && kind.starts_with("multipart/") => {
                sagemaker::tasks::of_form(body, &kind, style)?
            }
            Datum::File(_, file) if style.takes_files => {
                sagemaker::tasks::of_item(images::from_bytes(file)?, style)?
            }
            other => sagemaker::tasks::decode(other.to_json()?, style)?,
        };
        inputs.model = None;
        let encode = move |heading: &_, answers| reply(heading, answers)?.merged();
        Ok(Exchange::Task(inputs, Box::new(encode)))
    }

    fn raw(self, target: &Target) -> Result<Exchange<Datum>> {
        let (content_type, body) = self.datum.to_body(self.content_type, &target.context.memory)?;
        let is_npy = Format::from_media_type(&content_type) == Some(Format::Npy);
        let accept = if is_npy { Format::Npy } else { Format::Json };
        let mut message = Message { body, ..target.envelope.clone() };
        message.set_header("content-type", &content_type);
        message.set_header("accept", accept.media_type());
        Ok(Exchange::Raw(
            message,
            Box::new(|heading, reply| {
                heading.memory.charge(Reading::Values.cost(&reply.body))?;
                Ok(read_reply(reply))
            }),
        ))
    }

    fn workflow(self, _: &Target) -> Result<Exchange<Datum>> {
        Ok(Exchange::Workflow(self.datum, self.form, Box::new(|_, answer| Ok(answer))))
    }
}

/// Handlers send JSON under any type, and other things under JSON's.
fn read_reply(reply: raw::Reply) -> Datum {
    let header = reply.headers.iter().find(|(name, _)| name.eq_ignore_ascii_case("content-type"));
    let content_type = header.map_or("", |(_, value)| value);
    if content_type.starts_with("text/plain") {
        return Datum::of_element(reply.body);
    }
    Datum::of_body(content_type, reply.body.clone())
        .unwrap_or_else(|_| Datum::of_element(reply.body))
}

/// A list of tensors fills a model's several inputs in order.
fn by_name(input: Datum, model: &Model) -> Datum {
    let Datum::List(items) = input else { return input };
    let specs = model.tensor_info().unwrap_or_default().inputs;
    if specs.len() > 1 && specs.len() == items.len() {
        Datum::Map(specs.into_iter().map(|spec| spec.name).zip(items).collect())
    } else {
        Datum::List(items)
    }
}

fn holds_images(input: &Datum) -> bool {
    match input {
        Datum::File(kind, body) => image::is_image(body) || Format::from_media_type(kind).is_none(),
        Datum::Json(value, _) => {
            value.is_string() || images::are_in_json(value.to_string().as_bytes())
        }
        Datum::List(items) => items.iter().any(holds_images),
        Datum::Map(entries) => entries.iter().any(|(_, item)| holds_images(item)),
        Datum::Tensor(_) | Datum::Array(_) | Datum::Skipped => false,
    }
}
