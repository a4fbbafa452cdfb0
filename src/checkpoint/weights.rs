//! Weight files as named host tensors, which are views of the files' own bytes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use berth_core::{
    error::{Error, Result},
    tensor::{Datatype, HostTensor},
    units::Size,
};
use bytes::Bytes;
use safetensors::{Dtype, SafeTensors};

use crate::{
    json_file::{self, JsonFile},
    mapping::map_file,
    pickle,
};

/// In order of preference.
const CHECKPOINT_FILES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

/// The file that makes a folder an adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";

pub fn holds_checkpoint(folder: &Path) -> bool {
    CHECKPOINT_FILES.iter().any(|name| folder.join(name).exists())
}

pub struct Tensors {
    pub path: PathBuf,
    pub by_name: BTreeMap<String, HostTensor>,
}

impl Tensors {
    pub fn map_checkpoint(folder: &Path) -> Result<Self> {
        let mut candidates = CHECKPOINT_FILES.into_iter().map(|name| folder.join(name));
        let path = candidates.find(|path| path.exists());
        let path = path.unwrap_or_else(|| folder.join(CHECKPOINT_FILES[0]));
        let mut files = BTreeSet::from([path.clone()]);
        if path.extension().is_some_and(|extension| extension == "json") {
            let index = JsonFile::read(&path)?;
            let shards: BTreeMap<String, String> = index.required("weight_map")?;
            if let Some(shard) = shards.values().find(|shard| shard.contains('/')) {
                return Err(index.refuse(format_args!("the shard {shard} is in another folder")));
            }
            files = shards.into_values().map(|shard| folder.join(shard)).collect();
        }
        let mut by_name = BTreeMap::new();
        for file in files {
            let bytes = map_file(&file).map_err(|error| Error::io(&file, error))?;
            by_name.extend(Self::parse(file, &bytes)?.by_name);
        }
        Ok(Self { path, by_name })
    }

    /// Copies the file, for one that may be rewritten at any time.
    pub fn read(path: PathBuf, limit: Size) -> Result<Self> {
        let bytes = json_file::read_up_to(&path, limit)?;
        Self::parse(path, &bytes.into())
    }

    /// Those of the first tensor whose name starts so.
    pub(crate) fn rows_of(&self, start: &str) -> Option<usize> {
        let (name, tensor) = self.by_name.range(start.to_owned()..).next()?;
        tensor.rows().filter(|_| name.starts_with(start))
    }

    pub(crate) fn has_any(&self, start: &str) -> bool {
        self.rows_of(start).is_some()
    }

    fn parse(path: PathBuf, bytes: &Bytes) -> Result<Self> {
        refuse_pointer(&path, bytes)?;
        let is_pickle = path.extension().is_some_and(|extension| extension == "bin");
        let by_name = if is_pickle { pickle::read_state_dict(bytes) } else { safetensors(bytes) };
        Ok(Self { by_name: by_name.map_err(|cause| Error::bad_file(&path, cause))?, path })
    }
}

pub(crate) fn refuse_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::bad_file(path, "this is a Git LFS pointer").advise("run git lfs pull"));
    }
    Ok(())
}

fn safetensors(bytes: &Bytes) -> Result<BTreeMap<String, HostTensor>, String> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| format!("it is damaged or cut short ({error}); fetch it again"))?;
    let mut tensors = BTreeMap::new();
    for (name, view) in file.iter() {
        let datatype = match view.dtype() {
            Dtype::F32 => Datatype::Fp32,
            Dtype::F16 => Datatype::Fp16,
            Dtype::BF16 => Datatype::Bf16,
            Dtype::F64 => Datatype::Fp64,
            Dtype::BOOL | Dtype::U8 | Dtype::F8_E4M3 => Datatype::Uint8,
            Dtype::I8 => Datatype::Int8,
            Dtype::I32 => Datatype::Int32,
            Dtype::I64 => Datatype::Int64,
            other => {
                return Err(format!("{name} is {other:?}, which is not implemented"));
            }
        };
        let tensor = HostTensor::new(datatype, view.shape().to_vec(), bytes.slice_ref(view.data()));
        tensors.insert(name.to_owned(), tensor.map_err(|error| format!("{name}: {error}"))?);
    }
    Ok(tensors)
}
