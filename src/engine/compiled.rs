//! An AOTInductor package on one device.

use std::{path::Path, sync::Arc};

use berth_checkpoint::package::{self, Package};
use berth_core::{
    device::Device,
    infer::{Layout, Response},
};
use tch::Tensor;

use crate::{
    Argument, Fault, Forward, Module, ScriptFacts, device, library,
    module::SMALL_CALL,
    shim::{self, Tag},
    transfer,
};

pub struct CompiledModule {
    loaded: shim::Package,
    package: Package,
    facts: ScriptFacts,
    outputs: Arc<Layout>,
    output_count: usize,
    device: Device,
    threads: i32,
}

impl CompiledModule {
    pub fn load(
        path: &Path,
        package: Package,
        device: Device,
        threads: usize,
    ) -> Result<Self, Fault> {
        // The compiled code asks for it by name, and only this binary knows where it is.
        library::open_for_good("libtorch.so").map_err(Fault::Rejected)?;
        let (loaded, nestings) = shim::Package::load(path, &package.name, device.gpu())?;
        let text = |index: usize| nestings.get(index).map_or("", |event| &event.text);
        let cause = "its inputs or outputs are not tensors in tuples, lists and dicts";
        let unreadable = || Fault::Rejected(cause.into());
        let specs = package.specs(text(0)).ok_or_else(unreadable)?;
        let outputs = Arc::new(package::layout(text(1)).ok_or_else(unreadable)?);
        let facts = ScriptFacts::of_export(specs, package.max_rows());
        let output_count = Response { layout: outputs.clone(), tensors: Vec::new() }.names().len();
        Ok(Self { loaded, package, facts, outputs, output_count, device, threads: threads as i32 })
    }

    fn call(&self, arguments: &[Argument<'_>]) -> Result<Forward, Fault> {
        let parts: Vec<_> = arguments.iter().map(|argument| &argument.parts[..]).collect();
        let names = self.facts.parameters.iter().map(|parameter| parameter.name.as_str());
        self.package.check(&parts, names).map_err(Fault::BadInput)?;
        let mut inputs = Vec::new();
        let mut values = 0;
        for (parts, input) in parts.iter().zip(&self.package.inputs) {
            let plain = transfer::send(parts, self.device)?;
            values += plain.numel();
            inputs.push(match &input.odd_strides {
                Some(strides) => {
                    let options = (plain.f_kind()?, plain.device());
                    let mut strided = Tensor::f_empty_strided(plain.size(), strides, options)?;
                    strided.f_copy_(&plain)?;
                    strided
                }
                None => plain,
            });
        }
        let is_small = values.saturating_mul(self.package.weights) < SMALL_CALL;
        shim::berth_use_threads(if is_small { 1 } else { self.threads });
        // SAFETY: `check` has held the inputs to what the package's own source says of them.
        let mut outputs = unsafe { self.loaded.run(&inputs) }?;
        outputs.retain(|event| event.tag == Tag::Tensor);
        if outputs.len() != self.output_count {
            return Err(Fault::Unfit("the model returned something other than tensors".into()));
        }
        Forward::new(self.device, self.outputs.clone(), outputs)
    }
}

impl Module for CompiledModule {
    fn facts(&self) -> &ScriptFacts {
        &self.facts
    }

    fn forward(&mut self, arguments: &[Argument<'_>]) -> Result<Forward, Fault> {
        self.call(arguments).map_err(|fault| device::diagnose(self.device, fault))
    }
}
