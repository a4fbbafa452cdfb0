//! Decides how a model runs, where, and in how much memory, before its weights are read.

use std::sync::Arc;

use berth_checkpoint::{decoder::is_causal, package::Contents};
use berth_codec::workflow::Graph;
use berth_config::{Degree, MODEL_FILE, ModelSettings, Settings};
use berth_core::{
    bail,
    device::{Device, DeviceId},
    error::{Error, Kind, Result},
    kind::ModelKind,
};
use berth_runtime::python::{Package, absolute};
use berth_store::Store;

use super::{
    causal_lm::{self, with_way_out},
    checkpoints::Checkpoint,
    code::{Code, Dialect},
    found::Found,
    hooks,
    locate::Origin,
    memory::{Demand, Lease},
    placement::Placement,
    python::{self, WorkerPoolSpec},
    scripts,
    stamp::Stamp,
};

pub struct Wanted {
    pub found: Found,
    pub name: String,
    pub origin: Origin,
}

/// What has been read of a model before its weights are.
pub enum Opened {
    Tensors(scripts::Source),
    Checkpoint(Checkpoint),
    Python(Box<WorkerPoolSpec>),
    CausalLm(Box<WorkerPoolSpec>),
    Graph(Arc<Graph>),
}

pub struct Planned {
    pub wanted: Wanted,
    pub settings: ModelSettings,
    /// Of weights that berth itself reads.
    pub stamp: Option<Stamp>,
    pub placement: Placement,
    pub opened: Opened,
    pub demands: Vec<Demand>,
    /// One for each demand, once all the models have been planned.
    pub leases: Vec<Lease>,
}

pub fn plan(
    mut wanted: Wanted,
    server: &Settings,
    package: Package,
    store: &mut Store,
) -> Result<Planned> {
    let heading = cannot_serve(&wanted, server);
    let Wanted { found, name, origin } = &mut wanted;
    let settings_of = |found: &Found| {
        let given = [&origin.given[..], &found.given].concat();
        server.for_model(
            &found.folders,
            &given,
            &found.weaker,
            found.kind,
            origin.takes_adapter_flags,
        )
    };
    let mut settings = settings_of(found)?;
    let stamp = (found.code.is_none() && found.graph.is_none()).then(|| Stamp::of(&found.file));
    let mut open = |found: &Found, settings: &ModelSettings| {
        open(found, name, settings, server, package, store)
    };
    let opened = match open(found, &settings) {
        // transformers is given only folders.
        opened if berth_checkpoint::gguf::is_gguf(&found.file) => opened,
        Err(error)
            if error.kind == Kind::Unimplemented
                && (settings.python.wants_pipeline || settings.text.task.is_some()) =>
        {
            tracing::info!(model = *name, reason = %error, "a transformers pipeline runs it");
            found.kind = ModelKind::Python;
            found.code = Some(Code::built_in(Dialect::Pipeline, &found.file, &found.file));
            settings = settings_of(found)?;
            let opened = as_fallback(error, open(found, &settings));
            opened.map_err(|error| error.with_kind(Kind::Unimplemented))
        }
        Err(error) if error.kind == Kind::Unimplemented => Err(with_way_out(error, &found.file)),
        opened => opened,
    };
    let opened = stamp.iter().try_for_each(Stamp::check).and(opened);
    let opened = opened.and_then(|opened| hooks::settle(found, server).map(|()| opened));
    let (placement, demands, opened) = opened.map_err(|error| error.under(heading))?;
    // A workflow's models share its flags, so only its own file can be in vain.
    let model_file = found.file.join(MODEL_FILE);
    let unused = settings.layers.without_effect_on(found.kind);
    for origin in unused.filter(|origin| found.graph.is_none() || origin.is_in(&model_file)) {
        tracing::warn!(model = *name, "{origin} has no effect on this kind of model");
    }
    if let Some((_, origin)) = &settings.python.usual_workers
        && ![ModelKind::Python, ModelKind::Workflow].contains(&found.kind)
    {
        tracing::warn!(
            model = *name,
            "{origin} has no effect: one copy of the model serves every request, on --threads threads"
        );
    }
    Ok(Planned { wanted, settings, stamp, placement, opened, demands, leases: Vec::new() })
}

