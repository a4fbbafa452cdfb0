//! Each token's state, or one vector for a text.

use std::sync::Once;

use berth_checkpoint::{
    encoder::{HostStage, Piece},
    spec::{Head, Stage},
};
use berth_core::{
    bad_input, bail,
    error::{Result, listed, quoted},
    task::{Content, Embedding, Item},
};
use berth_engine::Sequence;
use serde_json::json;

use super::{
    prepared::{Prepared, numbers},
    reader::{Reader, TruncationPolicy},
};

pub fn states(reader: &Reader<'_>, item: Item) -> Result<Prepared> {
    Ok(Prepared::of_one(reader.sequence(item, Head::States, TruncationPolicy::STRICT)?, |states| {
        // The pipeline leaves each text its own batch axis.
        let shape = vec![1, 1, states.rows().len(), states.width];
        numbers(shape, &states.values)
    }))
}

/// Nothing shows for certain whose ids they are.
fn of_ids(reader: &Reader<'_>, ids: Vec<u32>, head: Head) -> Result<Sequence> {
    const ADVICE: &str = "LangChain's OpenAIEmbeddings sends OpenAI's own ids, unless it has check_embedding_ctx_length=False";
    static WARNING: Once = Once::new();
    let is_opened = ids
        .first()
        .is_some_and(|&id| reader.config.tokenizer.templates[0][0].0 == Piece::Token(id));
    let sequence = reader.sequence(Item::Tokens(ids), head, TruncationPolicy::STRICT);
    if sequence.is_ok() && !is_opened {
        WARNING.call_once(|| tracing::warn!("token ids are taken for this model's own; {ADVICE}"));
    }
    sequence.map_err(|error| error.advise(ADVICE))
}

pub fn vector(reader: &Reader<'_>, item: Item, asked: &Embedding) -> Result<Prepared> {
    let sentence = &reader.config.sentence;
    let named = asked.prompt_name.as_ref().map(|name| {
        sentence.prompts.get(name).ok_or_else(|| {
            let prompts = &sentence.prompts;
            let known = if prompts.is_empty() { "none".to_owned() } else { listed(prompts.keys()) };
            bad_input!("there is no prompt {}; the model has {known}", quoted(name))
        })
    });
    let prompt = asked.prompt.as_ref().or(named.transpose()?).or(sentence.default_prompt.as_ref());
    let prompt = prompt.filter(|_| !matches!(item, Item::Tokens(_))).map_or("", String::as_str);
    let cased = |text: String| if sentence.lowers_case { text.to_lowercase() } else { text };
    let policy = TruncationPolicy { truncates: sentence.truncates, ..TruncationPolicy::STRICT };
    let chat = if let Item::Text(text) = &item { reader.chat_ids(prompt, &[text])? } else { None };
    let item = match item {
        Item::Text(text) => Item::Text(cased([prompt, &text].concat())),
        Item::Pair(first, second) => {
            Item::Pair(cased([prompt, &first].concat()).into(), cased(second.to_string()).into())
        }
        other => other,
    };
    let head = match item {
        Item::Media(_) => Head::Image,
        _ if sentence.own_stages.is_some() => Head::States,
        _ => Head::Pooled,
    };
    let mut sequence = match item {
        _ if let Some(ids) = chat => reader.sequence(Item::Tokens(ids), head, policy)?,
        Item::Tokens(ids) => of_ids(reader, ids, head)?,
        item => reader.sequence(item, head, policy)?,
    };
    if !sentence.pools_prompt && !prompt.is_empty() {
        let opening = reader.config.tokenizer.templates[0]
            .iter()
            .take_while(|(piece, _)| *piece != Piece::Text(0));
        let skipped = opening.count() + reader.encode(&cased(prompt.to_owned()), false)?.len();
        sequence.read.drain(..skipped.min(sequence.read.len() - 1));
    }

    let is_sparse = reader.config.spec.is_sparse(head);
    if is_sparse && asked.dimensions.is_some() {
        bail!("dimensions cannot shorten a SPLADE vector, which has a place for each token");
    }
    if asked.is_sparse.unwrap_or(is_sparse) {
        if !is_sparse {
            return Err(bad_input!("this model's vectors are dense")
                .advise("sparse ones need a SpladePooling module, or --pooling splade"));
        }
        return Ok(Prepared::of_one(sequence, |output| Ok(entries(&output.values))));
    }

    let asked_width = asked.dimensions;
    let default_width = sentence.dimensions.unwrap_or(usize::MAX);
    // As with OpenAI, a unit vector is still one when it has been shortened.
    let is_unit = match &sentence.own_stages {
        Some(stages) => matches!(stages[..], [.., HostStage::UnitLength]),
        None => matches!(reader.config.spec.stages(Head::Pooled), [.., Stage::UnitLength]),
    };
    let sentence = sentence.clone();
    let first = sequence.read[0];
    let normalises = asked.normalises || (is_unit && asked_width.is_some());
    Ok(Prepared::of_one(sequence, move |output| {
        let mut vector = match &sentence.own_stages {
            None => output.values.clone(),
            Some(stages) => {
                let pooled = sentence
                    .pooling
                    .iter()
                    .flat_map(|mode| mode.apply(&output.values, output.width, first));
                stages.iter().fold(pooled.collect(), |vector: Vec<f32>, stage| stage.apply(&vector))
            }
        };
        let width = asked_width.unwrap_or(default_width.min(vector.len()));
        if width > vector.len() {
            bail!("dimensions is {width}, and the model has {}", vector.len());
        }
        vector.truncate(width);
        if normalises {
            vector = HostStage::UnitLength.apply(&vector);
        }
        numbers(vec![1, width], &vector)
    }))
}

/// Those that are not zero, as TEI lists them.
fn entries(vector: &[f32]) -> Content {
    let present = vector.iter().enumerate().filter(|(_, value)| **value != 0.0);
    Content::Json(present.map(|(index, value)| json!({"index": index, "value": value})).collect())
}
