//! Each protocol's requests, for a workflow whose steps do not all take tensors.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Map, Value, json};

use super::{Run, step::as_body};
use crate::{
    api::{media::Accept, target::Target},
    codec::{Fields, Format, csv, tasks::kserve::OUTPUT},
    error::{Error, Result},
    hosted::{Message, Reply, Route},
    servable::{Form, Input, Values},
    tensor::{Content, Named},
    workflow::{Datum, Graph},
};

const MAX_INSTANCES: usize = 100_000;
const FROM_BODY: Run = Run { form: Form::Arrays, depth: 0 };

fn reply(content_type: String, body: Bytes, tensors: Vec<Named>) -> Reply {
    Reply {
        status: 200,
        headers: vec![("content-type".into(), content_type)],
        body,
        rest: None,
        tensors,
    }
}

impl Target {
    pub async fn host_by_steps(&self, graph: &Arc<Graph>, message: Message) -> Result<Reply> {
        let header = |wanted: &str| {
            message.headers.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone())
        };
        let (content_type, accept) = (header("content-type").unwrap_or_default(), header("accept"));
        let (Message { body, route, .. }, pool) = (message, &self.state.pool);
        let size = body.len();
        match route {
            Route::Plain | Route::Record => {
                let accept = Accept::unchecked(accept.as_deref());
                let input = pool.admit(size, move || Datum::of_body(&content_type, body)).await?;
                let answer = self.run_graph(graph, input, FROM_BODY).await?;
                pool.run(answer.size(), move || write(&answer, &accept)).await
            }
            Route::V1 => {
                let read = move || {
                    let mut fields = Fields::parse(&body)?;
                    let instances = fields.required::<Vec<Value>>("instances")?;
                    Ok((
                        instances.into_iter().map(Datum::json).collect(),
                        fields.take("parameters")?,
                    ))
                };
                let (inputs, parameters) = pool.admit(size, read).await?;
                let answers = self.run_each(graph, inputs, &parameters.unwrap_or_default()).await?;
                let write = |answers: Datum| {
                    Ok(json!({"predictions": answers.to_json()?}).to_string().into())
                };
                let answers = Datum::List(answers);
                let body = pool.run(answers.size(), move || write(answers)).await?;
                Ok(reply(Format::Json.media_type().into(), body, Vec::new()))
            }
            Route::V2(inputs, parameters) => Ok(reply(
                String::new(),
                Bytes::new(),
                self.run_v2(graph, inputs, &parameters).await?,
            )),
        }
    }

    /// Numbers make one run. BYTES make one for each element, as a text model has it.
    async fn run_v2(
        &self,
        graph: &Arc<Graph>,
        inputs: Vec<Named>,
        parameters: &Map<String, Value>,
    ) -> Result<Vec<Named>> {
        let (mut numbers, mut strings) = (Vec::new(), Vec::new());
        for Named { name, content } in inputs {
            match content {
                Content::Numbers(tensor) => {
                    numbers.push(Input { name, values: Values::typed(tensor) })
                }
                Content::Strings { elements, .. } => strings.push((name, elements)),
            }
        }
        let size = strings.iter().flat_map(|(_, elements)| elements).map(Bytes::len).sum();
        let answers = if strings.is_empty() {
            // A sole tensor's name means nothing to a handler that gets it as JSON.
            let input = match Datum::of_inputs(numbers) {
                Datum::Map(mut entries) if entries.len() == 1 => entries.remove(0).1,
                several => several,
            };
            let answer = self.run_graph(graph, input, Run { form: Form::Shaped, depth: 0 }).await?;
            let own = answer.clone();
            match self.state.pool.run(own.size(), move || own.to_response()).await {
                Ok(response) => return Ok(response.named()),
                Err(_) => vec![answer],
            }
        } else {
            self.run_each(
                graph,
                self.state.pool.admit(size, move || rows_of(&strings)).await?,
                parameters,
            )
            .await?
        };
        let size = answers.iter().map(Datum::size).sum();
        let write = move || answers.iter().map(|answer| Ok(as_body(answer, None)?.1)).collect();
        let elements: Vec<Bytes> = self.state.pool.run(size, write).await?;
        Ok(vec![Named {
            name: OUTPUT.into(),
            content: Content::Strings { shape: vec![elements.len()], elements },
        }])
    }

    async fn run_each(
        &self,
        graph: &Arc<Graph>,
        inputs: Vec<Datum>,
        parameters: &Map<String, Value>,
    ) -> Result<Vec<Datum>> {
        if !(1..=MAX_INSTANCES).contains(&inputs.len()) {
            return Err(Error::bad_input(format!(
                "the request has {} inputs, and needs 1 to {MAX_INSTANCES}",
                inputs.len()
            )));
        }
        let run = |(index, input): (usize, Datum)| async move {
            let input =
                input.with_parameters(parameters, graph.sole_field().unwrap_or("inputs"))?;
            let answer = self.run_graph(graph, input, FROM_BODY).await;
            answer.map_err(|error| error.at(format_args!("input {index}")))
        };
        stream::iter(inputs.into_iter().enumerate())
            .map(run)
            .buffered(self.at_once())
            .try_collect()
            .await
    }
}

/// Several inputs become the fields of each row.
fn rows_of(columns: &[(String, Vec<Bytes>)]) -> Result<Vec<Datum>> {
    let count = columns[0].1.len();
    if columns.iter().any(|(_, elements)| elements.len() != count) {
        return Err(Error::bad_input("each input needs the same number of elements"));
    }
    let row = |index: usize| match columns {
        [(_, only)] => Datum::of_element(only[index].clone()),
        _ => Datum::Map(
            columns
                .iter()
                .map(|(name, all)| (name.clone(), Datum::of_element(all[index].clone())))
                .collect(),
        ),
    };
    Ok((0..count).map(row).collect())
}

/// In CSV, an answer that is not numbers is one cell.
fn write(answer: &Datum, accept: &Accept) -> Result<Reply> {
    let chosen = match answer {
        Datum::File(..) => None,
        _ => Some(accept.choose(Format::Json, |_| true)?.0),
    };
    let (content_type, body) =
        match as_body(answer, chosen.map(|format| format.media_type().into())) {
            Err(_) if chosen == Some(Format::Csv) => {
                (Format::Csv.media_type().into(), csv::as_line(&answer.to_text()?).into())
            }
            body => body?,
        };
    Ok(reply(content_type, body, Vec::new()))
}
