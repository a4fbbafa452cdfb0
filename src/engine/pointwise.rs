//! Activations and the soft cap, by libtorch.

use berth_checkpoint::Activation;
use tch::Tensor;

use crate::options::Result;

/// In place.
pub fn activate(mut x: Tensor, activation: Activation) -> Result<Tensor> {
    Ok(match activation {
        Activation::Identity => x,
        Activation::Gelu => x.f_gelu_("none")?,
        Activation::GeluTanh => x.f_gelu_("tanh")?,
        Activation::QuickGelu => {
            let gates = x.f_mul_scalar(Activation::QUICK_GELU_SLOPE)?.f_sigmoid_()?;
            x.f_mul_(&gates)?
        }
        Activation::Relu => x.f_relu_()?,
        Activation::Sigmoid => x.f_sigmoid_()?,
        Activation::Silu => x.f_silu_()?,
        Activation::Tanh => x.f_tanh_()?,
    })
}

pub fn soft_cap(x: &Tensor, cap: f64) -> Result<Tensor> {
    Ok(x.f_div_scalar(cap)?.f_tanh_()?.f_mul_scalar_(cap)?)
}
