//! A model's weights and adapters, in the forms that the kernels read.

use berth_checkpoint::{ModuleId, Norm, Shape};
use tch::{Kind, Tensor};

use super::kernels::{
    lora::{Change, MAX_RANK, Table},
    norm::NormWeights,
};
use crate::{
    Fault,
    layer::Layer,
    lora::LayerAdapter,
    matrix::Matrix,
    options::{Result, TensorOptions},
    weights::Weights,
};

/// Linear layers that take the same rows, as one.
pub struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// Each with its number of outputs.
    pub modules: Vec<(ModuleId, usize)>,
}

impl Linear {
    /// The layers' own weights become views of the joined one, so it takes no more memory.
    pub fn join(weights: &mut Weights, ids: &[ModuleId]) -> Result<Self> {
        let options = weights.options;
        let layers = Vec::from_iter(ids.iter().map(|&id| &weights.layers[id]));
        let modules =
            Vec::from_iter(ids.iter().zip(&layers).map(|(&id, layer)| (id, layer.shape.outputs())));
        let join = |part: &dyn Fn(&Layer) -> Result<Tensor>| -> Result<Tensor> {
            let mut parts = layers.iter().map(|layer| part(layer)).collect::<Result<Vec<_>>>()?;
            Ok(if parts.len() == 1 {
                parts.remove(0).f_contiguous()?
            } else {
                Tensor::f_cat(&parts, 0)?
            })
        };
        let weight = join(&|layer| layer.weight.dense(options))?;
        let has_bias = layers.iter().any(|layer| layer.bias.is_some());
        let bias = has_bias
            .then(|| join(&|layer| or_filled(layer.bias.as_ref(), 0.0, layer, options)))
            .transpose()?;
        let heights = Vec::from_iter(modules.iter().map(|&(_, outputs)| outputs as i64));
        for (&id, view) in ids.iter().zip(weight.f_split_with_sizes(heights, 0)?) {
            weights.layers[id].weight = Matrix::Dense(view);
        }
        Ok(Self { weight, bias, modules })
    }

    pub fn inputs(&self) -> usize {
        self.weight.size()[1] as usize
    }

    pub fn outputs(&self) -> usize {
        self.weight.size()[0] as usize
    }
}

/// A value for each of a layer's outputs.
fn or_filled(
    given: Option<&Tensor>,
    filling: f64,
    layer: &Layer,
    options: TensorOptions,
) -> Result<Tensor> {
    Ok(match given {
        Some(given) => given.f_to_kind(options.kind)?,
        None => {
            Tensor::f_full([layer.shape.outputs() as i64], filling, (options.kind, options.device))?
        }
    })
}

pub fn norm_weights(weights: &Weights, id: ModuleId) -> Result<NormWeights> {
    let layer = &weights.layers[id];
    let Shape::Norm { norm, .. } = layer.shape else {
        return Err(Fault::Rejected("a spec takes another module for a norm".into()));
    };
    let (Norm::Layer(epsilon) | Norm::Rms(epsilon) | Norm::RmsPlusOne(epsilon)) = norm else {
        return Err(Fault::Rejected("they are not implemented for LayerScale".into()));
    };
    let exact = |tensor: &Tensor| tensor.f_to_kind(Kind::Float)?.f_contiguous();
    Ok(NormWeights {
        weight: exact(&layer.weight.dense(weights.options)?)?,
        bias: layer.bias.as_ref().map(exact).transpose()?,
        epsilon,
        is_centred: matches!(norm, Norm::Layer(_)),
    })
}

/// `None` if the kernels cannot apply all that it does to these modules.
pub fn adapter_table(
    weights: &Weights,
    changes: &[Option<LayerAdapter>],
    modules: &[ModuleId],
) -> Result<Option<Table>> {
    let exact = TensorOptions { kind: Kind::Float, ..weights.options };
    let mut entries = Vec::from_iter(changes.iter().map(|_| Change::default()));
    for (id, change) in modules.iter().filter_map(|&id| Some((id, changes[id].as_ref()?))) {
        let layer = &weights.layers[id];
        let rank = change.low_rank.as_ref().map_or(0, |(a, _)| a.size()[0] as usize);
        let is_replaced = change.weight.is_some() || change.rows.is_some();
        if is_replaced || rank > MAX_RANK || !matches!(layer.shape, Shape::Linear { .. }) {
            return Ok(None);
        }
        if let Some((a, b)) = &change.low_rank {
            entries[id].low_rank = Some((a.f_contiguous()?, b.f_contiguous()?));
        }
        if !change.is_low_rank_alone() {
            let gain = or_filled(change.gain.as_ref(), 1.0, layer, exact)?;
            let offset = or_filled(change.offset.as_ref(), 0.0, layer, exact)?;
            // The product has already added the base's bias, which the gain must not scale.
            let bias = or_filled(layer.bias.as_ref(), 0.0, layer, exact)?;
            let offset = offset.f_add(&bias)?.f_sub(&bias.f_mul(&gain)?)?;
            entries[id].affine = Some((gain, offset));
        }
    }
    Table::new(entries, weights.options).map(Some)
}
