//! A branch's two products. Between them each row is visited once: for the adapter, the bias, what
//! the branch does to it, and the next product's rounding.

use berth_checkpoint::{
    ModuleId, Projection,
    spec::{Clamp, MlpSpec},
};
use berth_kernels::{self as kernels, Packed, spread_rows};

use super::{model::Model, runs::Runs, widths::ProductWidths};

/// The most modules of a projection.
const MOST_MODULES: usize = 4;

pub struct Products<'a> {
    pub model: &'a Model,
    pub runs: &'a Runs<'a>,
    /// What the first takes.
    pub normed: &'a mut [f32],
    /// What the second takes.
    pub inner: &'a mut [f32],
    /// Either of those, as the next product wants it.
    pub encoded: &'a mut [f32],
    /// What the last product gave.
    pub results: &'a mut [f32],
}

impl<'a> Products<'a> {
    /// It takes its buffers from the start of `scratch`.
    pub fn new<'s: 'a>(
        model: &'a Model,
        runs: &'a Runs<'a>,
        widths: ProductWidths,
        scratch: &mut &'s mut [f32],
    ) -> Self {
        let take = |width| scratch.split_off_mut(..width * runs.rows()).unwrap_or_default();
        let [normed, inner, encoded, results] = widths.0.map(take);
        Self { model, runs, normed, inner, encoded, results }
    }

    /// The first product, with its parts side by side. `then` is given each run's index and
    /// finished results, and its rows of the two buffers that `output` will multiply.
    pub fn begin(
        &mut self,
        input: &Projection,
        output: Option<&Packed>,
        then: &(dyn Fn(usize, [&mut [f32]; 3]) + Sync),
    ) {
        let Self { model, runs, .. } = *self;
        let hidden = model.packed(input.modules[0]).inputs;
        let matrices: [_; MOST_MODULES] = std::array::from_fn(|index| {
            model.packed(input.modules[index.min(input.modules.len() - 1)])
        });
        let matrices = &matrices[..input.modules.len()];
        let width = matrices.iter().map(|matrix| matrix.outputs).sum();
        let normed = &mut self.normed[..runs.rows() * hidden];
        kernels::multiply(matrices, normed, self.encoded, self.results, width);
        let buffers = [
            (normed, hidden),
            (self.results, width),
            (self.inner, output.map_or(0, |output| output.inputs)),
            (self.encoded, output.map_or(0, Packed::encoded_width)),
        ];
        spread_rows(&runs.bounds, buffers, &|run, [normed, results, inner, encoded]| {
            let mut start = 0;
            for (&module, matrix) in input.modules.iter().zip(matrices) {
                let change = runs.change(run, module);
                model.layers[module].finish(change, normed, &mut results[start..], width);
                start += matrix.outputs;
            }
            then(run, [results, inner, encoded]);
        });
    }

    /// The last product, without its adapter and its bias.
    pub fn end(&mut self, module: ModuleId) {
        let matrix @ &Packed { inputs, outputs, .. } = self.model.packed(module);
        let rows = self.runs.rows();
        let results = &mut self.results[..rows * outputs];
        kernels::multiply(&[matrix], &self.inner[..rows * inputs], self.encoded, results, outputs);
    }

    /// Adds those two.
    pub fn finish(&mut self, module: ModuleId) {
        let Self { model, runs, .. } = *self;
        let Packed { inputs, outputs, .. } = *model.packed(module);
        let buffers = [(&mut *self.inner, inputs), (self.results, outputs)];
        spread_rows(&runs.bounds, buffers, &|run, [x, y]| {
            model.layers[module].finish(runs.change(run, module), x, y, outputs);
        });
    }

    /// Up to its last product. `block_inputs` has a row of every block's own inputs for each token.
    pub fn mlp(&mut self, spec: &MlpSpec, block_inputs: &[f32]) {
        let Self { model, runs, .. } = *self;
        let output = model.packed(spec.output);
        let width = output.inputs;
        let encoded_width = output.encoded_width();
        self.begin(&spec.input, Some(output), &|run, [results, inner, encoded]| {
            let needs_floats = encoded_width == 0 || runs.change(run, spec.output).is_some();
            for (row, parts) in
                results.chunks_exact_mut(spec.input.widths.len() * width).enumerate()
            {
                let (gates, values) = parts.split_at_mut(width);
                if let Some(Clamp { limit, slope }) = spec.clamp {
                    kernels::clamp_gates(model.isa, gates, values, limit as f32, slope as f32);
                }
                model.activate_each(spec.activation, gates);
                kernels::multiply_each(model.isa, gates, values);
                if let Some(block) = spec.block_input {
                    let part = (runs.bounds[run] + row) * model.spec.stack.block_count + block;
                    kernels::multiply_each(model.isa, gates, &block_inputs[part * width..]);
                }
                output.encode(gates, &mut encoded[row * encoded_width..]);
                if needs_floats {
                    inner[row * width..][..width].copy_from_slice(gates);
                }
            }
        });
    }
}
