//! Runs an ensemble or a workflow. Each step is a request of its own to its model, and so shares
//! that model's queue and batches with every other caller.

use std::sync::Arc;

use berth_codec::workflow::{self, Datum, Graph, INPUT, Step};
use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Place, Result},
    infer::Form,
    memory::Permit,
};
use futures_util::{
    StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, FuturesUnordered},
};
use serde_json::{Map, Value};

use super::{
    step::StepInput,
    target::{AT_ONCE, Target},
};
use crate::context::RequestContext;

/// Loads are checked for cycles, but two at the same moment could still close one.
const MAX_DEPTH: usize = 16;
const MAX_INSTANCES: usize = 100_000;
/// Filling a template may select from what it reads, or spell it out.
const CONVERSION_COST: usize = 4;

/// The input and the steps' answers, by name.
type Known = Vec<(String, Datum)>;

impl Target {
    fn graph(&self) -> Result<&Arc<Graph>> {
        if self.depth > MAX_DEPTH {
            return Err(Error::internal(format!("workflows nest at most {MAX_DEPTH} deep")));
        }
        self.model.graph().ok_or_else(|| bad_input!("this model is not a workflow"))
    }

    /// Each step starts once what it reads is there. The first failure cancels the others.
    pub(crate) fn run_workflow<'a>(
        &'a self,
        input: Datum,
        form: Form,
        memory: &'a Permit,
    ) -> BoxFuture<'a, Result<Datum>> {
        Box::pin(async move {
            let graph = self.graph()?;
            let input = match graph.sole_field() {
                Some(field) => input.into_field(field),
                None => input,
            };
            let mut known = vec![(INPUT.to_owned(), input)];
            let mut waiting = Vec::from_iter(0..graph.steps.len());
            let mut running = FuturesUnordered::new();
            loop {
                waiting.retain(|&index| {
                    let Some(sources) = sources_of(&graph.steps[index], &known) else {
                        return true;
                    };
                    running.push(self.run_step(graph, index, sources, form, memory.part()));
                    false
                });
                let Some(finished) = running.next().await else { break };
                known.push(finished?);
            }
            let graph = graph.clone();
            let size = size_of(&known);
            let memory = memory.clone();
            let finish = move || {
                let _scratch = memory.scratch(CONVERSION_COST * size)?;
                let output = graph.output.fill(&known, &memory);
                let output = output.map_err(|error| error.at(Place::Named("output".into())))?;
                if graph.takes_mean { workflow::mean(&output) } else { Ok(output) }
            };
            self.context.offload(size, finish).await
        })
    }

    pub(super) async fn run_workflow_each(
        &self,
        inputs: Vec<Datum>,
        parameters: &Map<String, Value>,
        memory: &Permit,
    ) -> Result<Vec<Datum>> {
        let field = self.graph()?.sole_field().unwrap_or("inputs");
        let count = inputs.len();
        if !(1..=MAX_INSTANCES).contains(&count) {
            bail!("the request has {count} inputs, and needs 1 to {MAX_INSTANCES}");
        }
        let run = |(index, input): (usize, Datum)| async move {
            let memory = memory.part();
            let input = input.with_parameters(parameters, field)?;
            memory.wait_for(input.cost(false)).await?;
            let answer = self.run_workflow(input, Form::Arrays, &memory).await;
            let answer = answer.map_err(|error| error.at(Place::Item("input", index)))?;
            memory.hand_over(answer.cost(false)).map(|()| answer)
        };
        let runs = stream::iter(inputs.into_iter().enumerate()).map(run);
        runs.buffered(AT_ONCE).try_collect().await
    }

    /// Returns the step's name, and its answer.
    async fn run_step(
        &self,
        graph: &Arc<Graph>,
        index: usize,
        known: Known,
        form: Form,
        memory: Permit,
    ) -> Result<(String, Datum)> {
        let step = &graph.steps[index];
        let size = size_of(&known);
        let shared = graph.clone();
        let for_texts = memory.part();
        let prepare = move || {
            let _scratch = for_texts.scratch(CONVERSION_COST * size)?;
            shared.steps[index].prepare(&known, &for_texts)
        };
        let answer = async {
            let Some((datum, adapter)) = self.context.offload(size, prepare).await? else {
                return Ok(Datum::Skipped);
            };
            let mut member = Self { adapter, ..self.member(step, memory.clone())? };
            if graph.is_ensemble {
                member.read_parameters(self.envelope.query.clone());
            }
            let member = Arc::new(member);
            let size = datum.size();
            let content_type = step.content_type.clone();
            let input = StepInput { datum, form, content_type, uses_ports: step.uses_ports };
            let answer = member.within_deadline(member.answer_within(size, input, &memory)).await;
            member.context.count(answer.as_ref().err());
            let answer = answer?;
            memory.hand_over(answer.cost(false)).map(|()| answer)
        };
        let role = if graph.is_ensemble { "member" } else { "step" };
        let locate = |error: Error| error.at(Place::Named(format!("{role} {}", step.name)));
        Ok((step.name.clone(), answer.await.map_err(locate)?))
    }

    /// A step's own time starts now. A Python handler also gets the caller's headers and query.
    fn member(&self, step: &Step, memory: Permit) -> Result<Self> {
        let app = &self.context.app;
        // The workflow itself is there, so this is no 404.
        let model = app.registry.get(&step.model, step.version.as_deref());
        let model = model.map_err(|error| error.with_kind(Kind::Unavailable))?;
        let context = RequestContext::with_memory(app, "workflow", self.context.id.clone(), memory);
        context.trace_within(&self.context, || format!("step {}", step.name));
        let envelope = self.envelope.clone();
        Ok(Self { envelope, depth: self.depth + 1, ..Self::new(context, model) })
    }
}

/// `None` until all that the step reads is known.
fn sources_of(step: &Step, known: &Known) -> Option<Known> {
    let find = |source| known.iter().find(|(name, _)| name == source).cloned();
    step.sources().into_iter().map(find).collect()
}

fn size_of(known: &Known) -> usize {
    known.iter().map(|(_, datum)| datum.size()).sum()
}
