//! Tasks as KServe's Hugging Face runtime answers them.

use berth_core::{
    bad_input, bail,
    error::Result,
    format::KServeScores,
    memory::Permit,
    scores::softmax,
    task::{Answer, Content, Task},
    tensor::{self, Datatype, HostTensor, Named},
};
use serde_json::{Value, json};

use super::strings::Strings;
use crate::{
    tasks::{Answers, Inputs, Purpose, datum_of, labels},
    workflow::Datum,
};

pub const OUTPUT: &str = "output-0";

/// Sets the parameters with which the model gives what [`predictions`] needs.
pub fn prepare(inputs: &mut Inputs, task: Task, scores: KServeScores) -> Result<()> {
    let parameters = &mut inputs.parameters;
    if !parameters.has("truncation") {
        parameters.set_default("truncate", true);
    }
    match task {
        Task::TextClassification => labels::ask_for_all(parameters, true),
        Task::TokenClassification => parameters.add(json!({"return_logits": true})),
        Task::FillMask if scores != KServeScores::Best => {
            bail!("a score for every token is not supported; send top_k to /invocations")
        }
        Task::FillMask => parameters.add(json!({"top_k": 1})),
        Task::SentenceEmbedding | Task::FeatureExtraction => {
            inputs.purpose = Purpose::Embedding;
            parameters.add(json!({"normalize": true}))
        }
        _ => Ok(()),
    }
}

fn of_logits(logits: &[f32], scores: KServeScores) -> Value {
    let rounded = |score: f32| (f64::from(score) * 1e4).round() / 1e4;
    let values: Vec<f64> = match scores {
        KServeScores::Best => return labels::best(logits).into(),
        KServeScores::Probabilities => softmax(logits).into_iter().map(rounded).collect(),
        KServeScores::Logits => logits.iter().copied().map(f64::from).collect(),
    };
    values.into_iter().enumerate().map(|(index, value)| (index.to_string(), value)).collect()
}

/// Shorter texts are filled up with label 0, where the runtime has labels for its padding.
fn of_tokens(logits: &HostTensor, longest: usize, scores: KServeScores) -> Value {
    let values = Vec::from_iter(logits.elements().map(|logit| logit.as_f64() as f32));
    let rows = values.chunks(logits.shape()[2]).map(|row| of_logits(row, scores));
    match scores {
        KServeScores::Best => {
            json!([rows.chain(std::iter::repeat(0.into())).take(longest).collect::<Value>()])
        }
        _ => rows.collect(),
    }
}

/// The best token of each mask, as one text.
fn of_masks(proposals: &Value) -> String {
    let each = proposals.as_array().into_iter().flatten();
    let words =
        each.filter_map(|proposal| proposal.get(0).unwrap_or(proposal)["token_str"].as_str());
    Vec::from_iter(words.map(str::trim)).join(" ")
}

pub fn predictions(answers: Answers, scores: KServeScores, memory: &Permit) -> Result<Vec<Datum>> {
    let tokens = answers.iter().filter(|(task, _)| *task == Task::TokenClassification);
    let longest = tokens.map(|(_, answer)| answer.tokens).max().unwrap_or(0);
    let prediction = |(task, answer): (Task, Answer)| {
        let value = match (task, &answer.content) {
            (Task::TextClassification, _) => of_logits(&labels::scores_in(&answer).1, scores),
            (Task::TokenClassification, Content::Numbers(logits)) => {
                of_tokens(&logits.tensors[0], longest, scores)
            }
            (Task::FillMask, Content::Json(proposals)) => of_masks(proposals).into(),
            _ => return Ok(datum_of(answer)),
        };
        let prediction = Datum::json(value);
        memory.charge(prediction.cost(false)).map(|()| prediction)
    };
    answers.into_iter().map(prediction).collect()
}

/// Numbers have the datatypes that NumPy gives Python's.
pub fn output(predictions: Vec<Datum>, memory: &Permit) -> Result<Named> {
    let all = Datum::List(predictions.clone());
    memory.charge(4 * all.size())?;
    let arrays = all.merged().and_then(|all| all.to_inputs(&|_, _| None)).unwrap_or_default();
    let Some(array) = arrays.first().filter(|array| array.name.is_empty()) else {
        let texts = predictions.iter().map(|one| Ok(one.to_text(memory)?.into()));
        let elements = texts.collect::<Result<Vec<_>>>()?;
        return Ok(Strings::flat_output(OUTPUT, elements));
    };
    let numbers = array.values.exact();
    let datatype = if numbers.datatype().is_float() { Datatype::Fp64 } else { Datatype::Int64 };
    let widened = HostTensor::from_elements(datatype, numbers.shape().to_vec(), numbers.elements());
    let widened = widened.ok_or_else(|| bad_input!("the answer is no array"))?;
    Ok(Named { name: OUTPUT.into(), content: tensor::Content::Numbers(widened) })
}
