//! A causal model that berth has no code for. transformers gives its logits, behind berth's own
//! routes, templates and sampling.

use std::path::Path;

use berth_checkpoint::decoder::is_causal;
use berth_config::ModelSettings;
use berth_core::{
    bad_input,
    error::{Error, Kind, Result},
    tensor::Datatype,
};
use berth_runtime::{Context, Generator, service::Services};

use super::{
    code::{Code, Dialect},
    found::Found,
    placement::Placement,
    python::{WorkerPoolSpec, nor_transformers},
};

/// For an error that says that berth has no code for the model in this folder.
pub fn with_way_out(error: Error, folder: &Path) -> Error {
    let flags = if is_causal(folder) { "--python python3, --pipeline" } else { "--pipeline" };
    error.advise(format!("to run it with transformers, in Python, set {flags} or HF_TASK"))
}

/// Fails for a generator that berth has no code for.
pub fn check_config(folder: &Path) -> Result<()> {
    berth_checkpoint::check_config(folder).map_err(|error| match error.kind {
        Kind::Unimplemented => with_way_out(error, folder),
        _ => error,
    })
}

pub fn code(found: &Found, settings: &ModelSettings, placement: &Placement) -> Result<Code> {
    let unmet = [
        (settings.text.quantization.is_some(), "--quantize"),
        (placement.degree > 1, "--tensor-parallel"),
    ];
    if let Some((_, flag)) = unmet.into_iter().find(|unmet| unmet.0) {
        return Err(bad_input!("{flag} cannot be used with a model that runs in Python"));
    }
    let mut code = Code::built_in(Dialect::CausalLm, &found.file, &found.file);
    let name = |datatype| match datatype {
        Datatype::Bf16 => "bfloat16",
        Datatype::Fp16 => "float16",
        _ => "float32",
    };
    code.options
        .extend(settings.text.dtype.map(|datatype| ("dtype".into(), name(datatype).into())));
    Ok(code)
}

pub async fn load(found: &Found, pool: WorkerPoolSpec, context: Context) -> Result<Services> {
    let reason = pool.instead_of.clone().unwrap_or_else(|| Error::new(Kind::Unimplemented, ""));
    tracing::warn!(
        model = context.name,
        %reason,
        "it takes the slow path: transformers runs it in Python, with no batching"
    );
    let saved =
        tempfile::TempDir::new().map_err(|error| Error::io(&std::env::temp_dir(), error))?;
    let mut launches = pool.launches(&context);
    for launch in &mut launches {
        launch.setup["options"]["tokenizer"] = saved.path().to_string_lossy().into();
    }
    let load = async {
        let generator =
            Generator::load_in_python(&found.file, saved.path(), launches, context).await?;
        generator.probe(None).await?;
        Ok(generator.into_services())
    };
    load.await.map_err(|error| nor_transformers(reason, &error))
}
