//! A TorchScript model that takes images as well as tensors.

mod preprocess;

use std::{sync::Arc, time::Instant};

use futures_util::future::{BoxFuture, try_join_all};
pub use preprocess::Preprocessor;

use serde_json::Value;

use super::{TensorModel, scores};
use crate::{
    adapter::Adapter,
    checkpoint::Labels,
    codec::image,
    config::InvocationsFormat,
    error::{Error, Failure, Kind, Result, some_of},
    servable::{self, Description, Form, Input, Response, Servable, Values},
    task::{Answer, Content, Item, Outputs, Performer, Request, Scoring, Task, Work},
    tensor::{Datatype, HostTensor},
};

pub struct VisionModel {
    tensors: Arc<TensorModel>,
    preprocessor: Preprocessor,
    /// `None` unless it classifies.
    labels: Option<Arc<Labels>>,
}

impl VisionModel {
    /// Fails unless the model answers an image that has been prepared in this way.
    pub async fn new(
        mut tensors: TensorModel,
        preprocessor: Preprocessor,
        labels: Option<Labels>,
        sample: Option<servable::Request>,
    ) -> Result<Self, Failure> {
        let blank = as_request(preprocessor.blank(tensors.datatype_of("", 0))?);
        let unfit =
            |failure: Failure| failure.under(format!("it cannot answer an image ({preprocessor})"));
        tensors.warm_up(Some(blank)).await.map_err(unfit)?;
        if sample.is_some() {
            tensors.warm_up(sample).await?;
        }
        if let Some(Labels { names, .. }) = &labels {
            let outputs = tensors.describe().outputs;
            let logits = outputs.iter().find(|output| output.name == "logits").or(outputs.first());
            match logits.map(|logits| &logits.shape[..]) {
                Some(&[_, count]) if names.is_empty() || names.len() as i64 == count => {}
                Some(&[_, count]) => {
                    return Err(Failure::new(format!(
                        "it has {count} outputs, and {} labels are named",
                        names.len()
                    )));
                }
                _ => {
                    return Err(Failure::new("its output is not a row of logits for each image")
                        .line("to get the output as it is, set --task image-feature-extraction"));
                }
            }
        }
        Ok(Self { tensors: Arc::new(tensors), preprocessor, labels: labels.map(Arc::new) })
    }
}

fn as_request(pixels: HostTensor) -> servable::Request {
    servable::Request {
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

fn answer(
    mut response: Response,
    work: &Work,
    labels: Option<&Labels>,
    is_torchserve: bool,
) -> Result<Answer> {
    let content = match (work, labels) {
        (&Work::Classify { top, scoring }, Some(labels)) => {
            let index = response.names().iter().position(|name| name == "logits").unwrap_or(0);
            let logits = response
                .tensors
                .get(index)
                .ok_or_else(|| Error::new(Kind::Internal, "the model gave no logits"))?;
            let logits: Vec<f32> = logits.elements().map(|logit| logit.as_f64() as f32).collect();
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

impl Performer for VisionModel {
    fn task(&self, _: Option<&Adapter>) -> Task {
        if self.labels.is_some() { Task::ImageClassification } else { Task::ImageFeatures }
    }

    fn begin(
        &self,
        request: Request,
        deadline: Instant,
    ) -> Result<BoxFuture<'static, Result<Outputs>>> {
        let Request { items, first_index, options, .. } = request;
        let (limit, datatype) =
            (&self.tensors.context().settings.max_image_pixels, self.tensors.datatype_of("", 0));
        let inputs = Request::each(items, first_index, |item| match item {
            Item::Image(file) => self.preprocessor.apply(image::decode(&file, limit)?, datatype),
            _ => Err(Error::bad_input("this model takes images, not text")),
        })?;
        let is_torchserve =
            self.tensors.context().settings.text.format == Some(InvocationsFormat::Pytorch);
        let (tensors, labels) = (self.tensors.clone(), self.labels.clone());
        Ok(Box::pin(async move {
            let responses = try_join_all(
                inputs.into_iter().map(|pixels| tensors.infer(as_request(pixels), deadline)),
            )
            .await?;
            let size = responses.iter().map(Response::size_in_bytes).sum();
            let finish = move || {
                responses
                    .into_iter()
                    .map(|response| {
                        answer(response, &options.work, labels.as_deref(), is_torchserve)
                    })
                    .collect()
            };
            Ok(Outputs { size, finish: Box::new(finish) })
        }))
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts =
            vec![("task", self.task(None).to_string()), ("images", self.preprocessor.to_string())];
        facts.extend(
            self.labels
                .iter()
                .filter(|labels| !labels.names.is_empty())
                .map(|labels| ("labels", some_of(&labels.names))),
        );
        facts
    }
}

impl Servable for VisionModel {
    fn describe(&self) -> Description {
        self.tensors.describe()
    }

    fn datatype_of(&self, name: &str, position: usize) -> Option<Datatype> {
        self.tensors.datatype_of(name, position)
    }

    fn infer(
        &self,
        request: servable::Request,
        deadline: Instant,
    ) -> BoxFuture<'_, Result<Response>> {
        self.tensors.infer(request, deadline)
    }

    fn performer(&self) -> Option<&dyn Performer> {
        Some(self)
    }
}
