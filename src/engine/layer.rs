//! The three kinds of module that hold weights. Each applies the base to every row, and then each
//! adapter's change to that adapter's own rows.

use berth_checkpoint::{ModuleId, Norm, Shape};
use berth_core::tensor::HostTensor;
use tch::{Kind, Tensor};

use crate::{
    Fault,
    lora::LayerAdapter,
    matrix::{Matrix, dense_product},
    options::{Result, TensorOptions},
    segments::Segments,
};

pub struct Layer {
    id: ModuleId,
    options: TensorOptions,
    pub shape: Shape,
    pub weight: Matrix,
    pub bias: Option<Tensor>,
}

impl Layer {
    pub fn new(
        id: ModuleId,
        shape: Shape,
        weight: Matrix,
        bias: Option<&HostTensor>,
        options: TensorOptions,
    ) -> Result<Self> {
        let bias = bias.map(|bias| options.upload(bias)).transpose()?;
        Ok(Self { id, options, shape, weight, bias })
    }

    /// The place of a module that only adapters bring. It takes no memory.
    pub fn absent(id: ModuleId, shape: Shape, options: TensorOptions) -> Result<Self> {
        let zero = Tensor::f_zeros([1], (options.kind, options.device))?;
        let sizes: Vec<i64> = shape.of_weight().into_iter().map(|size| size as i64).collect();
        let bias = Some(zero.f_expand([shape.outputs() as i64], false)?);
        Ok(Self { id, options, shape, weight: Matrix::Dense(zero.f_expand(sizes, false)?), bias })
    }

    pub fn linear(&self, x: &Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        let mut y = self.product(x)?;
        // An adapter's change comes before the bias.
        if segments.changing(self.id).next().is_some() {
            y = self.adapt(x, y, segments)?;
        }
        if let Some(bias) = &self.bias {
            self.add_bias(&mut y, bias, segments)?;
        }
        Ok(y)
    }

    /// The rows of an adapter that has resized the outputs get none.
    fn add_bias(&self, y: &mut Tensor, bias: &Tensor, segments: &Segments<'_>) -> Result<()> {
        let usual = self.shape.outputs() as i64;
        let resized = segments.changing(self.id).filter(|(_, change)| change.outputs != usual);
        let resized = Vec::from_iter(resized);
        if resized.is_empty() {
            _ = y.f_add_(bias)?;
            return Ok(());
        }
        let biases = bias.f_repeat([y.size2()?.0, 1])?;
        for (segment, _) in resized {
            _ = segment.rows_of(&biases)?.f_zero_()?;
        }
        _ = y.f_narrow(1, 0, usual)?.f_add_(&biases)?;
        Ok(())
    }

    fn product(&self, x: &Tensor) -> Result<Tensor> {
        self.weight.multiply(x, self.options)
    }