/// Reads what comes before the weights, and decides where they go.
fn open(
    found: &Found,
    name: &str,
    settings: &ModelSettings,
    server: &Settings,
    package: Package,
    store: &mut Store,
) -> Result<(Placement, Vec<Demand>, Opened)> {
    if let Some(graph) = &found.graph {
        return Ok((Placement::default(), Vec::new(), Opened::Graph(graph.clone())));
    }
    let degree = match found.kind {
        ModelKind::Decoder => settings.tensor_parallel,
        _ => Degree::Exactly(1),
    };
    let mut placement = Placement::new(&settings.devices, degree, server).map_err(|error| {
        match settings.layers.effective(found.kind).find(|(name, ..)| *name == "devices") {
            Some((_, devices, origin)) => error.advise(format!("{origin} asks for {devices}")),
            None => error,
        }
    })?;
    let mut in_python = |code: &Code, opened: fn(Box<WorkerPoolSpec>) -> Opened| {
        let pool =
            WorkerPoolSpec::new(code, found, name, &placement, settings, server, package, store)?;
        Ok((placement.clone(), pool.demands(), opened(pool.into())))
    };
    if let Some(code) = &found.code {
        return in_python(code, Opened::Python);
    }
    if found.kind != ModelKind::Tensors {
        if settings.python.wants_pipeline {
            return Err(Error::new(Kind::Unimplemented, "--pipeline is set"));
        }
        let may_fall_back =
            server.names_python && settings.text.task.is_none() && is_causal(&found.file);
        let checkpoint = match Checkpoint::open(found, settings, placement.degree) {
            Err(error) if error.kind == Kind::Unimplemented && may_fall_back => {
                let planned = causal_lm::code(found, settings, &placement)
                    .and_then(|code| in_python(&code, Opened::CausalLm));
                return as_fallback(error, planned);
            }
            opened => opened?,
        };
        let demands = checkpoint.demands(name, settings, &placement)?;
        return Ok((placement, demands, Opened::Checkpoint(checkpoint)));
    }
    let source = match berth_checkpoint::package::inspect(&found.file)? {
        Contents::Script => scripts::Source::Script,
        Contents::Compiled(package) => {
            if settings.devices.is_empty() && !package.is_for_gpu {
                placement = Placement::new(&[DeviceId::Whole(Device::Cpu)], degree, server)?;
            }
            if package.is_for_gpu == placement.is_on_cpu() {
                bail!("it was compiled for another kind of device than {placement}");
            }
            scripts::Source::Compiled(package)
        }
        Contents::Onnx => {
            if settings.devices.is_empty() && !placement.is_on_cpu() && !server.require_gpu {
                tracing::warn!(
                    model = name,
                    "it leaves the GPU idle, as ONNX models run on the CPU"
                );
                placement = Placement::new(&[DeviceId::Whole(Device::Cpu)], degree, server)?;
            }
            if !placement.is_on_cpu() {
                bail!("ONNX models run only on the CPU, and not on {placement}; set --devices=cpu");
            }
            scripts::Source::Onnx
        }
        Contents::Exported => {
            let folder = absolute(&found.file).with_file_name("");
            let code = Code::built_in(Dialect::Exported, &found.file, &folder);
            return in_python(&code, |pool| Opened::Tensors(scripts::Source::Exported(pool)));
        }
    };
    let demands = scripts::demands(name, found, settings, &placement);
    Ok((placement, demands, Opened::Tensors(source)))
}

/// Gives `reason`, which is why berth does not run the model itself, to the workers in which
/// transformers does. If they could not be planned, the error has both causes, and the second's kind.
fn as_fallback(
    reason: Error,
    planned: Result<(Placement, Vec<Demand>, Opened)>,
) -> Result<(Placement, Vec<Demand>, Opened)> {
    match planned {
        Ok((placement, demands, mut opened)) => {
            if let Opened::Python(pool) | Opened::CausalLm(pool) = &mut opened {
                pool.instead_of = Some(reason);
            }
            Ok((placement, demands, opened))
        }
        Err(other) => Err(python::nor_transformers(reason, &other).with_kind(other.kind)),
    }
}

pub fn cannot_serve(Wanted { found, name, origin }: &Wanted, settings: &Settings) -> String {
    let source = origin.url.as_ref().or(settings.model_dir.as_ref());
    let source = source.filter(|source| !found.file.starts_with(source));
    let source = source.map(|source| format!(", from {source}")).unwrap_or_default();
    format!("cannot serve model {name:?}: {}{source}", found.file.display())
}
