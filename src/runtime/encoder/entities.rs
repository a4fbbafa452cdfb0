//! A label for each token, gathered into words and entities as transformers' pipeline does it.

use std::sync::Arc;

use berth_checkpoint::{encoder::TaskConfig, spec::Head};
use berth_core::{
    error::Result,
    task::{Aggregation, Content, Tagging},
};
use berth_engine::Matrix;
use serde_json::{Value, json};

use super::{
    characters::Characters,
    prepared::Prepared,
    reader::{Reader, TruncationPolicy, windows},
};
use crate::scores;

struct Token {
    word: String,
    start: usize,
    end: usize,
    /// Its place in the sequence.
    index: usize,
    is_subword: bool,
    scores: Vec<f32>,
}

/// A token, a word or a group of them.
struct Entity {
    label: String,
    score: f32,
    word: String,
    start: usize,
    end: usize,
    index: usize,
}

pub fn prepare(reader: &Reader<'_>, text: String, asked: Tagging) -> Result<Prepared> {
    let encoding = reader.encode(&text, true)?;
    let ranges = if let Some(stride) = asked.stride {
        let room = reader.usual_length().saturating_sub(reader.added_tokens(1));
        windows(encoding.len(), room, stride, "stride")?
    } else {
        let advice = ", or stride to read it in windows";
        reader.keep(&[encoding.len()], TruncationPolicy { advice, ..TruncationPolicy::STRICT })?
    };
    let joined =
        ranges.iter().map(|range| reader.join(&[&encoding.get_ids()[range.clone()]], Head::Token));
    let (sequences, starts): (Vec<_>, Vec<_>) = joined.collect::<Result<_>>()?;
    let config = reader.config.clone();
    let finish = move |outputs: Vec<Matrix>| {
        let tagger = Tagger { config, text: Characters::new(text) };
        let mut entities = Vec::new();
        for ((range, start), logits) in ranges.into_iter().zip(starts).zip(&outputs) {
            let rows = logits.rows().enumerate().skip(start);
            let tokens = range.zip(rows).map(|(at, (index, logits))| {
                tagger.token(encoding.get_ids()[at], encoding.get_offsets()[at], index, logits)
            });
            entities.extend(tagger.aggregate(&tokens.collect::<Vec<_>>(), asked.aggregation));
        }
        entities.retain(|entity| !asked.ignored.contains(&entity.label));
        if outputs.len() > 1 {
            entities = without_overlaps(entities);
        }
        let entities = entities.into_iter().map(|entity| entity.into_json(asked.aggregation));
        Ok(Content::Json(entities.collect()))
    };
    Ok(Prepared { sequences, finish: Box::new(finish) })
}

struct Tagger {
    config: Arc<TaskConfig>,
    text: Characters,
}

impl Tagger {
    fn token(&self, id: u32, (start, end): (usize, usize), index: usize, logits: &[f32]) -> Token {
        let tokenizer = &self.config.tokenizer;
        let written = self.text.slice(start, end);
        let is_unknown = tokenizer.special("unk_token").is_some_and(|(_, unknown)| unknown == id);
        let word = if is_unknown { written.to_owned() } else { tokenizer.token(id) };
        let is_subword = if is_unknown {
            false
        } else if tokenizer.marks_subwords() {
            word.chars().count() != written.chars().count()
        } else {
            start > 0 && !self.text.slice(start - 1, start + 1).contains(' ')
        };
        Token { word, start, end, index, is_subword, scores: scores::softmax(logits) }
    }

    fn aggregate(&self, tokens: &[Token], how: Aggregation) -> Vec<Entity> {
        let has_words = ![Aggregation::None, Aggregation::Simple].contains(&how);
        let words = tokens.chunk_by(|_, next| has_words && next.is_subword);
        let entities: Vec<Entity> = words.map(|word| self.label(word, how, has_words)).collect();
        if how == Aggregation::None {
            return entities;
        }
        let goes_on = |last: &Entity, next: &Entity| {
            kind_of(&last.label) == kind_of(&next.label) && !next.label.starts_with("B-")
        };
        entities.chunk_by(goes_on).map(|group| self.group(group)).collect()
    }

    fn label(&self, tokens: &[Token], how: Aggregation, is_word: bool) -> Entity {
        let first = &tokens[0];
        let scores: Vec<f32> = match how {
            Aggregation::Average => {
                let mean = |label: usize| {
                    tokens.iter().map(|token| token.scores[label]).sum::<f32>()
                        / tokens.len() as f32
                };
                (0..first.scores.len()).map(mean).collect()
            }
            Aggregation::Max => {
                let peak = |token: &Token| token.scores.iter().copied().fold(0.0, f32::max);
                let peaks: Vec<f32> = tokens.iter().map(peak).collect();
                tokens[scores::best(&peaks, 1)[0]].scores.clone()
            }
            _ => first.scores.clone(),
        };
        let best = scores::best(&scores, 1)[0];
        let word = if is_word {
            self.config.tokenizer.join(tokens.iter().map(|token| token.word.clone()).collect())
        } else {
            first.word.clone()
        };
        let label = self.config.labels.names.get(best).cloned().unwrap_or_default();
        let end = tokens[tokens.len() - 1].end;
        Entity { label, score: scores[best], word, start: first.start, end, index: first.index }
    }

    fn group(&self, members: &[Entity]) -> Entity {
        let Entity { label, start, index, .. } = &members[0];
        let words = members.iter().map(|member| member.word.clone()).collect();
        Entity {
            label: label.split_once('-').map_or(label.as_str(), |(_, kind)| kind).to_owned(),
            score: members.iter().map(|member| member.score).sum::<f32>() / members.len() as f32,
            word: self.config.tokenizer.join(words),
            start: *start,
            end: members[members.len() - 1].end,
            index: *index,
        }
    }
}

fn kind_of(label: &str) -> &str {
    label.strip_prefix("B-").or(label.strip_prefix("I-")).unwrap_or(label)
}

/// Where two windows have both found something, the longer stays, or else the surer.
fn without_overlaps(mut entities: Vec<Entity>) -> Vec<Entity> {
    entities.sort_by_key(|entity| entity.start);
    let rank = |entity: &Entity| (entity.end.saturating_sub(entity.start), entity.score);
    entities.dedup_by(|next, kept| {
        let overlaps = next.start < kept.end;
        if overlaps && rank(next) > rank(kept) {
            std::mem::swap(next, kept);
        }
        overlaps
    });
    entities
}

impl Entity {
    fn into_json(self, how: Aggregation) -> Value {
        let Self { label, score, word, start, end, index } = self;
        match how {
            Aggregation::None => {
                json!({"entity": label, "score": score, "index": index, "word": word, "start": start, "end": end})
            }
            _ => {
                json!({"entity_group": label, "score": score, "word": word, "start": start, "end": end})
            }
        }
    }
}
