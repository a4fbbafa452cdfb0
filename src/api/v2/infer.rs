//! Named tensors of numbers or of strings to each service, and back.

use berth_codec::{
    Heading,
    kserve::{self, runtime, strings::StringRequest, v2::TensorRequest, wanted::Wanted},
    workflow::Datum,
};
use berth_core::{
    error::Result,
    infer::{Form, Input, Response},
    raw::{Message, Reply, Route},
    task::Task,
    tensor::{Content, Named},
};
use berth_serve::{
    dispatch::{Dialect, Exchange, Target, refuse_adapter},
    registry::Service,
};
use serde_json::Map;

/// How REST, or gRPC, carries a request and its outputs.
pub trait Transport: Send + 'static {
    type Reply: Send + 'static;

    fn cost(&self, service: Service) -> usize;

    /// Whether an input has the datatype BYTES.
    fn has_strings(&self) -> bool;

    fn tensors(self, target: &Target) -> Result<TensorRequest>;

    fn strings(self, target: &Target) -> Result<StringRequest>;

    /// For a request that may have both.
    fn mixed(self, target: &Target) -> Result<StringRequest<Named>>;

    fn encode(heading: &Heading, outputs: Vec<Named>, wanted: &Wanted) -> Result<Self::Reply>;
}

pub struct Infer<T>(pub T);

impl<T: Transport> Infer<T> {
    fn numbers(self, target: &Target) -> Result<TensorRequest> {
        let decoded = self.0.tensors(target)?;
        refuse_adapter(decoded.adapter.as_deref())?;
        Ok(decoded)
    }
}

/// For a model that cannot have adapters.
fn without_adapter<I>(mut decoded: StringRequest<I>) -> Result<StringRequest<I>> {
    let adapter = decoded.fields.take::<String>("adapter")?;
    refuse_adapter(adapter.as_deref().filter(|name| !name.is_empty()))?;
    Ok(decoded)
}

impl<T: Transport> Dialect for Infer<T> {
    type Reply = T::Reply;

    fn cost(&self, service: Service) -> usize {
        self.0.cost(service)
    }

    fn holds_images(&self) -> bool {
        self.0.has_strings()
    }

    fn tensors(self, target: &Target) -> Result<Exchange<T::Reply>> {
        let TensorRequest { mut request, mut wanted, .. } = self.numbers(target)?;
        let ports = target.model.ports.clone();
        ports.shape_inputs(&mut request.inputs)?;
        let encode = move |heading: &Heading, response: Response| {
            T::encode(heading, wanted.name(&response, &ports, &heading.memory)?, &wanted)
        };
        Ok(Exchange::Infer(request, Box::new(encode)))
    }

    fn prompts(self, target: &Target) -> Result<Exchange<T::Reply>> {
        let StringRequest { inputs, fields, wanted } = self.0.strings(target)?;
        let (prompts, shape) = kserve::generation::infer(inputs, fields, &target.parameters)?;
        wanted.check_sole(kserve::generation::OUTPUT)?;
        let encode = move |heading: &_, completions| {
            T::encode(heading, kserve::generation::outputs(shape, completions), &wanted)
        };
        Ok(Exchange::Generate(prompts, Box::new(encode)))
    }

    fn task(self, target: &Target, task: Task) -> Result<Exchange<T::Reply>> {
        let StringRequest { inputs, fields, wanted } = self.0.strings(target)?;
        let mut inputs = kserve::tasks::infer(inputs, fields, task.takes_files())?;
        if let Some(scores) =
            target.model.settings.text.kserve_scores.filter(|_| !task.takes_files())
        {
            wanted.check_sole(runtime::OUTPUT)?;
            runtime::prepare(&mut inputs, task, scores)?;
            let encode = move |heading: &Heading, answers| {
                let predictions = runtime::predictions(answers, scores, &heading.memory)?;
                T::encode(heading, vec![runtime::output(predictions, &heading.memory)?], &wanted)
            };
            return Ok(Exchange::Task(inputs, Box::new(encode)));
        }
        // A model of images may have outputs of its own.
        if !task.takes_files() {
            wanted.check_sole(kserve::tasks::OUTPUT)?;
        }
        let metrics = target.model.metrics.clone();
        let encode = move |heading: &Heading, answers| {
            let (outputs, non_finite) = kserve::tasks::outputs(answers, &heading.memory)?;
            metrics.non_finite.inc_by(non_finite);
            T::encode(heading, outputs, &wanted)
        };
        Ok(Exchange::Task(inputs, Box::new(encode)))
    }

    fn raw(self, target: &Target) -> Result<Exchange<T::Reply>> {
        let (route, wanted) = if self.0.has_strings() {
            let StringRequest { inputs, fields, wanted } = without_adapter(self.0.mixed(target)?)?;
            (Route::V2(inputs, fields.into_map()), wanted)
        } else {
            let TensorRequest { request, wanted, .. } = self.numbers(target)?;
            let named =
                |Input { name, values }| Named { name, content: Content::Numbers(values.tensor) };
            (Route::V2(request.inputs.into_iter().map(named).collect(), Map::new()), wanted)
        };
        let encode = move |heading: &_, reply: Reply| T::encode(heading, reply.tensors, &wanted);
        Ok(Exchange::Raw(Message { route, ..Message::default() }, Box::new(encode)))
    }

    /// Numbers make one run. BYTES make one for each element, as a text model has it.
    fn workflow(self, target: &Target) -> Result<Exchange<T::Reply>> {
        if self.0.has_strings() {
            let StringRequest { inputs, fields, wanted } =
                without_adapter(self.0.strings(target)?)?;
            let encode = move |heading: &Heading, answers: Vec<_>| {
                T::encode(
                    heading,
                    kserve::workflow::as_strings(&answers, &heading.memory)?,
                    &wanted,
                )
            };
            let rows = kserve::workflow::rows_of(&inputs)?;
            return Ok(Exchange::WorkflowEach(rows, fields.into_map(), Box::new(encode)));
        }
        let TensorRequest { request, wanted, .. } = self.numbers(target)?;
        // A sole tensor's name means nothing to a handler that gets it as JSON.
        let input = match Datum::of_inputs(request.inputs) {
            Datum::Map(mut entries) if entries.len() == 1 => entries.remove(0).1,
            several => several,
        };
        let encode = move |heading: &Heading, answer| {
            T::encode(heading, kserve::workflow::outputs(answer, &heading.memory)?, &wanted)
        };
        Ok(Exchange::Workflow(input, Form::Shaped, Box::new(encode)))
    }
}
