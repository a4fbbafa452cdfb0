//! What an encoder of images needs beside its weights.

use std::path::Path;

use berth_core::{error::Result, image::ImageSettings, task::Task};
use serde_json::{Value, json};

use crate::{
    families::Family,
    spec::ModelSpec,
    stored::Stored,
    vision::{CLIP_MEAN, CLIP_STD, processor_class, processor_in, read_steps},
};

pub struct ImageConfig {
    pub settings: ImageSettings,
    pub similarity: Option<Similarity>,
}

/// The numbers of a [`crate::spec::Contrast`].
#[derive(Clone, Copy)]
pub struct Similarity {
    pub scale: f32,
    pub bias: Option<f32>,
}

impl ImageConfig {
    pub(super) fn read(folder: &Path, family: &Family, stored: &Stored) -> Result<Self> {
        let file = processor_in(folder, "image_processor")?;
        let named = processor_class(&file)?;
        let class =
            named.unwrap_or(format!("{}ImageProcessor", family.class.replace("Dinov2", "Bit")));
        let file = file.with_defaults(defaults_of(&class));
        let similarity = stored.spec.contrast.and_then(|contrast| {
            let bias = contrast.bias.and_then(|id| stored.number(id));
            Some(Similarity { scale: stored.number(contrast.scale)?.exp(), bias })
        });
        Ok(Self { settings: read_steps(file)?, similarity })
    }
}

/// What a class of processor has for the keys that its file leaves out.
fn defaults_of(class: &str) -> Value {
    if !class.starts_with("CLIP") && !class.starts_with("Bit") {
        return json!({"image_processor_type": class, "size": 224, "image_mean": 0.5, "image_std": 0.5});
    }
    json!({
        "image_processor_type": class,
        "size": 224,
        "crop_size": 224,
        "image_mean": CLIP_MEAN,
        "image_std": CLIP_STD,
    })
}

/// What a class with no head does. Its name cannot tell whether it takes texts, images or both.
pub(super) fn bare_task(spec: &ModelSpec) -> Task {
    match spec.contrast {
        Some(_) => Task::ZeroShotImage,
        None if spec.takes_text() => Task::FeatureExtraction,
        None => Task::ImageFeatures,
    }
}

/// The task that stands for `asked`, if this model can do one.
pub(super) fn task_for(spec: &ModelSpec, asked: Task) -> Option<Task> {
    match (bare_task(spec), asked) {
        (Task::FeatureExtraction, _) => Some(asked).filter(|task| !task.takes_images()),
        (Task::ZeroShotImage, Task::FeatureExtraction | Task::SentenceEmbedding) => {
            Some(Task::SentenceEmbedding)
        }
        (_, Task::FeatureExtraction | Task::ImageFeatures) => Some(Task::ImageFeatures),
        (Task::ZeroShotImage, Task::ZeroShotImage)
        | (Task::ImageFeatures, Task::ImageClassification) => Some(asked),
        _ => None,
    }
}
