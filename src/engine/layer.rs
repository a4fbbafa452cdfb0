//! The three kinds of module that hold weights. Each applies the base to every row, and then each
//! adapter's change to that adapter's own rows.

use tch::{Kind, TchError, Tensor};

use super::{
    kernels::{self, Isa},
    lora::Applied,
    matrix::{self, Form, Matrix, dense_product},
    segments::Segments,
    transfer::{self, floats, floats_mut},
};
use crate::{
    checkpoint::{Activation, ModuleId, Parameters, Shape},
    tensor::HostTensor,
};

pub type Result<T> = std::result::Result<T, TchError>;

/// Where a model's tensors live, and in what type.
#[derive(Clone, Copy)]
pub struct Place {
    pub kind: Kind,
    pub device: tch::Device,
    /// `None` where libtorch does all the work.
    pub isa: Option<Isa>,
}

impl Place {
    pub fn upload(self, tensor: &HostTensor) -> Result<Tensor> {
        let copy =
            transfer::to_torch(&[tensor]).map_err(|fault| TchError::Torch(fault.to_string()))?;
        copy.f_to_device(self.device)?.f_to_kind(self.kind)
    }

    /// A linear layer's weight becomes outputs by inputs, however it was stored.
    pub fn upload_weight(self, tensor: &HostTensor, shape: Shape) -> Result<Tensor> {
        match shape {
            Shape::Linear { is_transposed: true, .. } => {
                self.upload(tensor)?.f_transpose(0, 1)?.f_contiguous()
            }
            _ => self.upload(tensor),
        }
    }

    pub fn indices(self, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
        Tensor::f_from_slice(&values)?.f_to_device(self.device)
    }

    /// A matrix whose values are not yet set.
    pub fn empty(self, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::f_empty([rows as i64, width as i64], (self.kind, self.device))
    }

    pub fn is_cpu_fp32(self) -> bool {
        self.kind == Kind::Float && self.device == tch::Device::Cpu
    }
}

pub struct Layer {
    id: ModuleId,
    place: Place,
    pub shape: Shape,
    pub weight: Matrix,
    pub bias: Option<Tensor>,
}

impl Layer {
    pub fn load(
        id: ModuleId,
        shape: Shape,
        parameters: &Parameters,
        embedding: Option<&Self>,
        form: impl FnOnce(&HostTensor) -> Form,
        place: Place,
    ) -> Result<Self> {
        let weight = match (&parameters.weight, embedding) {
            (Some(weight), _) => Matrix::load(weight, shape, form(weight), place)?,
            (None, Some(embedding)) => embedding.weight.share(),
            (None, None) => return Err(TchError::Torch("a layer is tied to nothing".into())),
        };
        let bias = parameters.bias.as_ref().map(|bias| place.upload(bias)).transpose()?;
        Ok(Self { id, place, shape, weight, bias })
    }

    /// The place of a module that only adapters bring. It takes no memory.
    pub fn absent(id: ModuleId, shape: Shape, place: Place) -> Result<Self> {
        let zero = Tensor::f_zeros([1], (place.kind, place.device))?;
        let sizes: Vec<i64> = shape.of_weight().into_iter().map(|size| size as i64).collect();
        let bias = Some(zero.f_expand([shape.sides().1 as i64], false)?);
        Ok(Self { id, place, shape, weight: Matrix::Dense(zero.f_expand(sizes, false)?), bias })
    }

    pub fn linear(&self, x: &Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        Ok(Self::linear_each(&[self], x, segments)?.remove(0))
    }

    /// Several layers that take the same rows, as one product.
    pub fn linear_each(
        layers: &[&Self],
        x: &Tensor,
        segments: &Segments<'_>,
    ) -> Result<Vec<Tensor>> {
        // An adapter's change comes before the bias.
        let is_changed = |layer: &Self| segments.changing(layer.id).next().is_some();
        let all = layers
            .iter()
            .map(|layer| (&layer.weight, layer.bias.as_ref().filter(|_| !is_changed(layer))));
        let results = matrix::products(x, &Vec::from_iter(all), layers[0].place)?;
        let finish = |(layer, y): (&&Self, Tensor)| {
            if is_changed(layer) { layer.adapt(x, y, segments) } else { Ok(y) }
        };
        layers.iter().zip(results).map(finish).collect()
    }

