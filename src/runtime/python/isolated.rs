//! berth as its own worker, for a compiled package that a bad index would abort.
//!
//! It loads the package once, and answers from a fork. When that dies, the request gets an error
//! and the next fork takes over, with nothing to load.

use std::{
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
};

use berth_checkpoint::package::{self, Contents};
use berth_core::{
    device::Device,
    error::{Error, Result},
    infer::{Layout, Response},
    memory::Ledger,
    tensor::{Content, TensorSpec},
};
use berth_engine::{Argument, CompiledModule, Fault, Module, Slot, metered};
use bytes::{Buf, Bytes};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::frames::{self, Spec};

/// The first argument that makes berth this worker.
pub const ISOLATED_WORKER: &str = "__run-package";

#[derive(Deserialize)]
struct Setup {
    file: PathBuf,
    threads: usize,
    max_scratch: usize,
}

#[derive(Deserialize)]
struct Batch {
    requests: [Call; 1],
}

#[derive(Deserialize)]
struct Call {
    tensors: Vec<Spec>,
}

struct Channel(UnixStream);

impl Channel {
    fn read(&mut self, length: usize) -> io::Result<Bytes> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes.into())
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Bytes)> {
        let mut lengths = self.read(12)?;
        let header = self.read(lengths.get_u32_le() as usize)?;
        Ok((serde_json::from_slice(&header)?, self.read(lengths.get_u64_le() as usize)?))
    }

    fn send(&mut self, header: &Value, parts: &[Bytes]) -> io::Result<()> {
        self.0.write_all(&frames::start(header, parts))?;
        parts.iter().try_for_each(|part| self.0.write_all(part))
    }

    fn fail(&mut self, status: u16, error: &str) -> io::Result<()> {
        self.send(&json!({"replies": [{"index": 0, "status": status, "error": error}]}), &[])
    }
}

/// Call it while the process has one thread. It ends when the server closes its socket.
pub fn run_isolated() -> io::Result<()> {
    let mut channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (setup, _) = channel.receive::<Setup>()?;
    let mut module = match load(&setup) {
        Ok(module) => module,
        Err(error) => return channel.send(&json!({"error": error.to_string()}), &[]),
    };
    let describe = |TensorSpec { name, datatype, shape }: &TensorSpec| json!({"name": name, "datatype": datatype.name(), "shape": shape});
    let inputs: Value = module.facts().declared.iter().flatten().map(describe).collect();
    channel.send(&json!({"inputs": inputs, "max_rows": module.facts().max_rows}), &[])?;
    while berth_engine::crashes_in_fork(|| _ = serve(&mut channel, &mut module, &setup))? {
        channel
            .fail(400, "its compiled code stopped, as it does at an index that is out of range")?;
    }
    Ok(())
}

fn load(setup: &Setup) -> Result<CompiledModule> {
    let Contents::Compiled(package) = package::inspect(&setup.file)? else {
        return Err(Error::bad_file(&setup.file, "it changed while it was read"));
    };
    Ok(CompiledModule::load(&setup.file, package, Device::Cpu, setup.threads)?)
}

fn serve(channel: &mut Channel, module: &mut CompiledModule, setup: &Setup) -> io::Result<()> {
    let ledger = Ledger::new(0, setup.max_scratch);
    loop {
        let (Batch { requests: [call] }, parts) = channel.receive()?;
        match metered(&ledger, || forward(module, &call, parts)) {
            Ok(response) => {
                let mut parts = Vec::new();
                let tensors = frames::specs(&response.named(), &mut parts);
                let layout = describe(&response.layout);
                let reply =
                    json!({"index": 0, "status": 200, "tensors": tensors, "layout": layout});
                channel.send(&json!({"replies": [reply]}), &parts)?;
            }
            Err(fault) => channel.fail(Error::from(fault.clone()).status(), &fault.to_string())?,
        }
    }
}

fn forward(module: &mut CompiledModule, call: &Call, mut parts: Bytes) -> Result<Response, Fault> {
    let mut inputs = Vec::new();
    for (parameter, spec) in call.tensors.iter().enumerate() {
        let named = spec.take(&mut parts).map_err(|error| Fault::BadInput(error.to_string()))?;
        if let Content::Numbers(tensor) = named.content {
            inputs.push((Slot { parameter, key: String::new() }, tensor));
        }
    }
    let arguments = inputs.iter().map(|(slot, tensor)| Argument { slot, parts: vec![tensor] });
    module.forward(&Vec::from_iter(arguments))?.finish()
}

fn describe(layout: &Layout) -> Value {
    match layout {
        Layout::Nothing => Value::Null,
        Layout::Tensor(index) => json!(index),
        Layout::List(items) => items.iter().map(describe).collect(),
        Layout::Dict(entries) => entries.iter().map(|(key, item)| (key, describe(item))).collect(),
    }
}
