//! A model of tensors that takes images too.

mod preprocess;

use std::sync::Arc;

use berth_checkpoint::Labels;
use berth_codec::image;
use berth_core::{
    bad_input, bail,
    error::{Error, Result, some_of},
    format::InvocationsFormat,
    infer::{self, Form, Input, Response, Values},
    task::{Answer, Content, Item, Outputs, Request, Scoring, Task, Top, Work},
    tensor::HostTensor,
    units::Limit,
};
use futures_util::future::{BoxFuture, try_join_all};
pub use preprocess::Preprocessor;
use serde_json::Value;

use crate::{
    TensorModel, scores,
    service::{Adapter, Call, InferService, Services, TaskService},
};

pub struct VisionModel {
    tensors: Arc<dyn InferService>,
    max_pixels: Limit<usize>,
    is_torchserve: bool,
    is_archive: bool,
    preprocessor: Preprocessor,
    /// `None` unless it classifies.
    labels: Option<Arc<Labels>>,
}

impl VisionModel {
    /// Fails unless the model answers an image that has been prepared in this way.
    pub async fn load(
        mut tensors: TensorModel,
        preprocessor: Preprocessor,
        labels: Option<Labels>,
        sample: Option<infer::Request>,
        is_archive: bool,
    ) -> Result<Services> {
        let blank = as_request(preprocessor.blank(tensors.datatype_of("", 0))?);
        let unfit =
            |error: Error| error.under(format!("it cannot answer an image ({preprocessor})"));
        tensors.warm_up(Some(blank)).await.map_err(unfit)?;
        if sample.is_some() {
            tensors.warm_up(sample).await?;
        }
        if let Some(Labels { names, .. }) = &labels {
            let outputs = tensors.info().outputs;
            let logits = outputs.iter().find(|output| output.name == "logits").or(outputs.first());
            match logits.map(|logits| &logits.shape[..]) {
                Some(&[_, count]) if names.is_empty() || names.len() as i64 == count => {}
                Some(&[_, count]) => {
                    bail!("it has {count} outputs, and {} labels are named", names.len());
                }
                _ => {
                    let advice = "to get the output as it is, set --task image-feature-extraction";
                    let problem = "its output is not a row of logits for each image";
                    return Err(Error::bad_input(problem).advise(advice));
                }
            }
        }
        let settings = &tensors.context().settings;
        let max_pixels = settings.max_image_pixels.clone();
        let is_torchserve = settings.text.format == Some(InvocationsFormat::Pytorch);
        let tensors = Arc::new(tensors);
        let mut services = tensors.clone().into_services();
        let model = Self {
            tensors,
            max_pixels,
            is_torchserve,
            is_archive,
            preprocessor,
            labels: labels.map(Arc::new),
        };
        services.info.facts = vec![
            ("task", model.task(None).to_string()),
            ("images", model.preprocessor.to_string()),
        ];
        if let Some(labels) = model.labels.as_ref().filter(|labels| !labels.names.is_empty()) {
            services.info.facts.push(("labels", some_of(&labels.names)));
        }
        Ok(Services { task: Some(Arc::new(model)), ..services })
    }
}

fn as_request(pixels: HostTensor) -> infer::Request {
    infer::Request {
        inputs: vec![Input { name: String::new(), values: Values::typed(pixels) }],
        form: Form::Shaped,
    }
}

/// TorchServe's `image_classifier` gives one object, from each label to its score.
fn as_torchserve(entries: &Value) -> Value {
    let entries = entries.as_array().into_iter().flatten();
    entries
        .map(|entry| (entry["label"].as_str().unwrap_or_default(), entry["score"].clone()))
        .collect()
}

fn logits_of(response: &Response) -> Result<Vec<f32>> {
    let index = response.names().iter().position(|name| name == "logits").unwrap_or(0);
    let logits = response.tensors.get(index);
    let logits = logits.ok_or_else(|| Error::internal("the model gave no logits"))?;
    Ok(logits.elements().map(|logit| logit.as_f64() as f32).collect())
}

fn answer(
    mut response: Response,
    work: &Work,
    labels: Option<&Labels>,
    is_torchserve: bool,
) -> Result<Answer> {
    let content = match (work, labels) {
        (&Work::Classify { top, scoring }, Some(labels)) => {
            let logits = logits_of(&response)?;
            let usual = if logits.len() == 1 { Scoring::Sigmoid } else { labels.scoring };
            let entries = scores::classify(&logits, &labels.names, scoring.unwrap_or(usual), top);
            Content::Json(if is_torchserve { as_torchserve(&entries) } else { entries })
        }
        _ => {
            response.give_one_row()?;
            Content::Numbers(response)
        }
    };
    Ok(Answer { content, tokens: 0 })
}

impl TaskService for VisionModel {
    fn task(&self, _: Option<&Adapter>) -> Task {
        if self.labels.is_some() { Task::ImageClassification } else { Task::ImageFeatures }
    }

    fn describe(&self, response: &Response) -> Option<Vec<Value>> {
        let labels = self.labels.as_ref().filter(|_| self.is_archive && self.is_torchserve)?;
        let logits = logits_of(response).ok()?;
        let count = response.tensors.first()?.shape().last().filter(|&&count| count > 0)?;
        let best = |row| scores::classify(row, &labels.names, labels.scoring, Top::Best(5));
        Some(logits.chunks(*count).map(|row| as_torchserve(&best(row))).collect())
    }

    fn begin(&self, request: Request, call: Call) -> Result<BoxFuture<'static, Result<Outputs>>> {
        let Request { items, first_index, options } = request;
        if let Work::Embed(_) = options.work {
            bail!("this model does {}, and gives no embeddings", self.task(None));
        }
        let datatype = self.tensors.datatype_of("", 0);
        let inputs = Request::each(items, first_index, |item| match item {
            Item::Media(media) => self
                .preprocessor
                .apply(image::decode(&media.into_file()?, &self.max_pixels)?, datatype),
            _ => Err(bad_input!("this model takes images, not text")),
        })?;
        let is_torchserve = self.is_torchserve;
        let tensors = self.tensors.clone();
        let labels = self.labels.clone();
        Ok(Box::pin(async move {
            let infer = |pixels| tensors.infer(as_request(pixels), call.clone());
            let responses = try_join_all(inputs.into_iter().map(infer)).await?;
            let size = responses.iter().map(Response::size_in_bytes).sum();
            let finish = move || {
                let answer =
                    |response| answer(response, &options.work, labels.as_deref(), is_torchserve);
                responses.into_iter().map(answer).collect()
            };
            Ok(Outputs { size, finish: Box::new(finish) })
        }))
    }
}
