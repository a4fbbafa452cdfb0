//! The functions between a model's layers.

use berth_core::error::Result;

use crate::json_file::JsonFile;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Identity,
    Gelu,
    GeluTanh,
    /// CLIP's: `x * sigmoid(1.702 * x)`.
    QuickGelu,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
}

impl Activation {
    pub const QUICK_GELU_SLOPE: f64 = 1.702;

    /// By transformers' name for it, or by the path of its class in PyTorch.
    pub(super) fn read(config: &JsonFile, key: &str, default: Self) -> Result<Self> {
        let Some(name) = config.get::<String>(key)? else { return Ok(default) };
        let class = name.strip_prefix("torch.nn.").and_then(|path| path.rsplit('.').next());
        match class.unwrap_or(&name).to_lowercase().as_str() {
            "identity" | "linear" => Ok(Self::Identity),
            "gelu" => Ok(Self::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Self::GeluTanh),
            "quick_gelu" => Ok(Self::QuickGelu),
            "relu" => Ok(Self::Relu),
            "sigmoid" => Ok(Self::Sigmoid),
            "silu" | "swish" => Ok(Self::Silu),
            "tanh" => Ok(Self::Tanh),
            _ => Err(config
                .lack(format_args!("{key} = {name} is not implemented"))
                .advise("berth has silu, gelu, gelu_new, quick_gelu, relu, tanh and sigmoid")),
        }
    }
}
