//! The residual's sum and the norm after it.

use tch::Tensor;

use crate::{
    cuda::toolkit::{
        Address, Kernel, Operation, Source, Toolkit, address, difference, optional_address, random,
    },
    options::{Result, TensorOptions},
};

#[repr(C)]
struct Arguments {
    stream: Address,
    branch: Address,
    output: Address,
    weight: Address,
    bias: Address,
    epsilon: f32,
    is_centred: i32,
}

/// Both tensors are in FP32.
pub struct NormWeights {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f64,
    /// LayerNorm, and not RMSNorm.
    pub is_centred: bool,
}

pub struct AddNorm {
    kernel: Kernel<Arguments>,
    width: usize,
}

impl AddNorm {
    /// Adds `branch` to `stream`, and writes the sum's norm to the tensor beside the weights.
    ///
    /// # Safety
    /// All are contiguous rows of its width, as many as the stream has, and outlive the launch.
    pub unsafe fn launch(
        &self,
        stream: &Tensor,
        branch: Option<&Tensor>,
        norm: Option<(&NormWeights, &Tensor)>,
    ) -> Result<()> {
        let weights = norm.map(|(weights, _)| weights);
        let arguments = Arguments {
            stream: address(stream),
            branch: optional_address(branch),
            output: optional_address(norm.map(|(_, output)| output)),
            weight: optional_address(weights.map(|norm| &norm.weight)),
            bias: optional_address(weights.and_then(|norm| norm.bias.as_ref())),
            epsilon: weights.map_or(0.0, |norm| norm.epsilon as f32),
            is_centred: weights.is_some_and(|norm| norm.is_centred).into(),
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch([stream.numel() / self.width, 1, 1], &arguments) }
    }
}

impl Operation for AddNorm {
    /// A row's width.
    type Shape = usize;

    const NAME: &str = "the norm";

    fn compile(toolkit: &Toolkit, width: usize) -> Result<Self> {
        let vector = toolkit.vector([width]);
        let kernel = toolkit.compile(Source {
            name: c"add_and_norm",
            files: &[include_str!("norm.cu")],
            threads: (width / vector).next_multiple_of(32).min(512),
            vector,
            constants: &[("WIDTH", &width)],
        })?;
        Ok(Self { kernel, width })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        let shape = [self.width as i64];
        let mut worst = 0_f64;
        for is_centred in [false, true] {
            let (stream, exact_stream) = random(&[3, self.width], options)?;
            let (branch, exact_branch) = random(&[3, self.width], options)?;
            let (output, _) = random(&[3, self.width], options)?;
            let (_, weight) = random(&[self.width], options)?;
            let bias = is_centred.then_some(random(&[self.width], options)?.1);
            let norm = NormWeights { weight, bias, epsilon: 0.1, is_centred };
            // SAFETY: they were just made to fit, and are read below.
            unsafe { self.launch(&stream, Some(&branch), Some((&norm, &output))) }?;

            let sum = exact_stream.f_add(&exact_branch)?;
            let wanted = if is_centred {
                sum.f_layer_norm(
                    shape,
                    Some(&norm.weight),
                    norm.bias.as_ref(),
                    norm.epsilon,
                    false,
                )?
            } else {
                sum.f_rms_norm(shape, Some(&norm.weight), norm.epsilon)?
            };
            worst = worst.max(difference(&stream, &sum)?).max(difference(&output, &wanted)?);
        }
        Ok(worst)
    }
}
