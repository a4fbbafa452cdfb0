//! Loads and warms a model of tensors: TorchScript, ONNX, an AOTInductor package or an exported
//! program.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_checkpoint::{
    Labels,
    package::{Package, is_onnx},
    vision,
};
use berth_codec::{CsvHeader, Hints};
use berth_config::ModelSettings;
use berth_core::{
    bad_input,
    device::Device,
    error::{Error, Result},
    format::{Format, InvocationsFormat},
    image::ImageSettings,
    infer::Request,
    task::{Scoring, Task},
    tensor::HostTensor,
};
use berth_engine::{CompiledModule, DeviceSlot, Fault, OnnxModule, ScriptModule};
use berth_runtime::{
    Context, Preprocessor, TensorModel, VisionModel,
    python::{ExportedModule, Launch, absolute},
    service::{InferService, Services},
};

use super::{folder::entries, found::Found, memory::Demand, placement::Placement, python, sample};

/// A module's code, and what the server keeps about it.
const MODULE_OVERHEAD: u64 = 1 << 20;

pub fn demands(
    name: &str,
    found: &Found,
    settings: &ModelSettings,
    placement: &Placement,
) -> Vec<Demand> {
    let takes_images = read_image_settings(found, settings).is_ok_and(|images| images.is_some());
    // Such a model is kept in an optimised form too.
    let copies = 1 + u64::from(takes_images && placement.is_on_cpu());
    // The file is a zip, which somebody may have compressed.
    let unpacked = || {
        let mut archive = zip::ZipArchive::new(std::fs::File::open(&found.file).ok()?).ok()?;
        let sizes = (0..archive.len())
            .map(|index| Some(archive.by_index_raw(index).ok()?.size().min(1 << 40)));
        sizes.sum::<Option<u64>>()
    };
    let size = if is_onnx(&found.file) {
        onnx_size(&found.file)
    } else {
        copies * unpacked().unwrap_or(0)
    };
    let weights = size + MODULE_OVERHEAD;
    let devices = placement.device_ids.iter().map(|device_id| device_id.device());
    devices.map(|device| Demand::of_weights(name, device, weights)).collect()
}

/// A large model's weights are in files beside it, whose names start with its own.
fn onnx_size(file: &Path) -> u64 {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let beside = entries(&absolute(file).with_file_name("")).unwrap_or_default();
    let own = beside.iter().filter(|other| other.starts_with(&*name));
    own.filter_map(|other| file.with_file_name(other).metadata().ok())
        .map(|about| about.len())
        .sum()
}

pub enum Source {
    Script,
    Onnx,
    Compiled(Package),
    Exported(Box<python::WorkerPoolSpec>),
}

/// `image` is an input as it will be prepared, if the model takes images.
async fn open(
    source: Source,
    file: PathBuf,
    image: Option<HostTensor>,
    mut context: Context,
) -> Result<TensorModel> {
    match source {
        Source::Script => {
            let open = move |slot: &DeviceSlot| {
                let loaded = ScriptModule::load(&file, slot.device(), slot.threads);
                let mut module = loaded.map_err(|fault| explain(&fault, &file))?;
                if let Some(image) = image.as_ref().filter(|_| slot.device() == Device::Cpu) {
                    module.optimise_for(image);
                }
                Ok(Box::new(module) as _)
            };
            TensorModel::load("pytorch_torchscript", open, context).await
        }
        Source::Onnx => {
            let open =
                move |slot: &DeviceSlot| Ok(Box::new(OnnxModule::load(&file, slot.threads)?) as _);
            TensorModel::load("onnxruntime_onnx", open, context).await
        }
        Source::Compiled(package) if package.can_abort => {
            let slots = context.replicas.iter().map(|replica| replica.lane.slot.clone());
            let launches: Vec<_> = slots
                .map(|slot| Launch::of_package(&file, slot, &context))
                .collect::<Result<_>>()?;
            let timeout = context.settings.request_timeout.clone();
            let open = move |slot: &DeviceSlot| {
                let launch = launches.iter().find(|launch| launch.slot.device_id == slot.device_id);
                let launch = launch.unwrap_or(&launches[0]).clone();
                Ok(Box::new(ExportedModule::load(launch, timeout.clone())?) as _)
            };
            TensorModel::load("pytorch_aotinductor", open, context).await
        }
        Source::Compiled(package) => {
            let open = move |slot: &DeviceSlot| {
                let module =
                    CompiledModule::load(&file, package.clone(), slot.device(), slot.threads)?;
                Ok(Box::new(module) as _)
            };
            TensorModel::load("pytorch_aotinductor", open, context).await
        }
        Source::Exported(pool) => {
            let slots =
                Vec::from_iter(context.replicas.iter().map(|replica| replica.lane.slot.clone()));
            context.move_to_own_lanes(slots)?;
            let platform = pool.platform;
            let ledger = context.ledger.clone();
            let timeout = context.settings.python.timeout.clone();
            let open = move |slot: &DeviceSlot| {
                let module =
                    ExportedModule::load(pool.launch_on(slot.clone(), &ledger), timeout.clone())?;
                Ok(Box::new(module) as _)
            };
            TensorModel::load(platform, open, context).await
        }
    }
}

