//! Runs an ensemble or a workflow. Each step is a request of its own to its model, and so shares
//! that model's queue and batches with every other caller.

mod bodies;
mod step;

use std::sync::Arc;

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::target::Target;
use crate::{
    error::{Error, Kind, Result},
    servable::{Form, Request, Response},
    workflow::{self, Datum, Graph, INPUT},
};

/// Loads are checked for cycles, but two at the same moment could still close one.
const MAX_DEPTH: usize = 16;

#[derive(Clone, Copy)]
struct Run {
    form: Form,
    depth: usize,
}

impl Target {
    /// For a workflow through which only tensors flow.
    pub async fn infer_by_steps(
        &self,
        graph: &Arc<Graph>,
        Request { inputs, form }: Request,
    ) -> Result<Response> {
        let answer =
            self.run_graph(graph, Datum::of_inputs(inputs), Run { form, depth: 0 }).await?;
        self.state.pool.run(answer.size(), move || answer.to_response()).await
    }

    /// Each step starts once what it reads is there. The first failure cancels the others.
    fn run_graph<'a>(
        &'a self,
        graph: &'a Arc<Graph>,
        input: Datum,
        run: Run,
    ) -> BoxFuture<'a, Result<Datum>> {
        Box::pin(async move {
            if run.depth > MAX_DEPTH {
                return Err(Error::new(
                    Kind::Internal,
                    format!("workflows nest at most {MAX_DEPTH} deep"),
                ));
            }
            let input = match graph.sole_field() {
                Some(field) => input.into_field(field),
                None => input,
            };
            let mut known = vec![(INPUT.to_owned(), input)];
            let (mut waiting, mut running) =
                (Vec::from_iter(0..graph.steps.len()), FuturesUnordered::new());
            loop {
                let is_ready = |index: &mut usize| {
                    graph.steps[*index]
                        .sources()
                        .into_iter()
                        .all(|source| known.iter().any(|(name, _)| name == source))
                };
                for index in waiting.extract_if(.., is_ready) {
                    let sources = graph.steps[index].sources();
                    let own = known
                        .iter()
                        .filter(|(name, _)| sources.contains(&&name[..]))
                        .cloned()
                        .collect();
                    running.push(self.run_step(graph, index, own, run));
                }
                match running.next().await {
                    Some(finished) => known.push(finished?),
                    None => break,
                }
            }
            let (graph, size) = (graph.clone(), known.iter().map(|(_, datum)| datum.size()).sum());
            let finish = move || {
                let output = graph.output.fill(&known).map_err(|error| error.at("output"))?;
                if graph.takes_mean { workflow::mean(&output) } else { Ok(output) }
            };
            self.state.pool.run(size, finish).await
        })
    }
}
