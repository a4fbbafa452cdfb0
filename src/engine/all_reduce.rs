//! How the shards of one model add up their parts of a result, within one step.

use std::sync::mpsc::{self, Receiver, Sender};

use tch::Tensor;

use crate::Fault;

/// `None` from a shard that has nothing to add.
type Part = Option<Tensor>;

/// One shard's ends, with a place for every shard. A model that is not split has none.
#[derive(Default)]
pub struct AllReduce {
    /// This shard's place is empty.
    links: Vec<Option<(Sender<Part>, Receiver<Part>)>>,
}

impl AllReduce {
    pub fn connect(count: usize) -> Vec<Self> {
        let unconnected = |_| Self { links: (0..count).map(|_| None).collect() };
        let mut all: Vec<Self> = (0..count).map(unconnected).collect();
        for (a, b) in (0..count).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let (to_a, at_a) = mpsc::channel();
            let (to_b, at_b) = mpsc::channel();
            all[a].links[b] = Some((to_b, at_a));
            all[b].links[a] = Some((to_a, at_b));
        }
        all
    }

    pub fn is_shared(&self) -> bool {
        self.links.len() > 1
    }

    /// Every shard calls this at the same point, and each gets its own copy of the same sum. libtorch
    /// copies straight from one GPU to another where they can reach each other.
    pub fn sum(&self, mut local: Part, device: tch::Device) -> Result<Tensor, Fault> {
        if !self.is_shared() {
            return local.ok_or(Fault::ShardLost);
        }
        for (to, _) in self.links.iter().flatten() {
            to.send(local.as_ref().map(Tensor::shallow_clone)).map_err(|_| Fault::ShardLost)?;
        }
        let mut sum: Option<Tensor> = None;
        for link in &self.links {
            let part = match link {
                Some((_, from)) => from.recv().map_err(|_| Fault::ShardLost)?,
                None => local.take(),
            };
            let Some(part) = part else { continue };
            match &mut sum {
                Some(sum) => _ = sum.f_add_(&part.f_to_device(device)?)?,
                // A copy, since the others are reading it too.
                None => sum = Some(part.f_to_device_(device, part.f_kind()?, false, true)?),
            }
        }
        sum.ok_or(Fault::ShardLost)
    }
}
