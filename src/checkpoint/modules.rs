//! A model's modules under the names that transformers gives them. Checkpoints and adapters are
//! both matched against this list.

use std::collections::HashMap;

use berth_core::tensor::HostTensor;

/// An index into [`Modules::all`].
pub type ModuleId = usize;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    /// GPT-2 stores its weights as inputs by outputs.
    Linear {
        inputs: usize,
        outputs: usize,
        is_transposed: bool,
    },
    Embedding {
        rows: usize,
        width: usize,
    },
    Norm {
        width: usize,
        norm: Norm,
    },
    /// A tensor that a class holds by itself, under the module's own path.
    Parameter {
        rows: usize,
        row: Row,
    },
}

/// What each row of a parameter holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Row {
    Number,
    Numbers(usize),
    /// Those of a convolution over one channel.
    Taps(usize),
}

/// With its epsilon.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Norm {
    Layer(f64),
    Rms(f64),
    /// Gemma's, which multiplies by one more than its weight.
    RmsPlusOne(f64),
    /// DINOv2's LayerScale, which only multiplies by its weight.
    Scale,
}

/// The parts of a fused layer take turns in its stored rows, with this many rows each.
#[derive(Debug, Clone, Copy)]
pub struct Interleaving {
    pub parts: usize,
    pub run: usize,
}

#[derive(Debug, Clone)]
pub struct Module {
    pub path: String,
    pub shape: Shape,
    pub has_bias: bool,
    /// Part of a head, which a checkpoint may lack and an adapter may bring.
    pub is_optional: bool,
    /// It has an output for each label, however many its weight has.
    pub has_labels: bool,
    /// A norm whose weight is all ones, and is not saved.
    pub is_unweighted: bool,
    /// It is small, and its errors would not be damped, so `--quantize` passes over it.
    pub is_exact: bool,
    /// Files may have its tensors with other axes, as they do a convolution's.
    pub is_reshaped: bool,
    pub interleaving: Option<Interleaving>,
}

/// Several parts that are computed from the same input. Each module gives one or more, in order.
pub struct Projection {
    pub modules: Vec<ModuleId>,
    pub widths: Vec<usize>,
}

#[derive(Debug, Clone)]
pub struct Modules {
    pub all: Vec<Module>,
    by_path: HashMap<String, ModuleId>,
    /// What the class that saved a file may have put before each path.
    prefixes: &'static [&'static str],
    /// Pieces of a path as some files have them, and as the modules do.
    pub(crate) aliases: &'static [(&'static str, &'static str)],
    /// A piece of the path of a tensor that files have, and those of its equal parts.
    pub(crate) saved_as_one: &'static [(&'static str, &'static [&'static str])],
    /// Paths that checkpoints may have tensors for, though transformers never reads them.
    pub(crate) unread: Vec<String>,
    /// By name, the tensors that follow from the config where a checkpoint lacks them.
    pub(crate) computed: Vec<(String, HostTensor)>,
    /// Both stacks use the embedding, each under a name of its own.
    pub(crate) shares_embedding: bool,
    pub embedding: ModuleId,
    /// The layer with an output for each token of the vocabulary.
    pub lm_head: ModuleId,
    /// Whether its weight is the embedding's own tensor.
    pub is_tied: bool,
}

/// Adds modules whose paths start alike.
pub struct Scope<'a> {
    modules: &'a mut Modules,
    start: String,
    is_optional: bool,
    /// Whether the linear layers' weights are stored as inputs by outputs.
    pub is_transposed: bool,
}

impl Shape {
    pub fn linear(inputs: usize, outputs: usize) -> Self {
        Self::Linear { inputs, outputs, is_transposed: false }
    }

    pub fn is_transposed(self) -> bool {
        matches!(self, Self::Linear { is_transposed: true, .. })
    }

    /// As it is stored.
    pub fn of_weight(self) -> Vec<usize> {
        match self {
            Self::Linear { inputs, outputs, is_transposed: true } => vec![inputs, outputs],
            Self::Linear { inputs, outputs, .. } => vec![outputs, inputs],
            Self::Embedding { rows, width } => vec![rows, width],
            Self::Norm { width, .. } => vec![width],
            Self::Parameter { rows, row: Row::Number } => vec![rows],
            Self::Parameter { rows, row: Row::Numbers(width) } => vec![rows, width],
            Self::Parameter { rows, row: Row::Taps(taps) } => vec![rows, 1, taps],
        }
    }

