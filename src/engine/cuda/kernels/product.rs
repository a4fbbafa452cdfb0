//! A linear layer's product, which is cuBLAS's on a GPU.

use std::sync::Arc;

use tch::Tensor;

use crate::{
    cuda::{
        launcher::Launcher,
        toolkit::{Operation, Toolkit, difference, random},
    },
    options::{Result, TensorOptions},
};

pub struct Product {
    pub launcher: Arc<dyn Launcher>,
}

impl Product {
    /// `y = x · weightᵀ + bias`.
    ///
    /// # Safety
    /// As for [`Launcher::multiply`].
    pub unsafe fn launch(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        y: &Tensor,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launcher.multiply(x, weight, bias, y) }
    }
}

impl Operation for Product {
    type Shape = ();

    const NAME: &str = "the matrix product";

    fn compile(toolkit: &Toolkit, (): ()) -> Result<Self> {
        Ok(Self { launcher: toolkit.launcher.clone() })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        let (x, exact_x) = random(&[5, 64], options)?;
        let (weight, exact_weight) = random(&[48, 64], options)?;
        let (bias, exact_bias) = random(&[48], options)?;
        let (y, _) = random(&[5, 48], options)?;
        // SAFETY: they were just made to fit, and are read below.
        unsafe { self.launch(&x, &weight, Some(&bias), &y) }?;
        difference(&y, &exact_x.f_linear(&exact_weight, Some(&exact_bias))?)
    }
}
