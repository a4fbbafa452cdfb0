//! Each task's parameters, under the names that transformers and its servers give them.

use berth_core::{
    bad_input, bail,
    error::{Result, listed},
    task::{
        Aggregation, Answering, Cut, Embedding, Options, Scoring, Tagging, Task, Top, Truncation,
        Work,
    },
};
use serde_json::{Map, Value, json};

use super::{Purpose, speech};
use crate::Fields;

/// Each costs a pass of the model, or an entry in the answer.
const MAX_CHOICES: usize = 1024;
const MAX_TOKENS: usize = 1 << 24;
/// Stands for a `top_k` of null, since a null otherwise counts as missing.
pub const EVERY_LABEL: &str = "all";
/// A `top_k` that asks for every label, in the model's order.
pub const IN_ORDER: &str = "unsorted";

pub fn read(mut fields: Fields, task: Task, purpose: Purpose) -> Result<Options> {
    fields.open("tokenize_kwargs")?;
    fields.open("tokenizer_kwargs")?;
    let is_padded = fields.take::<Value>("padding")?.is_some_and(|padding| padding == "max_length");
    let refused = [
        ("padding to max_length", is_padded && task == Task::FeatureExtraction),
        ("add_special_tokens = false", !fields.switch("add_special_tokens", true)?),
        ("is_split_into_words", fields.flag("is_split_into_words")?),
        ("offset_mapping", fields.has("offset_mapping")),
        ("stream", fields.flag("stream")?),
    ];
    if let Some((feature, _)) = refused.into_iter().find(|(_, is_asked)| *is_asked) {
        bail!("{feature} is not supported for {task}");
    }
    if task == Task::TextClassification && fields.has("candidate_labels") {
        bail!(
            "candidate_labels needs a server with --task {}, and this one does {task}",
            Task::ZeroShot
        );
    }
    fields.take::<Value>("batch_size")?;
    let options =
        Options { cut: read_cut(&mut fields)?, work: read_work(&mut fields, task, purpose)? };
    fields.finish().map(|()| options)
}

/// Refuses default parameters that would fail every request. Adapters may bring other tasks.
pub fn check_defaults(defaults: &Map<String, Value>, task: Task) -> Result<()> {
    let mut fields = Fields::of(json!({"candidate_labels": "any"}))?;
    fields.fall_back_on(defaults);
    read_cut(&mut fields)?;
    read_work(&mut fields, task, Purpose::Default)?;
    read_tagging(&mut fields).map(drop)
}

/// About what a request's parameters add to the work on each of its texts.
#[derive(Clone, Copy)]
pub struct Effort {
    pub repeats: usize,
    pub added_bytes: usize,
}

pub fn effort(fields: &Fields, task: Option<Task>) -> Effort {
    fn size(value: &Value) -> usize {
        match value {
            Value::Array(texts) => texts.iter().map(size).sum(),
            text => text.as_str().map_or(0, str::len),
        }
    }
    let size_of = |name| fields.peek(name).map_or(0, size);
    let count = match (fields.peek("candidate_labels"), task) {
        (Some(Value::Array(labels)), _) => labels.len(),
        (Some(Value::String(labels)), _) => labels.split(',').count(),
        // Each mask also takes a score for the whole vocabulary.
        (_, Some(Task::FillMask)) => {
            fields.peek("top_k").and_then(Value::as_f64).unwrap_or(0.0).max(16.0) as usize
        }
        _ => 1,
    };
    let repeats = count.clamp(1, MAX_CHOICES);
    let added = ["prompt", "candidate_labels", "targets", "ignore_labels"].map(size_of);
    let added_bytes = added.iter().sum::<usize>() + repeats * size_of("hypothesis_template");
    Effort { repeats, added_bytes }
}

fn choice<T: Copy>(fields: &mut Fields, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(given) = fields.take::<Value>(name)? else { return Ok(None) };
    let given = given.as_str().map_or_else(|| given.to_string(), str::to_lowercase);
    let Some(&(_, value)) = choices.iter().find(|(known, _)| *known == given) else {
        bail!("{name} is one of {}", listed(choices.iter().map(|(known, _)| known)));
    };
    Ok(Some(value))
}

fn read_cut(fields: &mut Fields) -> Result<Cut> {
    let truncations = [
        ("true", Truncation::Usual),
        ("false", Truncation::Never),
        ("longest_first", Truncation::Longest),
        ("only_first", Truncation::First),
        ("only_second", Truncation::Second),
        ("do_not_truncate", Truncation::Never),
    ];
    let sides = [("left", true), ("right", false)];
    let to_fit = fields.take_if("truncate_prompt_tokens", -1).then_some(Truncation::Usual);
    let truncate = choice(fields, "truncate", &truncations)?.or(to_fit);
    let direction = choice(fields, "truncation_direction", &sides)?;
    Ok(Cut {
        truncation: truncate.or(choice(fields, "truncation", &truncations)?),
        max_length: fields.count(&["max_length", "truncate_prompt_tokens"], 1, MAX_TOKENS)?,
        from_start: direction.or(choice(fields, "truncation_side", &sides)?),
    })
}

