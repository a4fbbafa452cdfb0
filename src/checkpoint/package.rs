//! What a `.pt2` file holds. Compiled code reads wherever its inputs' shapes send it, and only the
//! C++ source that comes with it says which shapes are allowed.

use std::{collections::BTreeMap, fs::File, io::Read, ops::RangeInclusive, path::Path};

use berth_core::{
    error::{Error, Result},
    infer::Layout,
    tensor::{Datatype, HostTensor, MAX_RANK, TensorSpec},
};
use onig::Regex;
use serde_json::Value;

const COMPILED: &str = "data/aotinductor/";
const MAX_SOURCE: u64 = 256 << 20;
const DATATYPES: [(&str, Datatype); 10] = [
    ("Bool", Datatype::Bool),
    ("Byte", Datatype::Uint8),
    ("Char", Datatype::Int8),
    ("Short", Datatype::Int16),
    ("Int", Datatype::Int32),
    ("Long", Datatype::Int64),
    ("Half", Datatype::Fp16),
    ("BFloat16", Datatype::Bf16),
    ("Float", Datatype::Fp32),
    ("Double", Datatype::Fp64),
];

pub enum Contents {
    /// Or anything else, of which loading it says more.
    Script,
    /// From `torch.export.save`.
    Exported,
    Compiled(Package),
    Onnx,
}

/// From AOTInductor.
#[derive(Clone)]
pub struct Package {
    pub name: String,
    pub is_for_gpu: bool,
    pub inputs: Vec<Input>,
    /// About how many it has.
    pub weights: usize,
    /// Whether a bad input, such as an index that is out of range, would abort its process.
    pub can_abort: bool,
}

#[derive(Clone)]
pub struct Input {
    datatype: Datatype,
    sizes: Vec<RangeInclusive<usize>>,
    /// The axes whose sizes the code reads. It takes any other dynamic one to be as long as one of those.
    read_axes: Vec<usize>,
    /// Where it was compiled for another order in memory, such as channels last.
    pub odd_strides: Option<Vec<i64>>,
}