    /// Where adapters have resized the outputs, each row is filled up with minus infinity.
    fn adapt(&self, x: &Tensor, mut y: Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        let usual = self.shape.sides().1 as i64;
        let widest =
            segments.changing(self.id).map(|(_, change)| change.outputs).fold(usual, i64::max);
        if widest > usual {
            y = y.f_pad([0, widest - usual], "constant", f64::NEG_INFINITY)?;
        }
        let is_added = segments.add_short(self.id, x, &mut y)?;
        for (segment, change) in segments.changing(self.id) {
            if is_added(segment) && change.is_low_rank_alone() {
                continue;
            }
            let (x, mut whole) = (segment.rows_of(x)?, segment.rows_of(&y)?);
            let mut y = whole.f_narrow(1, 0, change.outputs)?;
            if let Some(weight) = &change.weight {
                _ = whole.f_fill_(f64::NEG_INFINITY)?;
                y.f_copy_(&dense_product(&x, weight, self.place)?)?;
            }
            self.adjust(&x, &mut y, change, is_added(segment))?;
        }
        self.bias.iter().try_for_each(|bias| y.f_add_(bias).map(drop))?;
        Ok(y)
    }

    /// The same for rows that have one adapter or none, so that it can have its own number of outputs.
    pub fn linear_alone(&self, x: &Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        let change = segments.changing(self.id).next().map(|(_, change)| change);
        let mut y = match change.and_then(|change| change.weight.as_ref()) {
            Some(weight) => dense_product(x, weight, self.place)?,
            None => matrix::products(x, &[(&self.weight, None)], self.place)?.remove(0),
        };
        change.iter().try_for_each(|change| self.adjust(x, &mut y, change, false))?;
        let fits = y.size2()?.1 as usize == self.shape.sides().1;
        self.bias.iter().filter(|_| fits).try_for_each(|bias| y.f_add_(bias).map(drop))?;
        Ok(y)
    }

    fn adjust(
        &self,
        x: &Tensor,
        y: &mut Tensor,
        change: &Applied,
        has_low_rank: bool,
    ) -> Result<()> {
        if let Some(rows) = &change.rows {
            _ = y.f_index_copy_(1, &rows.indices, &dense_product(x, &rows.values, self.place)?)?;
        }
        if !has_low_rank {
            change.add_low_rank(y, |a| x.f_linear(a, None::<&Tensor>))?;
        }
        change.finish(y)
    }

    pub fn embed(&self, ids: &[usize], segments: &Segments<'_>) -> Result<Tensor> {
        // Ids past the base's table belong to an adapter with a larger one.
        let last = self.shape.sides().0 - 1;
        let y =
            self.weight.rows(&Vec::from_iter(ids.iter().map(|&id| id.min(last))), self.place)?;
        for (segment, change) in segments.changing(self.id) {
            let (own, mut y) = (&ids[segment.rows.clone()], segment.rows_of(&y)?);
            let indices = self.place.indices(own.iter().copied())?;
            if let Some(table) = &change.weight {
                y.f_copy_(&table.f_index_select(0, &indices)?)?;
            }
            if let Some(rows) = &change.rows {
                let found = own
                    .iter()
                    .enumerate()
                    .filter_map(|(row, id)| Some((row, *rows.by_id.get(id)?)));
                let (targets, sources): (Vec<_>, Vec<_>) = found.unzip();
                let values = rows.values.f_index_select(0, &self.place.indices(sources)?)?;
                _ = y.f_index_copy_(0, &self.place.indices(targets)?, &values)?;
            }
            change.add_low_rank(&mut y, |a| a.f_index_select(1, &indices)?.f_transpose(0, 1))?;
            change.finish(&mut y)?;
        }
        Ok(y)
    }

    /// Over the last axis: a layer norm if it has a bias, else an RMS norm.
    pub fn norm(&self, x: &Tensor, epsilon: f64, segments: &Segments<'_>) -> Result<Tensor> {
        let width = [self.shape.sides().0 as i64];
        let apply = |x: &Tensor, weight: &Tensor| match (&self.bias, self.place.isa) {
            (Some(bias), _) => x.f_layer_norm(width, Some(weight), Some(bias), epsilon, false),
            (None, None) => x.f_rms_norm(width, Some(weight), epsilon),
            (None, Some(isa)) => {
                let mut y = x.f_empty_like()?;
                kernels::rms_norm(
                    isa,
                    floats(x)?,
                    floats(weight)?,
                    epsilon as f32,
                    floats_mut(&mut y)?,
                );
                Ok(y)
            }
        };
        let y = apply(x, &self.weight.dense(self.place)?)?;
        for (segment, change) in segments.changing(self.id) {
            let mut y = segment.rows_of(&y)?;
            if let Some(weight) = &change.weight {
                y.f_copy_(&apply(&segment.rows_of(x)?, weight)?)?;
            }
            change.finish(&mut y)?;
        }
        Ok(y)
    }
}

/// In place.
pub fn activate(mut x: Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Identity => Ok(x),
        Activation::Gelu => x.f_gelu_("none"),
        Activation::GeluTanh => x.f_gelu_("tanh"),
        Activation::Relu => x.f_relu_(),
        Activation::Sigmoid => x.f_sigmoid_(),
        Activation::Silu => x.f_silu_(),
        Activation::Tanh => x.f_tanh_(),
    }
}