fn read_work(fields: &mut Fields, task: Task, purpose: Purpose) -> Result<Work> {
    Ok(match task {
        Task::TextClassification => read_classifying(fields, Top::One)?,
        Task::ImageClassification => read_classifying(fields, Top::Best(5))?,
        Task::TokenClassification if fields.flag("return_logits")? => Work::TokenLogits,
        Task::TokenClassification => Work::Tag(read_tagging(fields)?),
        Task::QuestionAnswering => {
            // The pipeline reads it only with a slow tokenizer.
            fields.take::<usize>("max_question_len")?;
            Work::Answer(Answering {
                top_k: fields.count(&["top_k", "topk"], 1, MAX_CHOICES)?.unwrap_or(1),
                max_answer: fields.count(&["max_answer_len"], 1, MAX_TOKENS)?.unwrap_or(15),
                window: fields.count(&["max_seq_len"], 1, MAX_TOKENS)?,
                stride: fields.count(&["doc_stride"], 0, MAX_TOKENS)?,
                may_be_impossible: fields.flag("handle_impossible_answer")?,
                aligns_to_words: fields.switch("align_to_words", true)?,
            })
        }
        Task::FillMask => Work::Fill {
            top_k: fields.count(&["top_k"], 1, MAX_CHOICES)?.unwrap_or(5),
            targets: few(fields.list("targets")?, "targets")?,
        },
        Task::ZeroShot => read_zero_shot(fields, "This example is {}.")?,
        Task::ZeroShotImage => read_zero_shot(fields, "This is a photo of {}.")?,
        Task::SpeechRecognition => Work::Transcribe(speech::read(fields)?),
        Task::ImageFeatures if fields.switch("pool", false)? => Work::PooledFeatures,
        Task::SentenceEmbedding => {
            let prompt_name = fields.take("prompt_name")?;
            let default_prompt = fields.take("default_prompt")?.filter(|_| prompt_name.is_none());
            Work::Embed(Embedding {
                prompt: fields.take("prompt")?.or(default_prompt),
                prompt_name,
                dimensions: fields.count(&["dimensions"], 1, MAX_TOKENS)?,
                is_sparse: match purpose {
                    Purpose::AnyEmbedding => None,
                    _ => Some(purpose == Purpose::SparseEmbedding),
                },
                normalises: fields.flag("normalize")? | fields.flag("normalize_embeddings")?,
            })
        }
        Task::Ranking => {
            // vLLM's is on by default, and then means the checkpoint's own activation.
            let is_bare = !fields.switch("use_activation", true)?;
            Work::Rank { is_raw: fields.take("raw_scores")?.or(is_bare.then_some(true)) }
        }
        Task::FeatureExtraction | Task::ImageFeatures => Work::Features,
        Task::TextGeneration | Task::TextToText | Task::Summarization | Task::Translation => {
            bail!("{task} is for a generator")
        }
    })
}

fn few(choices: Vec<String>, name: &str) -> Result<Vec<String>> {
    if choices.len() > MAX_CHOICES || choices.iter().any(|choice| choice.len() > MAX_CHOICES) {
        bail!("{name} has at most {MAX_CHOICES} entries, of at most as many bytes");
    }
    Ok(choices)
}

fn read_classifying(fields: &mut Fields, usual: Top) -> Result<Work> {
    let wants_all = fields.flag("return_all_scores")?;
    let top = match fields.take::<Value>("top_k")? {
        None if wants_all => Top::All,
        None => usual,
        Some(count) if count == IN_ORDER => Top::All,
        Some(count) if count == EVERY_LABEL || count.is_null() => Top::Best(usize::MAX),
        Some(count) => match count.as_u64() {
            Some(count @ 1..) => Top::Best(count as usize),
            _ => bail!("top_k is a whole number above zero, or null for every label"),
        },
    };
    let scorings =
        [("softmax", Scoring::Softmax), ("sigmoid", Scoring::Sigmoid), ("none", Scoring::Raw)];
    Ok(Work::Classify { top, scoring: choice(fields, "function_to_apply", &scorings)? })
}

fn read_tagging(fields: &mut Fields) -> Result<Tagging> {
    let strategies = [
        ("none", Aggregation::None),
        ("simple", Aggregation::Simple),
        ("first", Aggregation::First),
        ("average", Aggregation::Average),
        ("max", Aggregation::Max),
    ];
    let older = match (fields.flag("grouped_entities")?, fields.flag("ignore_subwords")?) {
        (true, true) => Aggregation::First,
        (true, false) => Aggregation::Simple,
        (false, _) => Aggregation::None,
    };
    Ok(Tagging {
        aggregation: choice(fields, "aggregation_strategy", &strategies)?.unwrap_or(older),
        ignored: if fields.has("ignore_labels") {
            few(fields.list("ignore_labels")?, "ignore_labels")?
        } else {
            vec!["O".to_owned()]
        },
        stride: fields.count(&["stride"], 0, MAX_TOKENS)?,
    })
}

fn read_zero_shot(fields: &mut Fields, usual_template: &str) -> Result<Work> {
    let wanted =
        || bad_input!("the parameter candidate_labels needs a list of labels, or text with commas");
    let labels: Vec<String> = match fields.take("candidate_labels")?.ok_or_else(wanted)? {
        Value::String(all) => {
            let labels = all.split(',').map(str::trim);
            labels.filter(|label| !label.is_empty()).map(str::to_owned).collect()
        }
        list => serde_json::from_value(list).map_err(|_| wanted())?,
    };
    let template: String = fields.take("hypothesis_template")?.unwrap_or(usual_template.into());
    if !template.contains("{}") || template.len() > MAX_CHOICES {
        bail!(
            "hypothesis_template needs {{}} where the label goes, and has at most {MAX_CHOICES} bytes"
        );
    }
    if labels.is_empty() {
        return Err(wanted());
    }
    Ok(Work::ZeroShot {
        labels: few(labels, "candidate_labels")?,
        template,
        is_multi_label: fields.flag("multi_label")? | fields.flag("multi_class")?,
    })
}