    /// Its weight's rows and columns, where a linear layer has a row for each output.
    pub fn of_matrix(self) -> [usize; 2] {
        match self {
            Self::Linear { inputs, outputs, .. } => [outputs, inputs],
            Self::Embedding { rows, width } => [rows, width],
            Self::Norm { width, .. } => [1, width],
            Self::Parameter { rows, row } => [rows, row.width()],
        }
    }

    /// An embedding's input is a one-hot row.
    pub fn inputs(self) -> usize {
        self.sides().0
    }

    pub fn outputs(self) -> usize {
        self.sides().1
    }

    /// Its inputs and outputs.
    pub fn sides(self) -> (usize, usize) {
        match self {
            Self::Linear { inputs, outputs, .. } => (inputs, outputs),
            Self::Embedding { rows, width } => (rows, width),
            Self::Norm { width, .. } => (width, width),
            Self::Parameter { rows, row } => (row.width(), rows),
        }
    }
}

impl Row {
    fn width(self) -> usize {
        match self {
            Self::Number => 1,
            Self::Numbers(width) | Self::Taps(width) => width,
        }
    }
}

impl Module {
    pub(crate) fn weight_name(&self) -> String {
        match self.shape {
            Shape::Parameter { .. } => self.path.clone(),
            _ => format!("{}.weight", self.path),
        }
    }
}

impl Projection {
    /// The parts of both.
    pub(crate) fn then(mut self, other: Self) -> Self {
        self.modules.extend(other.modules);
        self.widths.extend(other.widths);
        self
    }
}

impl Modules {
    /// It starts with the tokens' embedding, or with that of positions if the model takes no text.
    pub fn new(
        prefixes: &'static [&'static str],
        embedding: &str,
        rows: usize,
        width: usize,
    ) -> Self {
        let mut modules = Self {
            all: Vec::new(),
            by_path: HashMap::new(),
            prefixes,
            aliases: &[],
            saved_as_one: &[],
            unread: Vec::new(),
            computed: Vec::new(),
            shares_embedding: false,
            embedding: 0,
            lm_head: 0,
            is_tied: false,
        };
        modules.under("").embedding(embedding, rows, width);
        modules
    }

    pub fn under(&mut self, start: impl Into<String>) -> Scope<'_> {
        Scope { modules: self, start: start.into(), is_optional: false, is_transposed: false }
    }

    /// For an encoder's heads.
    pub fn optional(&mut self) -> Scope<'_> {
        Scope { is_optional: true, ..self.under("") }
    }

    pub fn set_lm_head(&mut self, module: ModuleId, is_tied: bool) {
        self.lm_head = module;
        self.is_tied = is_tied;
    }

    /// A layer with no bias, from the embedding's width to its rows.
    pub(crate) fn add_lm_head(&mut self, path: &str, is_tied: bool) {
        let (vocabulary, hidden) = self.all[self.embedding].shape.sides();
        let module = self.under("").linear(path, hidden, vocabulary, false);
        self.set_lm_head(module, is_tied);
    }

    pub(crate) fn find(&self, path: &str) -> Option<ModuleId> {
        self.by_path.get(&self.own_spelling(path)).copied()
    }

    /// Whether any module's path starts as this one does.
    pub(crate) fn has_part(&self, path: &str) -> bool {
        let part = path.split('.').next();
        self.all.iter().any(|module| !module.is_optional && module.path.split('.').next() == part)
    }

    /// How many experts are numbered under this path.
    pub(crate) fn count_experts(&self, owner: &str) -> usize {
        (0..)
            .take_while(|expert| self.find(&format!("{owner}.{expert}.down_proj")).is_some())
            .count()
    }

    /// A path or a tensor's name, with no prefix or alias.
    pub(crate) fn own_spelling(&self, saved: &str) -> String {
        let inner = self.strip_prefix(saved).unwrap_or(saved).to_owned();
        self.aliases.iter().fold(inner, |name, (alias, own)| name.replace(alias, own))
    }

    pub(crate) fn strip_prefix<'a>(&self, path: &'a str) -> Option<&'a str> {
        self.prefixes.iter().find_map(|prefix| path.strip_prefix(prefix))
    }
}

