//! How much scratch each row of a pass needs.

use berth_checkpoint::{
    ModuleId, Projection,
    spec::{Body, ModelSpec},
};

use super::layer::{Layer, encoder};

/// The floats of a cache line.
const LINE: usize = 16;

/// Those of the buffers of [`super::products::Products`], in its order.
#[derive(Clone, Copy, Default)]
pub struct ProductWidths(pub [usize; 4]);

#[derive(Clone, Copy, Default)]
pub struct Widths {
    pub products: ProductWidths,
    /// For a result that waits for its parallel branch.
    pub held: usize,
    pub of_expert: ProductWidths,
    /// The most experts that a row gets.
    chosen: usize,
}

impl ProductWidths {
    fn make_room(&mut self, layers: &[Layer], input: &Projection, output: Option<ModuleId>) {
        let first = encoder(layers, input);
        let parts = input.modules.iter().map(|&module| layers[module].matrix().outputs).sum();
        let last = output.map(|module| layers[module].matrix());
        let needed = [
            first.inputs,
            last.map_or(0, |last| last.inputs),
            first.encoded_width().max(last.map_or(0, |last| last.encoded_width())),
            first.inputs.max(parts),
        ];
        for (width, needed) in self.0.iter_mut().zip(needed) {
            *width = needed.next_multiple_of(LINE).max(*width);
        }
    }

    fn total(self) -> usize {
        self.0.iter().sum()
    }
}

impl Widths {
    pub fn of(spec: &ModelSpec, layers: &[Layer]) -> Self {
        let mut widths = Self::default();
        for branch in spec.stacks().flat_map(|stack| &stack.branches) {
            let mut own = &mut widths.products;
            if let Body::Experts(mixture) = &branch.body {
                own.make_room(layers, &mixture.router, None);
                widths.chosen = widths.chosen.max(mixture.chosen);
                own = &mut widths.of_expert;
            }
            for (input, output) in branch.body.products() {
                own.make_room(layers, input, Some(output));
            }
            if branch.is_parallel {
                widths.held = spec.hidden().next_multiple_of(LINE);
            }
        }
        widths
    }

    pub fn total(self) -> usize {
        self.products.total() + self.held + self.chosen * self.of_expert.total()
    }
}
