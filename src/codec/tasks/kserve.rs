//! Tasks in KServe's v1 protocol, and in v2 with BYTES inputs.

use bytes::Bytes;

use super::{Answers, Exchange, Purpose, Reply, finish, images, joined, pipeline, write_answer};
use crate::{
    codec::{
        Heading, Whole,
        json::parse,
        strings::{self, Strings},
        v2,
        write::Writer,
    },
    error::{Error, Result},
    task::{Item, Task},
    text,
};

pub const OUTPUT: &str = "output_0";

/// The names of a task's inputs. A request may use any.
pub fn input_names(task: Task) -> &'static [&'static str] {
    match task {
        Task::QuestionAnswering => &pipeline::PAIRS[1],
        Task::Ranking => &pipeline::PAIRS[0],
        _ => &["text"],
    }
}

/// Whether its answers are a tensor, where those of other tasks are BYTES that hold JSON.
fn gives_numbers(task: Task) -> bool {
    matches!(task, Task::SentenceEmbedding | Task::Ranking | Task::ImageFeatures)
}

pub fn predict(body: &[u8], takes_images: bool) -> Result<Exchange> {
    let mut fields = pipeline::open(parse(&text::decode(body)?)?)?;
    let (items, _) = pipeline::read_inputs(&mut fields, takes_images)?;
    Exchange::new(items, true, fields, Purpose::Own, Predictions)
}

struct Predictions;

impl Reply for Predictions {
    fn whole(&self, _: &Heading, answers: Answers) -> Result<(Whole, u64)> {
        let mut writer = Writer::default();
        writer.text(r#"{"predictions":"#);
        writer.array(&answers, |writer, (_, answer)| write_answer(writer, answer));
        writer.text("}");
        Ok(finish(writer))
    }
}

pub fn infer(
    body: &Bytes,
    json_length: Option<usize>,
    takes_images: bool,
    note_id: impl FnOnce(String),
) -> Result<Exchange> {
    let (mut inputs, mut fields) = strings::read(body, json_length, note_id)?;
    // gRPC clients and others may send a pair in either order.
    inputs.sort_by_key(|input| pipeline::PAIRS.iter().any(|[_, second]| input.name == *second));
    let items = match &inputs[..] {
        [files] if takes_images => {
            files.elements.iter().cloned().map(images::from_bytes).collect::<Result<_>>()?
        }
        _ if takes_images => {
            return Err(Error::bad_input("this model takes its images in one BYTES input"));
        }
        [pairs @ Strings { shape, .. }] if matches!(shape[..], [_, 2]) => {
            pairs.texts()?.chunks(2).filter_map(|pair| pipeline::item_of(pair.to_vec())).collect()
        }
        [texts] => texts.texts()?.into_iter().map(Item::Text).collect(),
        [first, second] if first.elements.len() == second.elements.len() => first
            .texts()?
            .into_iter()
            .zip(second.texts()?)
            .map(|(first, second)| Item::Pair(first, second))
            .collect(),
        _ => {
            return Err(Error::bad_input(
                "this model takes one BYTES input, or two of the same length for pairs",
            ));
        }
    };
    // A model of images may have outputs of its own.
    let wanted = v2::Wanted::take(&mut fields, (!takes_images).then_some(OUTPUT))?;
    Exchange::new(items, true, fields, Purpose::Own, Inferred { wanted })
}

struct Inferred {
    wanted: v2::Wanted,
}

impl Reply for Inferred {
    fn whole(&self, heading: &Heading, answers: Answers) -> Result<(Whole, u64)> {
        let are_numbers = answers.iter().all(|(task, _)| gives_numbers(*task));
        if let Some(numbers) = are_numbers.then(|| joined(&answers)).flatten() {
            return v2::encode(heading, &numbers.named(), &self.wanted);
        }
        let (mut texts, mut non_finite) = (Vec::new(), 0);
        for (_, answer) in &answers {
            let mut writer = Writer::default();
            write_answer(&mut writer, answer);
            let encoded = writer.finish();
            non_finite += encoded.non_finite;
            texts.push(String::from_utf8_lossy(&encoded.body).into_owned());
        }
        Ok((strings::write(heading, OUTPUT, &[texts.len()], texts, &self.wanted)?, non_finite))
    }
}
