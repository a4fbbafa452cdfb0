//! Shares each device's memory among its decoders, before any is loaded.

use std::collections::HashMap;

use super::load::Planned;
use crate::{
    config::{Device, Size},
    engine,
    error::{Failure, listed},
    handler::Allowance,
    tensor::Datatype,
};

/// libtorch and the server on a CPU; libraries' workspaces on a GPU.
const CPU_OVERHEAD: u64 = 160 << 20;
const GPU_OVERHEAD: u64 = 512 << 20;
/// The rest of the spare memory is for activations and for requests in flight.
const PLANNED_PERCENT: u64 = 80;

pub struct Share {
    pub allowance: Allowance,
    pub adapters: Size,
}

/// One for each model, and `None` for TorchScript.
pub fn share_out(
    models: &[Planned],
    memory_limit: Option<Size>,
) -> Result<Vec<Option<Share>>, Failure> {
    let mut spare_by_device = HashMap::new();
    let mut shares = Vec::new();
    for model in models {
        if model.checkpoint.is_none() {
            shares.push(None);
            continue;
        }
        let device = model.context.device;
        let neighbours: Vec<_> =
            models.iter().filter(|other| other.context.device == device).collect();
        let spare = match spare_by_device.get(&device) {
            Some(&spare) => spare,
            None => spare_memory(&neighbours, device, memory_limit)?,
        };
        spare_by_device.insert(device, spare);
        let decoders = neighbours.iter().filter(|other| other.checkpoint.is_some()).count() as u64;
        let (own, settings) = (spare / decoders / 100 * PLANNED_PERCENT, &model.context.settings);
        let kv_cache = settings.text.kv_cache_size;
        let adapters = settings.adapters.memory.unwrap_or(Size(own / 4));
        let rest = own - if settings.adapters.memory.is_some() { 0 } else { adapters.0 };
        let allowance =
            Allowance { datatype: datatype(model), kv_cache: kv_cache.unwrap_or(Size(rest)) };
        shares.push(Some(Share { allowance, adapters }));
    }
    Ok(shares)
}

fn datatype(model: &Planned) -> Datatype {
    let saved = model.checkpoint.as_ref().and_then(|checkpoint| checkpoint.architecture.half);
    let usual = saved.filter(|_| model.context.device != Device::Cpu).unwrap_or(Datatype::Fp32);
    model.context.settings.text.dtype.unwrap_or(usual)
}

/// What is left after the weights, and after the sizes that were set by name.
fn spare_memory(
    models: &[&Planned],
    device: Device,
    memory_limit: Option<Size>,
) -> Result<u64, Failure> {
    let (mut weights, mut promised) = (0, 0_u64);
    for model in models {
        let (Some(checkpoint), settings) = (&model.checkpoint, &model.context.settings) else {
            weights += model.found.file.metadata().map_or(0, |about| about.len());
            continue;
        };
        weights += (checkpoint.weight_count() * datatype(model).size()) as u64;
        let sizes = [settings.text.kv_cache_size, settings.adapters.memory].into_iter().flatten();
        promised = sizes.fold(promised, |sum, size| sum.saturating_add(size.0));
    }
    let (available, overhead) = match device {
        Device::Cpu => (memory_limit.map(|limit| limit.0).or_else(host_memory), CPU_OVERHEAD),
        Device::Cuda(index) => (engine::free_gpu_memory(index), GPU_OVERHEAD),
    };
    let unknown = || {
        Failure::new(format!("cannot tell how much memory {device} has")).line("set --memory-limit")
    };
    let available = available.ok_or_else(unknown)?;
    let needed = promised.saturating_add(weights + overhead);
    available.checked_sub(needed).ok_or_else(|| {
        let mut options = vec!["use a device with more memory, or a smaller model"];
        options.extend(
            models
                .iter()
                .any(|model| datatype(model) == Datatype::Fp32)
                .then_some("halve the weights with --dtype bf16"),
        );
        options.extend((promised > 0).then_some("lower --kv-cache-size or --adapter-memory"));
        options.extend(
            (device == Device::Cpu && memory_limit.is_some()).then_some("raise --memory-limit"),
        );
        let names = listed(models.iter().map(|model| format!("{:?}", model.context.name)));
        Failure::new(format!(
            "{device} has {}, but serving {names} needs {}",
            Size(available),
            Size(needed)
        ))
        .line(format!("of that, the weights take {}", Size(weights)))
        .line(options.join("; or "))
    })
}

/// The machine's memory, or the container's limit if that is less.
fn host_memory() -> Option<u64> {
    let read = |path| std::fs::read_to_string(path).ok();
    let machine = read("/proc/meminfo")
        .and_then(|all| Some(all.split_whitespace().nth(1)?.parse::<u64>().ok()? << 10));
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    limits.into_iter().filter_map(|path| read(path)?.trim().parse().ok()).chain(machine).min()
}
