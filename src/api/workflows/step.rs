//! One step: gives its model the input in the form that the model reads.

use std::sync::Arc;

use actix_web::ResponseError;
use bytes::Bytes;
use serde_json::Value;

use super::Run;
use crate::{
    api::{exchange, target::Target},
    codec::{
        self, Fields, Format, Framing,
        generation::invocations,
        image,
        tasks::{
            images,
            pipeline::{self, Style},
        },
    },
    config::Models,
    error::{Error, Kind, Result},
    hosted::Message,
    servable::{Form, Request, Servable},
    task::Task,
    workflow::{Datum, Graph, Step},
};

impl Target {
    /// Returns the step's name, and its answer.
    pub(super) async fn run_step(
        &self,
        graph: &Arc<Graph>,
        index: usize,
        known: Vec<(String, Datum)>,
        run: Run,
    ) -> Result<(String, Datum)> {
        let (step, own) = (&graph.steps[index], graph.clone());
        let size = known.iter().map(|(_, datum)| datum.size()).sum();
        let answer = async {
            match self.state.pool.run(size, move || prepare(&own.steps[index], &known)).await? {
                Some((input, adapter)) => {
                    self.ask(step, input, adapter, graph.is_ensemble, run).await
                }
                None => Ok(Datum::Skipped),
            }
        };
        let role = if graph.is_ensemble { "member" } else { "step" };
        let answer =
            answer.await.map_err(|error| error.at(format_args!("{role} {}", step.name)))?;
        Ok((step.name.clone(), answer))
    }

    async fn ask(
        &self,
        step: &Step,
        input: Datum,
        adapter: Option<String>,
        is_member: bool,
        run: Run,
    ) -> Result<Datum> {
        // The workflow itself is there, so this is no 404.
        let model = self.state.registry.get(&step.model, step.version.as_deref());
        let model = model.map_err(|error| Error { kind: Kind::Unavailable, ..error })?;
        let call = Arc::new(self.call.for_step(&self.state));
        let mut member = Target::new(self.state.clone(), call, (model, adapter));
        member.message = self.message.clone();
        if is_member {
            member.read_parameters(self.message.query.clone());
        }
        let answer = async {
            match (member.model.servable.graph(), member.task()) {
                (Some(graph), _) => {
                    member.run_graph(graph, input, Run { depth: run.depth + 1, ..run }).await
                }
                (_, Some(task)) if !task.takes_images() || holds_images(&input) => {
                    member.ask_task(task, input).await
                }
                _ if member.model.kind == Models::Python => member.ask_python(step, input).await,
                _ if member.model.kind == Models::Decoder => member.ask_generator(input).await,
                _ => member.ask_tensors(input, run.form).await,
            }
        };
        let answer = member.within_deadline(answer).await;
        let status = answer.as_ref().map_or_else(|error| error.status_code().as_u16(), |_| 200);
        member.model.metrics.requests.count("workflow", status);
        answer
    }

    async fn ask_tensors(&self, input: Datum, form: Form) -> Result<Datum> {
        exchange::refuse_adapter(self.adapters.first().map(String::as_str))?;
        let (model, size) = (self.model.clone(), input.size());
        let decode = move || {
            by_name(input, &*model.servable)
                .to_inputs(&|name, position| model.servable.datatype_of(name, position))
        };
        let request = Request { inputs: self.state.pool.run(size, decode).await?, form };
        let response = self.model.servable.infer(request, self.call.deadline(&self.model)).await?;
        Ok(Datum::of_response(&response))
    }

    async fn ask_task(&self, task: Task, input: Datum) -> Result<Datum> {
        let (style, size) =
            (Style::new(task, &self.model.settings.text, Format::Json), input.size());
        let decode = move || match input {
            Datum::File(kind, body) if style.takes_images && kind.starts_with("multipart/") => {
                let (items, fields) = images::from_form(body, &kind)?;
                let is_list = items.len() > 1;
                pipeline::of_items(items, is_list, fields, style)
            }
            Datum::File(_, file) if style.takes_images => {
                pipeline::of_items(vec![images::from_bytes(file)?], false, Fields::default(), style)
            }
            other => pipeline::decode(other.to_json()?, style),
        };
        let whole = self.perform(self.state.pool.run(size, decode).await?, None).await?;
        self.read_reply(Format::Json.media_type().into(), whole.body.into()).await
    }

    async fn ask_generator(&self, input: Datum) -> Result<Datum> {
        let (shape, size) = (self.model.settings.text.generation_format(), input.size());
        let decode = move || invocations::decode_value(input.to_json()?, shape);
        let mut exchange = self.state.pool.run(size, decode).await?;
        if exchange.is_streamed {
            return Err(Error::bad_input("a step cannot stream"));
        }
        self.address(&mut exchange, None)?;
        self.read_reply(Format::Json.media_type().into(), self.whole(exchange).await?.body.into())
            .await
    }

