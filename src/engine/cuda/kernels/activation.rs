//! An MLP's activation, with its gate.

use berth_checkpoint::Activation;
use tch::Tensor;

use crate::{
    cuda::toolkit::{Address, Kernel, Operation, Source, Toolkit, address, difference, random},
    options::{Result, TensorOptions},
    pointwise::activate,
};

#[repr(C)]
struct Arguments {
    input: Address,
    output: Address,
    rows: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct ActivationShape {
    pub activation: Activation,
    /// Of the output.
    pub width: usize,
    pub is_gated: bool,
}

pub struct Activate {
    kernel: Kernel<Arguments>,
    pub shape: ActivationShape,
}

impl Activate {
    /// # Safety
    /// Both are contiguous, have the same number of rows of its shape, and outlive the launch.
    pub unsafe fn launch(&self, input: &Tensor, output: &Tensor) -> Result<()> {
        let rows = output.numel() / self.shape.width;
        let arguments = Arguments { input: address(input), output: address(output), rows };
        let blocks = output.numel().div_ceil(self.kernel.threads * self.kernel.vector);
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch([blocks, 1, 1], &arguments) }
    }
}

impl Operation for Activate {
    type Shape = ActivationShape;

    const NAME: &str = "the activation";

    fn compile(toolkit: &Toolkit, shape: ActivationShape) -> Result<Self> {
        let function = match shape.activation {
            Activation::Identity => "identity",
            Activation::Gelu => "gelu",
            Activation::GeluTanh => "gelu_tanh",
            Activation::Relu => "relu",
            Activation::QuickGelu => "quick_gelu",
            Activation::Sigmoid => "sigmoid",
            Activation::Silu => "silu",
            Activation::Tanh => "tanhf",
        };
        let kernel = toolkit.compile(Source {
            name: c"activate",
            files: &[include_str!("activation.cu")],
            threads: 256,
            vector: toolkit.vector([shape.width]),
            constants: &[
                ("ACTIVATION", &function),
                ("WIDTH", &shape.width),
                ("IS_GATED", &shape.is_gated),
            ],
        })?;
        Ok(Self { kernel, shape })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        let ActivationShape { activation, width, is_gated } = self.shape;
        let (input, exact) = random(&[5, 1 + usize::from(is_gated), width], options)?;
        let (output, _) = random(&[5, width], options)?;
        // SAFETY: they were just made to fit, and are read below.
        unsafe { self.launch(&input, &output) }?;

        let mut wanted = activate(exact.f_select(1, 0)?, activation)?;
        if is_gated {
            wanted = wanted.f_mul(&exact.f_select(1, 1)?)?;
        }
        difference(&output, &wanted)
    }
}
