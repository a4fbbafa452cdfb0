//! `{"instances": …}` to each service, and `{"predictions": …}` back.

use berth_codec::{
    CsvHeader, Encoded, Fields, Heading, kserve,
    tasks::{self, images},
    workflow::Datum,
};
use berth_core::{
    error::Result,
    format::Format,
    infer::Response,
    raw::{Message, Route},
    task::Task,
};
use berth_serve::{
    Reading,
    dispatch::{Dialect, Exchange, Target},
    registry::Service,
};
use bytes::Bytes;
use serde_json::Value;

pub struct Predict(pub Bytes);

impl Dialect for Predict {
    type Reply = Encoded;

    fn cost(&self, service: Service) -> usize {
        Reading::for_service(service).cost(&self.0)
    }

    fn holds_images(&self) -> bool {
        images::are_in_json(&self.0)
    }

    fn tensors(self, target: &Target) -> Result<Exchange<Encoded>> {
        let request = target.decode_tensors(Format::Json, &self.0, CsvHeader::default())?.request;
        let task = target.model.services.task.clone();
        let encode = move |heading: &Heading, response: Response| match task
            .and_then(|task| task.describe(&response))
        {
            Some(answers) => predictions(heading, answers.into_iter().map(Datum::json).collect()),
            None => berth_codec::predictions(&response, &heading.memory),
        };
        Ok(Exchange::Infer(request, Box::new(encode)))
    }

    fn prompts(self, target: &Target) -> Result<Exchange<Encoded>> {
        let (prompts, reply) = kserve::generation::predict(&self.0, &target.parameters)?;
        let encode = move |heading: &Heading, completions: Vec<_>| {
            reply.whole(heading, &completions).encode(&heading.memory)
        };
        Ok(Exchange::Generate(prompts, Box::new(encode)))
    }

    fn task(self, target: &Target, task: Task) -> Result<Exchange<Encoded>> {
        let mut inputs = kserve::tasks::predict(&self.0, task.takes_files())?;
        if let Some(scores) =
            target.model.settings.text.kserve_scores.filter(|_| !task.takes_files())
        {
            kserve::runtime::prepare(&mut inputs, task, scores)?;
            let encode = move |heading: &Heading, answers| {
                predictions(
                    heading,
                    kserve::runtime::predictions(answers, scores, &heading.memory)?,
                )
            };
            return Ok(Exchange::Task(inputs, Box::new(encode)));
        }
        Ok(Exchange::Task(
            inputs,
            Box::new(|heading, answers| predictions(heading, tasks::each_answer(answers))),
        ))
    }

    fn raw(self, target: &Target) -> Result<Exchange<Encoded>> {
        let message = Message { body: self.0, route: Route::V1, ..target.envelope.clone() };
        Ok(Exchange::Raw(message, Box::new(|_, reply| Ok(Vec::from(reply.body).into()))))
    }

    fn workflow(self, _: &Target) -> Result<Exchange<Encoded>> {
        let mut fields = Fields::parse(&self.0)?;
        let inputs =
            fields.required::<Vec<Value>>("instances")?.into_iter().map(Datum::json).collect();
        let parameters = fields.take("parameters")?.unwrap_or_default();
        Ok(Exchange::WorkflowEach(inputs, parameters, Box::new(predictions)))
    }
}

fn predictions(heading: &Heading, answers: Vec<Datum>) -> Result<Encoded> {
    Datum::object([("predictions", Datum::List(answers))]).encode(&heading.memory)
}
