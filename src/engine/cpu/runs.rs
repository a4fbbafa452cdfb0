//! A batch's rows, in short runs that each have one adapter.

use berth_checkpoint::ModuleId;

use super::layer::{Change, Layer};

/// The most rows in a task between two products. They share each read of an adapter's weights.
const ROWS_OF_A_RUN: usize = 6;

pub(super) struct Runs<'a> {
    pub bounds: Vec<usize>,
    changes: Vec<&'a [Option<Change>]>,
}

impl<'a> Runs<'a> {
    /// Given the adapter and the number of rows of each sequence.
    pub fn new(
        sequences: &[(u64, usize)],
        changes_of: impl Fn(u64) -> &'a [Option<Change>],
    ) -> Self {
        let mut runs = Self { bounds: vec![0], changes: Vec::new() };
        for segment in sequences.chunk_by(|a, b| a.0 == b.0) {
            let changes = changes_of(segment[0].0);
            let start = runs.rows();
            let end = start + segment.iter().map(|(_, rows)| rows).sum::<usize>();
            for first in (start..end).step_by(ROWS_OF_A_RUN) {
                runs.bounds.push(end.min(first + ROWS_OF_A_RUN));
                runs.changes.push(changes);
            }
        }
        runs
    }

    pub fn change(&self, run: usize, module: ModuleId) -> Option<&Change> {
        self.changes[run].get(module)?.as_ref()
    }

    pub fn rows(&self) -> usize {
        self.bounds[self.changes.len()]
    }

    /// In place, over some rows of one run.
    pub fn norm(&self, layers: &[Layer], run: usize, module: Option<ModuleId>, rows: &mut [f32]) {
        if let Some(module) = module {
            layers[module].norm(self.change(run, module), rows);
        }
    }

    /// Those that these rows would have by themselves.
    pub fn of_some(&self, rows: impl Iterator<Item = usize>) -> Self {
        let mut runs = Self { bounds: vec![0], changes: Vec::new() };
        for (index, row) in rows.enumerate() {
            let changes = self.changes[self.bounds.partition_point(|&bound| bound <= row) - 1];
            let is_alike = runs.changes.last().is_some_and(|last| std::ptr::eq(*last, changes));
            if is_alike && index - runs.bounds[runs.changes.len() - 1] < ROWS_OF_A_RUN {
                runs.bounds.pop();
            } else {
                runs.changes.push(changes);
            }
            runs.bounds.push(index + 1);
        }
        runs
    }
}