impl Scope<'_> {
    pub fn linear(
        &mut self,
        name: &str,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> ModuleId {
        let shape = Shape::Linear { inputs, outputs, is_transposed: self.is_transposed };
        self.add(name, shape, has_bias)
    }

    /// A linear layer with an output for each label.
    pub fn classifier(&mut self, name: &str, inputs: usize, has_bias: bool) -> ModuleId {
        let id = self.linear(name, inputs, 1, has_bias);
        self.modules.all[id].has_labels = true;
        id
    }

    /// A module for each part, by its name and its width.
    pub fn separate(
        &mut self,
        parts: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Projection {
        let add =
            |&(name, width): &(&str, usize)| (self.linear(name, inputs, width, has_bias), width);
        let (modules, widths) = parts.iter().map(add).unzip();
        Projection { modules, widths }
    }

    pub fn fused(
        &mut self,
        name: &str,
        widths: &[usize],
        inputs: usize,
        has_bias: bool,
    ) -> Projection {
        let module = self.linear(name, inputs, widths.iter().sum(), has_bias);
        Projection { modules: vec![module], widths: widths.to_vec() }
    }

    /// One layer, whose rows go to each of `parts` in turn, `run` at a time.
    pub fn interleaved(
        &mut self,
        name: &str,
        interleaving: Interleaving,
        [inputs, width]: [usize; 2],
        has_bias: bool,
    ) -> Projection {
        let projection = self.fused(name, &vec![width; interleaving.parts], inputs, has_bias);
        self.modules.all[projection.modules[0]].interleaving = Some(interleaving);
        projection
    }

    /// A linear layer that `--quantize` passes over.
    pub fn router(
        &mut self,
        name: &str,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> Projection {
        let projection = self.fused(name, &[outputs], inputs, has_bias);
        self.modules.all[projection.modules[0]].is_exact = true;
        projection
    }

    pub fn parameter(&mut self, name: &str, rows: usize) -> ModuleId {
        self.add(name, Shape::Parameter { rows, row: Row::Number }, false)
    }

    /// A convolution, as a linear layer over all the values of a window. `--quantize` passes over it.
    pub fn windowed(
        &mut self,
        name: &str,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> ModuleId {
        let id = self.linear(name, inputs, outputs, has_bias);
        self.modules.all[id].is_reshaped = true;
        self.modules.all[id].is_exact = true;
        id
    }

    /// A parameter that files may have with more axes, or with none.
    pub fn vector(&mut self, name: &str, size: usize) -> ModuleId {
        let id = self.parameter(name, size);
        self.modules.all[id].is_reshaped = true;
        id
    }

    pub fn convolution(&mut self, name: &str, rows: usize, taps: usize) -> ModuleId {
        self.add(&format!("{name}.weight"), Shape::Parameter { rows, row: Row::Taps(taps) }, false)
    }

    /// A small embedding that kernels read whole, so that no adapter can change it.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> ModuleId {
        let shape = Shape::Parameter { rows, row: Row::Numbers(width) };
        self.add(&format!("{name}.weight"), shape, false)
    }

    pub fn unweighted_norm(&mut self, name: &str, width: usize, norm: Norm) -> ModuleId {
        let id = self.norm(name, width, norm, false);
        self.modules.all[id].is_unweighted = true;
        id
    }

    pub fn norm(&mut self, name: &str, width: usize, norm: Norm, has_bias: bool) -> ModuleId {
        self.add(name, Shape::Norm { width, norm }, has_bias)
    }

    pub fn embedding(&mut self, name: &str, rows: usize, width: usize) -> ModuleId {
        self.add(name, Shape::Embedding { rows, width }, false)
    }

    /// Heads may share a module, which is then added once.
    fn add(&mut self, name: &str, shape: Shape, has_bias: bool) -> ModuleId {
        let Modules { all, by_path, .. } = self.modules;
        let path = format!("{}{name}", self.start);
        *by_path.entry(path.clone()).or_insert_with(|| {
            all.push(Module {
                path,
                shape,
                has_bias,
                is_optional: self.is_optional,
                has_labels: false,
                is_unweighted: false,
                is_exact: self.is_optional,
                is_reshaped: false,
                interleaving: None,
            });
            all.len() - 1
        })
    }
}