pub fn is_onnx(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

pub fn inspect(path: &Path) -> Result<Contents> {
    if is_onnx(path) {
        return Ok(Contents::Onnx);
    }
    let Some(mut archive) = File::open(path).ok().and_then(|file| zip::ZipArchive::new(file).ok())
    else {
        return Ok(Contents::Script);
    };
    let names: Vec<String> = (0..archive.len())
        .filter_map(|index| Some(archive.by_index_raw(index).ok()?.name().ok()?.to_string()))
        .collect();
    let is_library = |name: &&String| name.contains(COMPILED) && name.ends_with(".so");
    let Some(library) = names.iter().find(is_library) else {
        let is_exported = names.iter().any(|name| {
            name.ends_with("/archive_format") || name.ends_with("serialized_exported_program.json")
        });
        return Ok(if is_exported { Contents::Exported } else { Contents::Script });
    };
    let folder = library.rsplit_once('/').map_or("", |(folder, _)| folder);
    if names.iter().filter(is_library).any(|name| !name.starts_with(folder)) {
        return Err(Error::bad_file(path, "it holds several models; package each by itself"));
    }
    let mut read = |ending: &str| {
        let mut text = String::new();
        for name in names.iter().filter(|name| name.starts_with(folder) && name.ends_with(ending)) {
            let entry = archive.by_name(name).map_err(|error| Error::bad_file(path, error))?;
            let outcome = entry.take(MAX_SOURCE).read_to_string(&mut text);
            outcome.map_err(|error| Error::io(path, error))?;
        }
        Ok::<_, Error>(text)
    };
    let wrapper = read("wrapper.cpp")?;
    let kernels = read("kernel.cpp")?;
    let metadata: Value = serde_json::from_str(&read("wrapper_metadata.json")?).unwrap_or_default();
    check_processor(&metadata).map_err(|cause| {
        Error::bad_file(path, cause).advise("compile it on this kind of machine")
    })?;
    let inputs = read_inputs(&wrapper).ok_or_else(|| {
        Error::bad_file(path, "its source does not say which inputs it takes")
            .advise("package it with torch._inductor.aoti_compile_and_package, from tensors with plain strides")
    })?;
    Ok(Contents::Compiled(Package {
        name: folder.rsplit('/').next().unwrap_or_default().to_owned(),
        is_for_gpu: metadata["AOTI_DEVICE_KEY"] == "cuda",
        inputs,
        weights: path.metadata().map_or(0, |about| about.len() as usize / 4),
        can_abort: can_abort(&kernels),
    }))
}

/// Code for instructions that the processor lacks would end the process.
fn check_processor(metadata: &Value) -> Result<(), String> {
    let machine = metadata["AOTI_MACHINE"].as_str();
    let wanted = metadata["AOTI_CPU_ISA"].as_str().unwrap_or_default();
    if let Some(machine) = machine.filter(|machine| *machine != std::env::consts::ARCH) {
        return Err(format!("it was compiled for {machine}"));
    }
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    for (name, flag) in [("AVX512", "avx512f"), ("AMX", "amx_tile"), ("AVX2", "avx2")] {
        if wanted.contains(name) && cpu.contains("flags") && !cpu.contains(flag) {
            return Err(format!("it was compiled for {wanted}, which this processor lacks"));
        }
    }
    Ok(())
}

fn captures(pattern: &str, text: &str) -> Vec<Vec<String>> {
    let Ok(regex) = Regex::new(pattern) else { return Vec::new() };
    regex
        .captures_iter(text)
        .map(|found| found.iter().skip(1).map(|part| part.unwrap_or_default().to_owned()).collect())
        .collect()
}

/// An exception cannot leave a parallel region.
fn can_abort(kernels: &str) -> bool {
    let mut kernels = kernels.split("extern \"C\"");
    kernels.any(|kernel| kernel.contains("#pragma omp parallel") && kernel.contains("TORCH_CHECK"))
}

/// From the checks that the source has for each input, which its own code skips.
fn read_inputs(source: &str) -> Option<Vec<Input>> {
    let names = captures(r#"inputs_info_\[\d+\]\.name = "(\w+)""#, source).concat();
    let inputs = names.iter().enumerate().map(|(index, name)| read_input(source, index, name));
    inputs.collect::<Option<Vec<_>>>().filter(|inputs| !inputs.is_empty())
}

fn read_input(source: &str, index: usize, name: &str) -> Option<Input> {
    let start = source.find(&format!("void check_input_{index}("))?;
    let checks = &source[start..start + source[start..].find("\n}")?];
    let datatype = captures(r"\(at::k(\w+)\)", checks).pop()?;
    let datatype = DATATYPES.iter().find(|(name, _)| *name == datatype[0])?.1;
    let by_axis = |words: &str| -> Option<BTreeMap<usize, usize>> {
        let pairs = captures(&format!(r#"{words} at (\d+), "\s*<< "expected[^"\d]*(\d+)"#), checks);
        pairs.iter().map(|pair| Some((pair[0].parse().ok()?, pair[1].parse().ok()?))).collect()
    };
    let fixed = by_axis("unmatched dim value")?;
    let strides = by_axis("unmatched stride value")?;
    let least = by_axis("too small")?;
    let most = by_axis("too large")?;
    let read_axes = captures(&format!(r"int64_t [su]\d+ = {name}_size\[(\d+)\]"), source);
    let read_axes: Vec<usize> = read_axes.iter().filter_map(|axis| axis[0].parse().ok()).collect();
    let axes = [&fixed, &strides, &least, &most].into_iter().flat_map(BTreeMap::keys);
    let rank = axes.chain(&read_axes).max().map_or(0, |last| last.saturating_add(1));
    let size = |axis: usize| {
        // The compiler assumes at least 2, and PyTorch itself then runs it with 1.
        let least = least.get(&axis).copied().filter(|&least| least > 2).unwrap_or(1);
        let most = most.get(&axis).copied().unwrap_or(usize::MAX);
        fixed.get(&axis).map_or(least..=most, |&size| size..=size)
    };
    let sizes: Vec<_> = (rank <= MAX_RANK).then(|| (0..rank).map(size).collect())?;
    let plain = |axis: usize| {
        (axis + 1..rank)
            .try_fold(1_usize, |product, later| product.checked_mul(*fixed.get(&later)?))
    };
    let mut odd_strides = None;
    if strides.iter().any(|(&axis, &by)| fixed.get(&axis) != Some(&1) && plain(axis) != Some(by)) {
        let all = (0..rank).map(|axis| strides.get(&axis).map(|&stride| stride as i64));
        odd_strides = Some(all.collect::<Option<Vec<_>>>()?);
    }
    Some(Input { datatype, sizes, read_axes, odd_strides })
}

/// The nesting in one of PyTorch's serialised tree specs.
pub fn layout(spec: &str) -> Option<Layout> {
    fn read(node: &Value, count: &mut usize) -> Option<Layout> {
        if node["type"].is_null() {
            *count += 1;
            return Some(Layout::Tensor(*count - 1));
        }
        let children = node["children_spec"].as_array()?;
        let items = children.iter().map(|child| read(child, count)).collect::<Option<Vec<_>>>()?;
        let context = node["context"].as_str().unwrap_or_default();
        let keys = serde_json::from_str::<Vec<String>>(context).ok();
        Some(match keys.filter(|keys| keys.len() == items.len()) {
            Some(keys) => Layout::Dict(keys.into_iter().zip(items).collect()),
            None => Layout::List(items),
        })
    }
    read(serde_json::from_str::<Value>(spec).ok()?.get(1)?, &mut 0)
}

impl Package {
    /// An input is named after its keyword or its key. The package has lost any other name.
    pub fn specs(&self, nesting: &str) -> Option<Vec<TensorSpec>> {
        fn name_all(layout: &Layout, key: Option<&str>, names: &mut Vec<String>) {
            match layout {
                Layout::List(items) => items.iter().for_each(|item| name_all(item, None, names)),
                Layout::Dict(entries) => {
                    entries.iter().for_each(|(key, item)| name_all(item, Some(key), names))
                }
                _ => {
                    let key = key.filter(|key| !names.iter().any(|name| name == key));
                    names.push(key.map_or(format!("input_{}", names.len()), str::to_owned));
                }
            }
        }
        let mut names = Vec::new();
        name_all(&layout(nesting)?, None, &mut names);
        let spec = |(name, input): (String, &Input)| {
            let shape = input
                .sizes
                .iter()
                .map(|size| if size.start() == size.end() { *size.start() as i64 } else { -1 });
            TensorSpec { name, datatype: input.datatype, shape: shape.collect() }
        };
        (names.len() == self.inputs.len())
            .then(|| names.into_iter().zip(&self.inputs).map(spec).collect())
    }

    pub fn max_rows(&self) -> Option<usize> {
        self.inputs.iter().filter_map(|input| input.sizes.first()).map(|rows| *rows.end()).min()
    }

    /// Each input is given as the parts of a batch.
    pub fn check<'a>(
        &self,
        given: &[&[&HostTensor]],
        names: impl Iterator<Item = &'a str>,
    ) -> Result<(), String> {
        let shapes: Option<Vec<_>> =
            given.iter().map(|parts| HostTensor::joined_shape(parts)).collect();
        let shapes = shapes.filter(|shapes| shapes.len() == self.inputs.len());
        let shapes = shapes.ok_or("an input is missing")?;
        let all = || self.inputs.iter().zip(&shapes);
        let read: Vec<_> = all()
            .flat_map(|(input, shape)| {
                input.read_axes.iter().map(|&axis| (axis, &input.sizes[axis], shape.get(axis)))
            })
            .collect();
        for (((input, shape), parts), name) in all().zip(given).zip(names) {
            let rank = input.sizes.len();
            if parts[0].datatype() != input.datatype || shape.len() != rank {
                return Err(format!("input {name} must be {} with {rank} axes", input.datatype));
            }
            for (axis, (size, allowed)) in shape.iter().zip(&input.sizes).enumerate() {
                if !allowed.contains(size) {
                    return Err(format!(
                        "input {name} has {size} along axis {axis}, and the model was compiled for {} to {}",
                        allowed.start(),
                        allowed.end()
                    ));
                }
                let twins = || read.iter().filter(|(_, range, _)| *range == allowed);
                let is_axis_read = twins().any(|(other, ..)| *other == axis);
                let has_twin = twins().any(|&(other, _, length)| {
                    (other == axis || !is_axis_read) && length == Some(size)
                });
                if allowed.start() != allowed.end() && !has_twin {
                    return Err(format!(
                        "input {name} has {size} along axis {axis}, which must match the other inputs"
                    ));
                }
            }
        }
        Ok(())
    }
}
