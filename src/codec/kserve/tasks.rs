//! Tasks in KServe's v1 protocol, and in v2 with BYTES inputs.

use berth_core::{
    bail,
    error::Result,
    memory::Permit,
    task::{Item, Task},
    tensor::Named,
    text,
};

use super::strings::Strings;
use crate::{
    Fields,
    json_text::parse,
    sagemaker::tasks as pipeline,
    tasks::{Answers, Inputs, PAIRS, Purpose, each_answer, images, item_of, joined},
};

pub const OUTPUT: &str = "output_0";

/// The names of a task's inputs. A request may use any.
pub fn input_names(task: Task) -> &'static [&'static str] {
    match task {
        Task::QuestionAnswering => &PAIRS[1],
        Task::Ranking => &PAIRS[0],
        Task::SpeechRecognition => &["audio"],
        _ if task.takes_images() => &["image"],
        _ => &["text"],
    }
}

/// Whether its answers are a tensor, where those of other tasks are BYTES that hold JSON.
fn gives_numbers(task: Task) -> bool {
    matches!(task, Task::SentenceEmbedding | Task::Ranking | Task::ImageFeatures)
}

pub fn predict(body: &[u8], takes_files: bool) -> Result<Inputs> {
    let mut fields = pipeline::open(parse(&text::decode(body)?)?)?;
    let (items, _) = pipeline::read_inputs(&mut fields, takes_files)?;
    inputs_of(items, fields)
}

pub fn infer(mut inputs: Vec<Strings>, fields: Fields, takes_files: bool) -> Result<Inputs> {
    // gRPC clients and others may send a pair in either order.
    inputs.sort_by_key(|input| PAIRS.iter().any(|[_, second]| input.name == *second));
    let items = match &inputs[..] {
        [files] if takes_files => {
            files.elements.iter().cloned().map(images::from_bytes).collect::<Result<_>>()?
        }
        _ if takes_files => bail!("this model takes its files in one BYTES input"),
        [pairs @ Strings { shape, .. }] if matches!(shape[..], [_, 2]) => {
            pairs.texts()?.chunks(2).filter_map(|pair| item_of(pair.to_vec())).collect()
        }
        [texts] => texts.texts()?.into_iter().map(Item::Text).collect(),
        [first, second] if first.elements.len() == second.elements.len() => {
            let pairs = first.texts()?.into_iter().zip(second.texts()?);
            pairs.map(|(first, second)| Item::Pair(first.into(), second.into())).collect()
        }
        _ => bail!("this model takes one BYTES input, or two of the same length for pairs"),
    };
    inputs_of(items, fields)
}

/// The route has named the model.
fn inputs_of(items: Vec<Item>, fields: Fields) -> Result<Inputs> {
    Ok(Inputs { model: None, ..Inputs::new(items, true, fields, Purpose::Default)? })
}

/// Also returns how many numbers in their JSON are `null`.
pub fn outputs(answers: Answers, memory: &Permit) -> Result<(Vec<Named>, u64)> {
    let are_numbers = answers.iter().all(|(task, _)| gives_numbers(*task));
    if are_numbers && let Some(numbers) = joined(&answers, memory)? {
        return Ok((numbers.named(), 0));
    }
    let texts = each_answer(answers)
        .iter()
        .map(|answer| answer.encode(memory))
        .collect::<Result<Vec<_>>>()?;
    let non_finite = texts.iter().map(|text| text.non_finite).sum();
    let elements = texts.into_iter().map(|text| text.body.into()).collect();
    Ok((vec![Strings::flat_output(OUTPUT, elements)], non_finite))
}
