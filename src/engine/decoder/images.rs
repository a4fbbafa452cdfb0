//! The rows that images put into a step, in place of their tokens' embeddings.

use berth_core::{media::TowerInput, plan::Chunk};
use tch::Tensor;

use super::pass::Cached;
use crate::{all_reduce::AllReduce, options::Result, pass::Embedded, tower, weights::Weights};

pub struct ImageRows {
    /// Which of the step's rows they are.
    rows: Tensor,
    embeddings: Tensor,
    /// What is added to them after the first block, the second, and so on.
    additions: Vec<Tensor>,
}

impl ImageRows {
    /// `None` for a step that has no image.
    pub fn encode(
        weights: &Weights,
        chunks: &[Chunk],
        all_reduce: &AllReduce,
    ) -> Result<Option<Self>> {
        let mut images = Vec::new();
        let mut rows = Vec::new();
        let mut first_row = 0;
        for chunk in chunks {
            for image in chunk.own_images() {
                // The prefix cache may have had its first tokens.
                let own = image.tokens.start.max(chunk.start)..image.tokens.end;
                rows.extend(own.clone().map(|token| first_row + token - chunk.start));
                images.push((
                    chunk.adapter,
                    TowerInput::Values(image.pixels.clone()),
                    image,
                    own.len(),
                ));
            }
            first_row += chunk.tokens.len();
        }
        let (Some(tower), Some(connector), [_, ..]) =
            (&weights.spec.tower, weights.spec.connector(), &images[..])
        else {
            return Ok(None);
        };
        let inputs = Vec::from_iter(images.iter().map(|(adapter, input, ..)| (*adapter, input)));
        let lengths = Vec::from_iter(inputs.iter().map(|(_, input)| tower.length_of(input) as i64));
        let connect = |states: &Tensor, stages: &[_]| -> Result<Tensor> {
            let mut all = Vec::new();
            for (own, &(adapter, _, image, count)) in
                states.f_split_with_sizes(&lengths, 0)?.iter().zip(&images)
            {
                let tokens =
                    tower::connect(weights, (connector, stages), own, image.columns, adapter)?;
                all.push(tokens.f_narrow(0, (image.tokens.len() - count) as i64, count as i64)?);
            }
            Ok(Tensor::f_cat(&all, 0)?)
        };
        let states = tower::encode(weights, tower, &inputs, all_reduce)?;
        let taps = states.taps.iter().zip(&connector.taps);
        Ok(Some(Self {
            rows: weights.options.indices(rows)?,
            embeddings: connect(&states.last, &connector.stages)?,
            additions: taps
                .map(|(states, (_, stages))| connect(states, stages))
                .collect::<Result<_>>()?,
        }))
    }

    /// Takes the step's embeddings through every block.
    pub fn run(&self, blocks: &Cached<'_>, mut x: Tensor) -> Result<Tensor> {
        let stack = &blocks.weights.spec.stack;
        let run = |x, branches| blocks.run(Embedded { x, block_inputs: None }, branches);
        _ = x.f_index_copy_(0, &self.rows, &self.embeddings)?;
        for (block, addition) in self.additions.iter().enumerate() {
            x = run(x, stack.branches_in(block)..stack.branches_in(block + 1))?;
            _ = x.f_index_add_(0, &self.rows, addition)?;
        }
        run(x, stack.branches_in(self.additions.len())..stack.branches.len())
    }
}