    /// Where adapters have resized the outputs, each row is filled up with minus infinity.
    fn adapt(&self, x: &Tensor, mut y: Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        let usual = self.shape.outputs() as i64;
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
            let x = segment.rows_of(x)?;
            let mut whole = segment.rows_of(&y)?;
            let mut y = whole.f_narrow(1, 0, change.outputs)?;
            if let Some(weight) = &change.weight {
                _ = whole.f_fill_(f64::NEG_INFINITY)?;
                y.f_copy_(&dense_product(&x, weight, self.options)?)?;
            }
            self.adjust(&x, &mut y, change, is_added(segment))?;
        }
        Ok(y)
    }

    pub fn linear_alone(&self, x: &Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        let change = segments.changing(self.id).next().map(|(_, change)| change);
        let mut y = match change.and_then(|change| change.weight.as_ref()) {
            Some(weight) => dense_product(x, weight, self.options)?,
            None => self.product(x)?,
        };
        if let Some(change) = change {
            self.adjust(x, &mut y, change, false)?;
        }
        let fits = y.size2()?.1 as usize == self.shape.outputs();
        if let Some(bias) = self.bias.as_ref().filter(|_| fits) {
            _ = y.f_add_(bias)?;
        }
        Ok(y)
    }

    fn adjust(
        &self,
        x: &Tensor,
        y: &mut Tensor,
        change: &LayerAdapter,
        has_low_rank: bool,
    ) -> Result<()> {
        if let Some(rows) = &change.rows {
            let replaced = dense_product(x, &rows.values, self.options)?;
            _ = y.f_index_copy_(1, &rows.indices, &replaced)?;
        }
        if let Some((a, b)) = change.low_rank.as_ref().filter(|_| !has_low_rank) {
            _ = y.f_addmm_(&x.f_linear(a, None::<&Tensor>)?, b)?;
        }
        change.finish(y)
    }

    pub fn embed(&self, ids: &Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        // Ids past the base's table belong to an adapter with a larger one, or are token types that
        // the model does not tell apart. Minus one is a failed pick, whose sequence is about to end.
        let last = self.shape.inputs() as i64 - 1;
        let y = self.weight.rows(&ids.f_clamp(0, last)?, self.options)?;
        for (segment, change) in segments.changing(self.id) {
            let ids = segment.rows_of(ids)?;
            let mut y = segment.rows_of(&y)?;
            let last = change.weight.as_ref().map_or(last, |table| table.size()[0] - 1);
            let indices = ids.f_clamp(0, last)?;
            if let Some(table) = &change.weight {
                y.f_copy_(&table.f_index_select(0, &indices)?)?;
            }
            if let Some(rows) = &change.rows {
                let (is_found, sources) =
                    ids.f_unsqueeze(1)?.f_eq_tensor(&rows.indices)?.f_max_dim(1, false)?;
                let values = rows.values.f_index_select(0, &sources)?;
                y.f_copy_(
                    &values
                        .f_to_kind(self.options.kind)?
                        .f_where_self(&is_found.f_unsqueeze(1)?, &y)?,
                )?;
            }
            if let Some((a, b)) = &change.low_rank {
                let shares = a.f_index_select(1, &indices)?.f_transpose(0, 1)?;
                if self.options.is_cpu_fp32() {
                    // A product's order of summing would depend on the number of rows.
                    for rank in 0..b.size2()?.0 {
                        _ = y.f_addcmul_(&shares.f_narrow(1, rank, 1)?, &b.f_get(rank)?)?;
                    }
                } else {
                    _ = y.f_addmm_(&shares, b)?;
                }
            }
            change.finish(&mut y)?;
        }
        Ok(y)
    }

    /// Over the last axis.
    pub fn norm(&self, x: &Tensor, segments: &Segments<'_>) -> Result<Tensor> {
        let y = self.norm_with(x, &self.weight.dense(self.options)?)?;
        for (segment, change) in segments.changing(self.id) {
            let mut y = segment.rows_of(&y)?;
            if let Some(weight) = &change.weight {
                y.f_copy_(&self.norm_with(&segment.rows_of(x)?, weight)?)?;
            }
            change.finish(&mut y)?;
        }
        Ok(y)
    }

    fn norm_with(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let Shape::Norm { width, norm } = self.shape else {
            return Err(Fault::Rejected("a spec takes another module for a norm".into()));
        };
        let width = [width as i64];
        Ok(match norm {
            Norm::Layer(epsilon) => {
                x.f_layer_norm(width, Some(weight), self.bias.as_ref(), epsilon, false)?
            }
            Norm::Scale => x.f_mul(weight)?,
            Norm::Rms(epsilon) => x.f_rms_norm(width, Some(weight), epsilon)?,
            Norm::RmsPlusOne(epsilon) => x
                .f_to_kind(Kind::Float)?
                .f_rms_norm(width, Some(weight), epsilon)?
                .f_to_kind(self.options.kind)?,
        })
    }
}