pub async fn load(found: &Found, source: Source, context: Context) -> Result<Services> {
    let settings = context.settings.clone();
    let images = read_image_settings(found, &settings)?;
    refuse_text_settings(found, &settings, images.is_some())?;
    let image = images.as_ref().map(|(preprocessor, _)| preprocessor.blank(None)).transpose()?;
    let mut model = open(source, found.file.clone(), image, context).await?;
    let sample = settings.sample.as_deref();
    let sample = sample.map(|sample| read_sample(sample, found, &settings, &model)).transpose()?;
    let Some((preprocessor, labels)) = images else {
        model.warm_up(sample).await?;
        return Ok(Arc::new(model).into_services());
    };
    tracing::info!(model = model.context().name, "images are prepared with: {preprocessor}");
    VisionModel::load(model, preprocessor, labels, sample, found.label.is_some()).await
}

/// `None` unless a setting or a file says that the model takes images. It has labels if it classifies.
fn read_image_settings(
    found: &Found,
    settings: &ModelSettings,
) -> Result<Option<(Preprocessor, Option<Labels>)>> {
    let task =
        settings.text.task.as_deref().and_then(Task::named).filter(|task| task.takes_images());
    // TorchServe's own handler reads no such file.
    let saved =
        if found.label.is_some() { None } else { vision::read_preprocessor(&found.folders)? };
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

fn refuse_text_settings(found: &Found, settings: &ModelSettings, takes_images: bool) -> Result<()> {
    let has_adapters =
        |folder: &PathBuf| entries(&folder.join("adapters")).is_ok_and(|names| !names.is_empty());
    let is_given = settings.adapters.are_given();
    if is_given || found.default_adapter.is_some() || found.folders.iter().any(has_adapters) {
        return Err(bad_input!(
            "adapters cannot be applied to a TorchScript model or another exported graph"
        )
        .advise("merge them before tracing"));
    }
    if takes_images {
        return settings.text.task_among(Task::takes_images).map(drop);
    }
    let format = settings.text.format.filter(|&format| format != InvocationsFormat::Pytorch);
    if let Some(format) = format.map(InvocationsFormat::name) {
        return Err(bad_input!("the {format} format is for text, and this model takes tensors")
            .advise("set --invocations-format to auto"));
    }
    if settings.text.task.is_some() {
        tracing::warn!(
            "the task in HF_TASK, option.task or --task has no effect: this model takes and returns tensors"
        );
    }
    Ok(())
}

fn read_sample(
    sample: &str,
    found: &Found,
    settings: &ModelSettings,
    model: &TensorModel,
) -> Result<Request> {
    let (body, extension) = sample::read(sample, &found.sample_folders())?;
    let format = Format::from_extension(&extension).unwrap_or(Format::Json);
    let header = CsvHeader { names: settings.csv_header.as_deref(), is_present: false };
    let datatype_of = &|name: &str, position| model.datatype_of(name, position);
    let decoded = berth_codec::decode(format, &body, Hints { datatype_of, csv_header: header });
    let invalid = |error: Error| bad_input!("its sample is not a valid request").advise(error);
    Ok(decoded.map_err(invalid)?.request)
}

fn explain(fault: &Fault, file: &Path) -> Error {
    let mut start = [0];
    let is_pickle = std::fs::File::open(file)
        .and_then(|mut file| std::io::Read::read_exact(&mut file, &mut start))
        .is_ok()
        && start == [0x80];
    let cause = fault.to_string();
    // The rest is libtorch's advice to its own developers.
    let error = Error::bad_input(cause.split(". This is an internal").next().unwrap_or(&cause));
    error.with_kind(fault.kind()).advise(match fault {
        Fault::OutOfMemory => "use a device with more memory",
        Fault::LacksOperator(name) if name.starts_with("torchvision::") => {
            "serve it with the berth-python image, which has torchvision"
        }
        _ if is_pickle || cause.contains("constants.pkl") => {
            "it holds a state dict or a pickle, not TorchScript, and no code comes with it; add a code/inference.py whose model_fn loads it, or save the model with torch.export.save or torch.jit.trace"
        }
        _ if cause.contains("open file failed") => "check that it is there, and that this user can read it",
        _ if cause.contains("PytorchStreamReader") || cause.contains("PyTorchStreamReader") => {
            "it is damaged, cut short, a Git LFS pointer or not TorchScript; a model comes from torch.jit.save, and an archive ends in .tar.gz, .tar or .zip"
        }
        _ => "it must be TorchScript with a forward method, using only the operators of PyTorch 2.15 itself",
    })
}
