//! Finds out whether a model answers each row by itself, by running rows apart and together.

use berth_core::{
    infer::Response,
    tensor::{Datatype, HostTensor},
};

use super::{executor::Executor, job::Job, signature::Column, synthetic};
use crate::schedule::Waiting;

const CALLER_ROWS: usize = 3;
/// How far into each request to look for rows that differ.
const ROWS_TO_SEARCH: usize = 16;
const OUTLIER_SCALE: f64 = 1024.0;

pub const NO_BATCH_AXIS: &str = "its output has no batch axis";

pub enum Verdict {
    Independent,
    /// The reason completes "it is served unbatched, because".
    Dependent(&'static str),
    /// Too few rows ran by themselves to tell.
    Unknown,
}

pub fn probe(executor: &mut Executor, jobs: &[Job]) -> Verdict {
    let mut apart = Apart::default();
    for row in differing_rows(jobs) {
        apart.add(executor, row);
    }
    // Rows that are alike hide a mean or a sort, and callers' rows may be nearly alike.
    if let Some(first) = apart.rows.first().cloned() {
        let variations = if apart.rows.len() == 1 { 2 } else { 1 };
        for seed in 0..variations {
            apart.add(executor, synthetic::vary(&first, seed));
        }
    }
    if apart.answers.iter().any(|answer| answer.rows() != Some(1)) {
        return Verdict::Dependent(NO_BATCH_AXIS);
    }
    if apart.rows.len() < 2 {
        return Verdict::Unknown;
    }
    let together = match executor.run(&apart.rows.iter().map(Vec::as_slice).collect::<Vec<_>>()) {
        Ok(together) => together,
        Err(fault) if fault.is_rejection() => {
            return Verdict::Dependent("it fails on rows together that it answers apart");
        }
        Err(_) => return Verdict::Unknown,
    };
    if together.rows() != Some(apart.rows.len()) {
        return Verdict::Dependent(NO_BATCH_AXIS);
    }
    let is_same = Response::join(&apart.answers).is_some_and(|apart| agree(&apart, &together));
    if is_same && !is_swayed_by_outliers(executor, &apart.rows[0]) {
        Verdict::Independent
    } else {
        Verdict::Dependent("its answer for a row changes with the other rows")
    }
}

/// Finds a branch on the whole batch's range, such as `if x.max() > 1: x = x / 255`.
fn is_swayed_by_outliers(executor: &mut Executor, row: &[Column]) -> bool {
    let mut apart = Apart::default();
    apart.add(executor, row.to_vec());
    apart.add(executor, synthetic::scale(row, 1.0 / OUTLIER_SCALE));
    // With no floats to scale, there is one row.
    let Some(alone) = Response::join(&apart.answers).filter(|_| apart.rows.len() == 2) else {
        return false;
    };
    apart.rows.extend([OUTLIER_SCALE, -OUTLIER_SCALE].map(|factor| synthetic::scale(row, factor)));
    // A model may refuse such values, and a branch changes far more than rounding does.
    executor.run(&apart.rows.iter().map(Vec::as_slice).collect::<Vec<_>>()).is_ok_and(|together| {
        together.rows() == Some(4) && !agree_within(&alone, &together.slice_rows(0..2), 10.0)
    })
}

/// Different rows that the model has answered one at a time.
#[derive(Default)]
struct Apart {
    rows: Vec<Vec<Column>>,
    answers: Vec<Response>,
}

impl Apart {
    fn add(&mut self, executor: &mut Executor, row: Vec<Column>) {
        if !self.rows.contains(&row)
            && let Ok(answer) = executor.run(&[&row])
        {
            self.rows.push(executor.settle(row));
            self.answers.push(answer);
        }
    }
}

/// Takes from each caller in turn.
fn differing_rows(jobs: &[Job]) -> Vec<Vec<Column>> {
    let mut rows = Vec::new();
    for index in 0..ROWS_TO_SEARCH {
        for job in jobs.iter().filter(|job| index < job.rows()) {
            let row = job.slice_rows(index..index + 1);
            if !rows.contains(&row) {
                rows.push(row);
            }
            if rows.len() == CALLER_ROWS {
                return rows;
            }
        }
    }
    rows
}

/// Whether two answers differ by no more than float rounding.
pub fn agree(first: &Response, second: &Response) -> bool {
    agree_within(first, second, 1.0)
}

fn agree_within(first: &Response, second: &Response, slack: f64) -> bool {
    first.layout == second.layout
        && first.tensors.iter().zip(&second.tensors).all(|(a, b)| tensors_agree(a, b, slack))
}

fn tensors_agree(first: &HostTensor, second: &HostTensor, slack: f64) -> bool {
    let tolerance = match first.datatype() {
        _ if first == second => return true,
        _ if first.datatype() != second.datatype() || first.shape() != second.shape() => {
            return false;
        }
        Datatype::Fp32 | Datatype::Fp64 => 1e-4,
        Datatype::Fp16 => 1e-2,
        Datatype::Bf16 => 5e-2,
        _ => return false,
    };
    let rows = |tensor: &HostTensor| match tensor.rows() {
        Some(rows) => (0..rows).map(|row| tensor.slice_rows(row..row + 1)).collect(),
        None => vec![tensor.clone()],
    };
    let first = rows(first);
    let second = rows(second);
    let magnitude = |row: &HostTensor| {
        let sizes = row.elements().map(|element| element.as_f64().abs());
        sizes.filter(|size| size.is_finite()).fold(0.0, f64::max)
    };
    // Rounding grows with a row's largest value. The median stands in for a row that is near
    // zero, without letting one huge row excuse the others.
    let magnitudes: Vec<f64> = first.iter().map(magnitude).collect();
    let mut sorted = magnitudes.clone();
    sorted.sort_by(f64::total_cmp);
    let median = sorted[(sorted.len() - 1) / 2];
    first.iter().zip(&second).zip(magnitudes).all(|((first, second), magnitude)| {
        let limit = slack * tolerance * magnitude.max(median);
        let is_close =
            |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= limit;
        first.elements().zip(second.elements()).all(|(a, b)| is_close(a.as_f64(), b.as_f64()))
    })
}
