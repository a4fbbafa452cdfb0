//! Loads and warms a TorchScript model.

use std::path::Path;

use super::{
    discover::{Found, entries},
    memory::{Demand, Want},
};
use crate::{
    checkpoint::{Labels, vision},
    codec::{self, CsvHeader, Format},
    config::{Device, ImageSettings, InvocationsFormat, ModelSettings},
    error::Failure,
    handler::{Context, Preprocessor, TensorModel, VisionModel},
    servable::{Request, Servable},
    task::{Scoring, Task},
};

/// A module's code, and what the server keeps about it.
const MODULE_OVERHEAD: u64 = 1 << 20;

pub fn demand(name: &str, file: &Path, device: Device) -> Demand {
    // The file is a zip, which somebody may have compressed.
    let unpacked = || {
        let mut archive = zip::ZipArchive::new(std::fs::File::open(file).ok()?).ok()?;
        let sizes = (0..archive.len())
            .map(|index| Some(archive.by_index_raw(index).ok()?.size().min(1 << 40)));
        sizes.sum::<Option<u64>>()
    };
    let weights = unpacked().unwrap_or(0) + MODULE_OVERHEAD;
    Demand {
        name: name.to_owned(),
        device,
        weights,
        can_halve: false,
        kv_cache: Want::Nothing,
        adapters: Want::Nothing,
    }
}

pub async fn load(found: &Found, context: Context) -> Result<Box<dyn Servable>, Failure> {
    let settings = context.settings.clone();
    let images = read_image_settings(found, &settings)?;
    refuse_text_settings(found, &settings, images.is_some())?;
    let mut model = TensorModel::load(found.file.clone(), context).await?;
    let sample = settings
        .sample
        .as_deref()
        .map(|sample| read_sample(sample, found, &settings, &model))
        .transpose()?;
    let Some((preprocessor, labels)) = images else {
        model.warm_up(sample).await?;
        return Ok(Box::new(model));
    };
    tracing::info!(model = model.context().name, "images are prepared with: {preprocessor}");
    Ok(Box::new(VisionModel::new(model, preprocessor, labels, sample).await?))
}

/// `None` unless a setting or a file says that the model takes images. It has labels if it classifies.
fn read_image_settings(
    found: &Found,
    settings: &ModelSettings,
) -> Result<Option<(Preprocessor, Option<Labels>)>, Failure> {
    let task =
        settings.text.task.as_deref().and_then(Task::named).filter(|task| task.takes_images());
    let saved = vision::read_preprocessor(&found.folders)?;
    if task.is_none() && saved.is_none() && settings.images == ImageSettings::default() {
        return Ok(None);
    }
    let labels = match (task, vision::read_labels(&found.folders)?) {
        (Some(Task::ImageFeatures), _) => None,
        (Some(_), None) => Some(Labels { names: Vec::new(), scoring: Scoring::Softmax }),
        (_, labels) => labels,
    };
    Ok(Some((Preprocessor::new(settings.images.clone().or(saved.unwrap_or_default()))?, labels)))
}

fn refuse_text_settings(
    found: &Found,
    settings: &ModelSettings,
    takes_images: bool,
) -> Result<(), Failure> {
    let has_adapters = |folder: &std::path::PathBuf| {
        entries(&folder.join("adapters")).is_ok_and(|names| !names.is_empty())
    };
    let is_given = settings.adapters.source.is_some() || !settings.adapters.named.is_empty();
    if is_given || found.own_adapter.is_some() || found.folders.iter().any(has_adapters) {
        return Err(Failure::new("adapters cannot be applied to a TorchScript model")
            .line("merge them before tracing"));
    }
    if takes_images {
        return settings.text.task_among(Task::takes_images).map(drop);
    }
    if let Some(format) =
        settings.text.format.filter(|&format| format != InvocationsFormat::Pytorch)
    {
        return Err(Failure::new(format!(
            "the {} format is for text, and this model takes tensors",
            format.name()
        ))
        .line("set --invocations-format to auto"));
    }
    if settings.text.task.is_some() {
        tracing::warn!(
            "the task in HF_TASK, option.task or --task has no effect: this TorchScript model takes and returns tensors"
        );
    }
    Ok(())
}

/// `sample` is JSON, or the name of a file beside the model, beside its settings, or from here.
fn read_sample(
    sample: &str,
    found: &Found,
    settings: &ModelSettings,
    model: &TensorModel,
) -> Result<Request, Failure> {
    let (format, body) = if sample.starts_with(['[', '{']) {
        (Format::Json, sample.as_bytes().to_vec())
    } else {
        let own = found.file.with_file_name("");
        let mut beside = [&own].into_iter().chain(&found.folders).map(|folder| folder.join(sample));
        let path =
            beside.find(|path| path.exists()).unwrap_or_else(|| Path::new(sample).to_owned());
        let body = std::fs::read(&path)
            .map_err(|error| Failure::io(&path, error).under("cannot read its sample"))?;
        let format = path
            .extension()
            .and_then(|extension| Format::from_extension(&extension.to_string_lossy()));
        (format.unwrap_or(Format::Json), body)
    };
    let header = CsvHeader { names: settings.csv_header.as_deref(), is_present: false };
    let decoded = codec::decode_for(model, format, &body.into(), header);
    Ok(decoded
        .map_err(|error| Failure::new("its sample is not a valid request").line(error))?
        .request)
}
