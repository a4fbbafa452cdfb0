//! Each token's state, or one vector for a text.

use berth_checkpoint::{
    encoder::Piece,
    spec::{Head, Stage},
};
use berth_core::{
    bad_input,
    error::{Result, listed, quoted},
    infer::Response,
    task::{Content, Embedding, Item},
    tensor::HostTensor,
};

use super::reader::{Prepared, Reader, TruncationPolicy};

pub fn states(reader: &Reader<'_>, item: Item) -> Result<Prepared> {
    Ok(Prepared::of_one(reader.sequence(item, Head::States, TruncationPolicy::STRICT)?, |states| {
        // The pipeline leaves each text its own batch axis.
        let shape = vec![1, 1, states.rows().len(), states.width];
        Ok(Content::Numbers(Response::of(HostTensor::from_floats(shape, &states.values)?)))
    }))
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
    let item = match item {
        Item::Text(text) => Item::Text(cased([prompt, &text].concat())),
        Item::Pair(first, second) => Item::Pair(cased([prompt, &first].concat()), cased(second)),
        other => other,
    };
    let mut sequence = reader.sequence(item, Head::Pooled, policy)?;
    if !sentence.pools_prompt && !prompt.is_empty() {
        let opening = reader.config.tokenizer.templates[0]
            .iter()
            .take_while(|(piece, _)| *piece != Piece::Text(0));
        let skipped = opening.count() + reader.encode(&cased(prompt.to_owned()), false)?.len();
        sequence.read.drain(..skipped.min(sequence.read.len() - 1));
    }

    let asked_width = asked.dimensions;
    let default_width = sentence.dimensions.unwrap_or(usize::MAX);
    // As with OpenAI, a unit vector is still one when it has been shortened.
    let is_unit = matches!(reader.config.spec.stages(Head::Pooled), [.., Stage::UnitLength]);
    let normalises = asked.normalises || (is_unit && asked_width.is_some());
    Ok(Prepared::of_one(sequence, move |pooled| {
        let width = asked_width.unwrap_or(default_width.min(pooled.width));
        let too_many = || bad_input!("dimensions is {width}, and the model has {}", pooled.width);
        let mut vector = pooled.values.get(..width).ok_or_else(too_many)?.to_vec();
        if normalises {
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
            vector.iter_mut().for_each(|value| *value /= length);
        }
        Ok(Content::Numbers(Response::of(HostTensor::from_floats(vec![1, width], &vector)?)))
    }))
}
