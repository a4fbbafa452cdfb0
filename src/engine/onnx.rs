//! An ONNX model, on the CPU, through ONNX Runtime's own library.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use berth_core::{
    infer::{Layout, Response},
    tensor::{Datatype, HostTensor, TensorSpec},
};
use ort::{
    environment::Environment,
    logging::LogLevel,
    session::Session,
    value::{DynTensor, DynTensorValueType, DynValue, Outlet, TensorElementType, ValueType},
};

use crate::{Argument, Fault, Forward, Module, ScriptFacts, transfer};

const DATATYPES: [(Datatype, TensorElementType); 13] = [
    (Datatype::Bool, TensorElementType::Bool),
    (Datatype::Uint8, TensorElementType::Uint8),
    (Datatype::Uint16, TensorElementType::Uint16),
    (Datatype::Uint32, TensorElementType::Uint32),
    (Datatype::Uint64, TensorElementType::Uint64),
    (Datatype::Int8, TensorElementType::Int8),
    (Datatype::Int16, TensorElementType::Int16),
    (Datatype::Int32, TensorElementType::Int32),
    (Datatype::Int64, TensorElementType::Int64),
    (Datatype::Fp16, TensorElementType::Float16),
    (Datatype::Bf16, TensorElementType::Bfloat16),
    (Datatype::Fp32, TensorElementType::Float32),
    (Datatype::Fp64, TensorElementType::Float64),
];

static ENVIRONMENT: LazyLock<Result<Environment, String>> = LazyLock::new(|| {
    let library = std::env::var_os("ORT_DYLIB_PATH").unwrap_or("libonnxruntime.so".into());
    let builder = ort::init_from(library).map_err(|error| {
        format!("ONNX Runtime is missing: {error}; ORT_DYLIB_PATH can name its library")
    })?;
    // Its errors reach their callers anyway.
    let log = |_, _: &str, _: &str, _: &str, message: &str| tracing::debug!("{message}");
    let environment = builder.with_telemetry(false).with_logger(Arc::new(log)).build();
    let environment = environment.map_err(|error| error.to_string())?;
    environment.set_log_level(LogLevel::Warning);
    Ok(environment)
});

pub struct OnnxModule {
    session: Session,
    facts: ScriptFacts,
    layout: Arc<Layout>,
}

fn fault<R>(error: ort::Error<R>) -> Fault {
    let message = error.message();
    if ["Failed to allocate", "bad_alloc"].iter().any(|sign| message.contains(sign)) {
        return Fault::OutOfMemory;
    }
    // What comes before is the place in its own source.
    let cause = message.rsplit_once("Status Message: ").map_or(message, |(_, cause)| cause);
    Fault::Rejected(berth_core::error::shortened(&cause.trim().replace('\n', " "), 600))
}

fn spec_of(outlet: &Outlet) -> Result<TensorSpec, Fault> {
    let name = outlet.name();
    if let ValueType::Tensor { ty, shape, .. } = outlet.dtype()
        && let Some(&(datatype, _)) = DATATYPES.iter().find(|(_, known)| known == ty)
    {
        return Ok(TensorSpec { name: name.into(), datatype, shape: shape.to_vec() });
    }
    let is_list = matches!(outlet.dtype(), ValueType::Sequence(_));
    let advice = if is_list { "; skl2onnx needs zipmap=False" } else { "" };
    Err(Fault::Unfit(format!(
        "{name} is {}, and berth takes and gives only tensors of numbers{advice}",
        outlet.dtype()
    )))
}

impl OnnxModule {
    pub fn load(path: &Path, threads: usize) -> Result<Self, Fault> {
        let environment = ENVIRONMENT.as_ref().map_err(|why| Fault::Unfit(why.clone()))?;
        let builder = Session::builder(environment).map_err(fault)?;
        let builder = builder.with_intra_threads(threads).map_err(fault)?;
        // Between calls, the cores are needed for I/O and for other models.
        let mut builder =
            builder.with_config_entry("session.force_spinning_stop", "1").map_err(fault)?;
        let session = builder.commit_from_file(path).map_err(fault)?;
        let inputs = session.inputs().iter().map(spec_of).collect::<Result<_, _>>()?;
        let outputs = session.outputs().iter().map(spec_of).collect::<Result<Vec<_>, _>>()?;
        let entry =
            |(index, spec): (usize, &TensorSpec)| (spec.name.clone(), Layout::Tensor(index));
        let layout = match outputs.len() {
            1 => Layout::Tensor(0),
            _ => Layout::Dict(outputs.iter().enumerate().map(entry).collect()),
        };
        let facts = ScriptFacts { outputs, ..ScriptFacts::of_export(inputs, None) };
        Ok(Self { session, facts, layout: Arc::new(layout) })
    }

    /// The parts, one after another along axis 0.
    fn joined(&self, parts: &[&HostTensor]) -> Result<DynTensor, Fault> {
        let differ = || Fault::Rejected("the rows of a batch differ".into());
        let shape = HostTensor::joined_shape(parts).ok_or_else(differ)?;
        let element = DATATYPES.iter().find(|(known, _)| *known == parts[0].datatype());
        let (_, element) = element.ok_or_else(differ)?;
        let mut tensor =
            DynTensor::new(self.session.allocator(), *element, shape).map_err(fault)?;
        // SAFETY: the tensor is new, is in host memory, and has their joined shape.
        unsafe { transfer::copy_parts(parts, tensor.data_ptr_mut().cast()) };
        Ok(tensor)
    }
}

fn to_host(value: DynValue) -> Result<HostTensor, Fault> {
    let tensor = value.downcast::<DynTensorValueType>().map_err(fault)?;
    let datatype = DATATYPES.iter().find(|(_, known)| known == tensor.data_type());
    let &(datatype, _) = datatype.ok_or_else(|| Fault::Unfit("an output is no number".into()))?;
    let shape = Vec::from_iter(tensor.shape().iter().map(|&size| size as usize));
    let data = match shape.iter().product::<usize>() * datatype.size() {
        0 => Vec::new(),
        size => {
            // SAFETY: the tensor is in host memory, and has this many bytes.
            unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast::<u8>(), size) }.to_vec()
        }
    };
    HostTensor::new(datatype, shape, data).map_err(|error| Fault::Rejected(error.to_string()))
}

impl Module for OnnxModule {
    fn facts(&self) -> &ScriptFacts {
        &self.facts
    }

    fn forward(&mut self, arguments: &[Argument<'_>]) -> Result<Forward, Fault> {
        let mut inputs = Vec::new();
        for Argument { slot, parts } in arguments {
            inputs.push((self.facts.parameters[slot.parameter].name.as_str(), self.joined(parts)?));
        }
        let outputs = self.session.run(inputs).map_err(fault)?;
        let tensors =
            outputs.into_iter().map(|(_, value)| to_host(value)).collect::<Result<_, _>>()?;
        Ok(Forward::Done(Response { layout: self.layout.clone(), tensors }))
    }
}