    /// The handler also gets the caller's own headers and query.
    async fn ask_python(&self, step: &Step, input: Datum) -> Result<Datum> {
        let (chosen, size) = (step.content_type.clone(), input.size());
        let (content_type, body) =
            self.state.pool.run(size, move || as_body(&input, chosen)).await?;
        let is_npy = Format::from_media_type(&content_type) == Some(Format::Npy);
        let accept = if is_npy { Format::Npy } else { Format::Json }.media_type().to_owned();
        let mut headers = self.message.headers.clone();
        headers.retain(|(name, _)| name != "content-type" && name != "accept");
        headers.extend([("content-type".to_owned(), content_type), ("accept".to_owned(), accept)]);
        let reply = self.host_whole(Message { headers, body, ..self.message.clone() }).await?;
        let content_type =
            reply.headers.into_iter().find(|(name, _)| name.eq_ignore_ascii_case("content-type"));
        self.read_reply(content_type.map(|(_, value)| value).unwrap_or_default(), reply.body).await
    }

    /// Handlers send JSON under any type, and other things under JSON's.
    async fn read_reply(&self, content_type: String, body: Bytes) -> Result<Datum> {
        let size = body.len();
        let read = move || match content_type.starts_with("text/plain") {
            true => Ok(Datum::of_element(body)),
            false => Ok(Datum::of_body(&content_type, body.clone())
                .unwrap_or_else(|_| Datum::of_element(body))),
        };
        self.state.pool.run(size, read).await
    }
}

/// Its input and its adapter, unless its condition is not met.
fn prepare(step: &Step, known: &[(String, Datum)]) -> Result<Option<(Datum, Option<String>)>> {
    if let Some((value, among)) = &step.when {
        let mut value = &value.fill(known)?.to_json()?;
        // One row's answer is a list on some protocols, and bare on others.
        while let Value::Array(items) = value {
            let several = || {
                Error::bad_input(format!(
                    "when needs one value, and has {}; send one row at a time",
                    items.len()
                ))
            };
            value = items.first().filter(|_| items.len() == 1).ok_or_else(several)?;
        }
        let among =
            among.iter().map(|other| other.fill(known)?.to_json()).collect::<Result<Vec<_>>>()?;
        if !among
            .iter()
            .any(|other| other == value || (other.is_number() && other.as_f64() == value.as_f64()))
        {
            return Ok(None);
        }
    }
    let adapter =
        step.adapter.as_ref().map(|adapter| adapter.fill(known)?.to_text()).transpose()?;
    Ok(match step.input.fill(known)? {
        Datum::Skipped => None,
        input => Some((input, adapter.filter(|name| !name.is_empty()))),
    })
}

/// A list of tensors fills a model's several inputs in order.
fn by_name(input: Datum, model: &dyn Servable) -> Datum {
    let Datum::List(items) = input else { return input };
    let names = Vec::from_iter(model.describe().inputs.into_iter().map(|spec| spec.name));
    match names.len() > 1 && names.len() == items.len() {
        true => Datum::Map(names.into_iter().zip(items).collect()),
        false => Datum::List(items),
    }
}

/// For a model that takes tensors too.
fn holds_images(input: &Datum) -> bool {
    match input {
        Datum::File(kind, body) => image::is_image(body) || Format::from_media_type(kind).is_none(),
        Datum::Json(value, _) => {
            value.is_string() || images::are_in_json(value.to_string().as_bytes())
        }
        Datum::List(items) => items.iter().any(holds_images),
        Datum::Map(entries) => entries.iter().any(|(_, item)| holds_images(item)),
        Datum::Tensor(_) | Datum::Skipped => false,
    }
}

/// A file goes as it is, and all else as JSON unless another type is `chosen`.
pub(super) fn as_body(datum: &Datum, chosen: Option<String>) -> Result<(String, Bytes)> {
    if let Datum::File(own, body) = datum {
        return Ok((chosen.unwrap_or(own.clone()), body.clone()));
    }
    let content_type = chosen.unwrap_or(Format::Json.media_type().into());
    let body = match Format::from_media_type(&content_type) {
        Some(Format::Json | Format::JsonLines) => datum.to_json()?.to_string().into_bytes(),
        Some(format) => {
            let response =
                datum.to_response().ok().filter(|response| codec::can_encode(format, response));
            let unfit = || {
                Error::new(Kind::NotAcceptable, format!("this cannot be sent as {content_type}"))
            };
            codec::encode(format, &response.ok_or_else(unfit)?, Framing::default())?.body
        }
        None => datum.to_text()?.into_bytes(),
    };
    Ok((content_type, body.into()))
}
