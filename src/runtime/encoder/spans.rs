//! The span of a context that answers a question. A long context is read in windows.

use std::ops::Range;

use berth_checkpoint::spec::Head;
use berth_core::{bail, error::Result, task::Answering};
use berth_engine::Matrix;
use serde_json::json;
use tokenizers::Encoding;

use super::{
    characters::Characters,
    prepared::{Prepared, one_or_list},
    reader::{Reader, windows},
};
use crate::scores;

/// The pipeline's defaults.
const WINDOW: usize = 384;
const STRIDE: usize = 128;

struct Window {
    /// Of the context's tokens.
    tokens: Range<usize>,
    /// Where they start in the sequence.
    start: usize,
}

struct Span {
    score: f32,
    start: usize,
    end: usize,
}

pub fn prepare(
    reader: &Reader<'_>,
    question: &str,
    context: String,
    asked: Answering,
) -> Result<Prepared> {
    let length = asked.window.unwrap_or(reader.usual_length().min(WINDOW));
    if length > reader.max_length {
        bail!("max_seq_len is {length}, and the limit is {}", reader.max_length);
    }
    let question = reader.encode(question, false)?;
    let encoding = reader.encode(&context, true)?;
    if question.is_empty() || encoding.is_empty() {
        bail!("neither the question nor the context can be empty");
    }
    let taken = question.len() + reader.added_tokens(2);
    if taken >= length {
        bail!("the question has {taken} tokens, and max_seq_len is {length}");
    }
    let stride = asked.stride.unwrap_or(STRIDE.min(length / 2));
    let mut sequences = Vec::new();
    let mut all = Vec::new();
    for tokens in windows(encoding.len(), length - taken, stride, "doc_stride")? {
        let (sequence, start) =
            reader.join(&[question.get_ids(), &encoding.get_ids()[tokens.clone()]], Head::Span)?;
        sequences.push(sequence);
        all.push(Window { tokens, start });
    }
    let finish = move |outputs: Vec<Matrix>| {
        let mut found = Vec::new();
        let mut no_answer = f32::INFINITY;
        for (window, logits) in all.iter().zip(&outputs) {
            let [starts, ends] = [0, 1].map(|side| window.chances(logits, side));
            no_answer = no_answer.min(starts[0] * ends[0]);
            for Span { score, start, end } in best_spans(&starts[1..], &ends[1..], &asked) {
                let (start, end) = window.characters(&encoding, start, end, asked.aligns_to_words);
                found.push(Span { score, start, end });
            }
        }
        if asked.may_be_impossible {
            found.push(Span { score: no_answer, start: 0, end: 0 });
        }
        found.sort_by(|a, b| b.score.total_cmp(&a.score));
        let context = Characters::new(context);
        let answer = |&Span { score, start, end }: &Span| {
            let answer = context.slice(start, end);
            json!({"score": score, "start": start, "end": end, "answer": answer})
        };
        Ok(one_or_list(found.iter().take(asked.top_k).map(answer).collect()))
    };
    Ok(Prepared { sequences, finish: Box::new(finish) })
}

/// Each runs from its first token to its last one.
fn best_spans(starts: &[f32], ends: &[f32], asked: &Answering) -> Vec<Span> {
    let lasts = |first: usize| first..ends.len().min(first.saturating_add(asked.max_answer));
    let spans: Vec<_> =
        (0..starts.len()).flat_map(|first| lasts(first).map(move |last| (first, last))).collect();
    let scores: Vec<f32> = spans.iter().map(|&(first, last)| starts[first] * ends[last]).collect();
    let span = |at: usize| Span { score: scores[at], start: spans[at].0, end: spans[at].1 };
    scores::best(&scores, asked.top_k).into_iter().map(span).collect()
}

impl Window {
    /// For the first token, which stands for no answer, and then for each of the context's.
    fn chances(&self, logits: &Matrix, side: usize) -> Vec<f32> {
        let rows = [0].into_iter().chain(self.start..self.start + self.tokens.len());
        let logits: Vec<f32> = rows.map(|row| logits.values[row * logits.width + side]).collect();
        scores::softmax(&logits)
    }

    /// A word that the window has cut ends at the window's edge.
    fn characters(
        &self,
        context: &Encoding,
        first: usize,
        last: usize,
        whole_words: bool,
    ) -> (usize, usize) {
        let words = &context.get_word_ids()[self.tokens.clone()];
        let offsets = &context.get_offsets()[self.tokens.clone()];
        let share_word = |a: usize, b: usize| whole_words && words[a] == words[b];
        let start = (0..first).rev().take_while(|&at| share_word(at, first)).last();
        let end = (last..words.len()).take_while(|&at| share_word(at, last)).last();
        (offsets[start.unwrap_or(first)].0, offsets[end.unwrap_or(last)].1)
    }
}
