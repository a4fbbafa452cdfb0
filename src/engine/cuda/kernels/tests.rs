//! Every kernel, over odd shapes: compiled by NVRTC for each GPU, and run on the CPU against libtorch.

use std::{ffi::CStr, mem::MaybeUninit, sync::Arc};

use berth_checkpoint::{Activation, spec::Window};
use tch::{Kind, Tensor};

use super::{
    activation::{Activate, ActivationShape},
    attention::{AttentionShape, PagedAttention},
    heads::Heads,
    lora::Lora,
    norm::AddNorm,
    rotation::{Rotate, RotationShape},
    sampling::Sample,
};
use crate::{
    cuda::{
        emulator::Emulator,
        launcher::{Function, Graph, Launcher, Work},
        toolkit::{Operation, Toolkit},
    },
    nvidia::nvrtc,
    options::{Result, TensorOptions},
    sampling::{check, libtorch},
};

const KINDS: [Kind; 3] = [Kind::Float, Kind::Half, Kind::BFloat16];
/// Turing to Hopper.
const CAPABILITIES: [u32; 5] = [75, 80, 86, 89, 90];

struct CompilerOnly(u32);

impl Launcher for CompilerOnly {
    fn compile(&self, source: &str, _: &CStr) -> Result<Function> {
        nvrtc::compile(source, self.0).map(|cubin| cubin.len())
    }

    unsafe fn launch(&self, _: Function, _: [u32; 3], _: u32, _: &[MaybeUninit<u8>]) -> Result<()> {
        unreachable!()
    }

    unsafe fn multiply(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: Option<&Tensor>,
        _: &Tensor,
    ) -> Result<()> {
        unreachable!()
    }

    fn capture(&self, _: Work<'_>) -> Result<Graph> {
        unreachable!()
    }
}

fn on_cpu(kind: Kind) -> TensorOptions {
    TensorOptions { kind, device: tch::Device::Cpu }
}

/// Each shape runs in each type. The first, a real model's, is also compiled for each GPU in each
/// type, and the others for one.
fn try_shapes<O: Operation>(shapes: &[O::Shape]) {
    for (index, &shape) in shapes.iter().enumerate() {
        for (turn, kind) in KINDS.into_iter().enumerate() {
            let toolkit = |launcher| Toolkit::on(launcher, on_cpu(kind));
            let outcome = toolkit(Arc::new(Emulator::default())).get::<O>(shape);
            outcome.unwrap_or_else(|fault| panic!("{shape:?} in {kind:?}: {fault}"));
            let one = [CAPABILITIES[(index + turn) % CAPABILITIES.len()]];
            for &capability in if index == 0 { &CAPABILITIES[..] } else { &one } {
                let outcome = O::compile(&toolkit(Arc::new(CompilerOnly(capability))), shape);
                outcome.unwrap_or_else(|fault| {
                    panic!("{shape:?} in {kind:?} for sm_{capability}: {fault}")
                });
            }
        }
    }
}

fn heads(queries: usize, keys: usize, size: usize) -> Heads {
    Heads { queries, keys, size }
}

#[test]
#[ignore = "`make test-cuda-kernels` runs it, with NVRTC"]
fn the_norm() {
    try_shapes::<AddNorm>(&[4096, 7, 1150, 16392]);
}

#[test]
#[ignore = "`make test-cuda-kernels` runs it, with NVRTC"]
fn the_activation() {
    use Activation::*;
    let cases = [
        (Silu, 14336, true),
        (Gelu, 83, false),
        (GeluTanh, 6, true),
        (Relu, 260, false),
        (Tanh, 1, true),
        (Sigmoid, 8, false),
        (Identity, 9, true),
    ];
    try_shapes::<Activate>(&cases.map(|(activation, width, is_gated)| ActivationShape {
        activation,
        width,
        is_gated,
    }));
}

#[test]
#[ignore = "`make test-cuda-kernels` runs it, with NVRTC"]
fn the_rotation() {
    let cases = [
        (heads(32, 8, 128), 64),
        (heads(3, 1, 10), 3),
        (heads(5, 5, 7), 0),
        (heads(2, 1, 256), 128),
    ];
    try_shapes::<Rotate>(&cases.map(|(heads, pairs)| RotationShape { heads, pairs }));
}

#[test]
#[ignore = "`make test-cuda-kernels` runs it, with NVRTC"]
fn paged_attention() {
    let cases = [
        (heads(32, 8, 128), None, None),
        (heads(14, 2, 64), Some(37), None),
        (heads(3, 3, 96), None, Some(2.0)),
        (heads(5, 1, 256), Some(1), None),
        (heads(6, 2, 7), Some(100), Some(50.0)),
    ];
    try_shapes::<PagedAttention>(&cases.map(|(heads, window, soft_cap)| AttentionShape {
        heads,
        window: Window::sliding(window),
        scale: (heads.size as f64).powf(-0.5),
        soft_cap,
    }));
}

#[test]
#[ignore = "`make test-cuda-kernels` runs it, with NVRTC"]
fn lora() {
    try_shapes::<Lora>(&[8, 1, 2]);
}

#[test]
#[ignore = "`make test-cuda-kernels` runs it, with NVRTC"]
fn sampling() {
    try_shapes::<Sample>(&[8200, 5, 1001]);
}

#[test]
fn libtorch_samples_as_the_host_does() {
    for (kind, width) in KINDS.into_iter().zip([5, 1001, 50_257]) {
        let options = on_cpu(kind);
        let error = check::error(
            |logits, picks, _| libtorch::pick(logits, picks, options),
            width,
            false,
            options,
        );
        assert!(error.unwrap() < 1e-4, "{kind:?}");
    }
}
