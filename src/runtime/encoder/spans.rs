//! The span of a context that answers a question. A long context is read in windows.

use std::ops::Range;

use berth_checkpoint::spec::Head;
use berth_core::{
    error::{Error, Result},
    task::{Answering, Content},
};
use berth_engine::Matrix;
use serde_json::{Value, json};
use tokenizers::Encoding;

use super::{
    Plan,
    reader::{Characters, Reader, windows},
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

pub fn plan(
    reader: &Reader<'_>,
    question: &str,
    context: String,
    asked: Answering,
) -> Result<Plan> {
    let length = asked.window.unwrap_or(reader.usual_length().min(WINDOW));
    if length > reader.max_length {
        return Err(Error::bad_input(format!(
            "max_seq_len is {length}, and the limit is {}",
            reader.max_length
        )));
    }
    let (question, encoding) = (reader.encode(question, false)?, reader.encode(&context, true)?);
    if question.is_empty() || encoding.is_empty() {
        return Err(Error::bad_input("neither the question nor the context can be empty"));
    }
    let taken = question.len() + reader.added_tokens(2);
    if taken >= length {
        return Err(Error::bad_input(format!(
            "the question has {taken} tokens, and max_seq_len is {length}"
        )));
    }
    let stride = asked.stride.unwrap_or(STRIDE.min(length / 2));
    let (mut sequences, mut all) = (Vec::new(), Vec::new());
    for tokens in windows(encoding.len(), length - taken, stride, "doc_stride")? {
        let (sequence, start) =
            reader.join(&[question.get_ids(), &encoding.get_ids()[tokens.clone()]], Head::Span)?;
        sequences.push(sequence);
        all.push(Window { tokens, start });
    }
    let finish = move |outputs: Vec<Matrix>| {
        let (mut found, mut no_answer) = (Vec::new(), f32::INFINITY);
        for (window, logits) in all.iter().zip(&outputs) {
            let [starts, ends] = [0, 1].map(|side| window.chances(logits, side));
            no_answer = no_answer.min(starts[0] * ends[0]);
            let spans = best_spans(&starts[1..], &ends[1..], &asked).into_iter();
            found.extend(spans.map(|(score, first, last)| {
                (score, window.characters(&encoding, first, last, asked.aligns_to_words))
            }));
        }
        found.extend(asked.may_be_impossible.then_some((no_answer, (0, 0))));
        found.sort_by(|a, b| b.0.total_cmp(&a.0));
        let context = Characters::new(context);
        let answer = |&(score, (start, end)): &(f32, _)| json!({"score": score, "start": start, "end": end, "answer": context.slice(start, end)});
        let mut answers: Vec<Value> = found.iter().take(asked.top_k).map(answer).collect();
        Ok(Content::Json(if answers.len() == 1 { answers.remove(0) } else { answers.into() }))
    };
    Ok(Plan { sequences, finish: Box::new(finish) })
}

/// Each is a score, a first token and a last one.
fn best_spans(starts: &[f32], ends: &[f32], asked: &Answering) -> Vec<(f32, usize, usize)> {
    let lasts = |first: usize| first..ends.len().min(first.saturating_add(asked.max_answer));
    let spans: Vec<_> =
        (0..starts.len()).flat_map(|first| lasts(first).map(move |last| (first, last))).collect();
    let scores: Vec<f32> = spans.iter().map(|&(first, last)| starts[first] * ends[last]).collect();
    scores::best(&scores, asked.top_k)
        .into_iter()
        .map(|index| (scores[index], spans[index].0, spans[index].1))
        .collect()
}

impl Window {
    /// For the first token, which stands for no answer, and then for each of the context's.
    fn chances(&self, logits: &Matrix, side: usize) -> Vec<f32> {
        let rows = [0].into_iter().chain(self.start..self.start + self.tokens.len());
        scores::softmax(
            &rows.map(|row| logits.values[row * logits.width + side]).collect::<Vec<_>>(),
        )
    }

    /// A word that the window has cut ends at the window's edge.
    fn characters(
        &self,
        context: &Encoding,
        first: usize,
        last: usize,
        whole_words: bool,
    ) -> (usize, usize) {
        let (words, offsets) = (
            &context.get_word_ids()[self.tokens.clone()],
            &context.get_offsets()[self.tokens.clone()],
        );
        let widen = |from: usize, others: &mut dyn Iterator<Item = usize>| {
            others
                .take_while(|&other| whole_words && words[other] == words[from])
                .last()
                .unwrap_or(from)
        };
        (
            offsets[widen(first, &mut (0..first).rev())].0,
            offsets[widen(last, &mut (last..words.len()))].1,
        )
    }
}
