//! What a decoder of tensors is told, and what it gives.

use berth_core::{
    infer::{Form, Input, Request, Values},
    tensor::Datatype,
};

/// From an input's name and position to its datatype, if that is known.
pub type DatatypeOf<'a> = &'a dyn Fn(&str, usize) -> Option<Datatype>;

/// What a decoder needs to know about the model.
#[derive(Clone, Copy)]
pub struct Hints<'a> {
    pub datatype_of: DatatypeOf<'a>,
    pub csv_header: CsvHeader<'a>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CsvHeader<'a> {
    /// A first line with these cells is a header.
    pub names: Option<&'a [String]>,
    /// The caller says that the first line is a header.
    pub is_present: bool,
}

pub struct Decoded {
    pub request: Request,
    pub framing: Framing,
    pub options: Options,
}

/// What a JSON object may hold beside its tensors.
#[derive(Debug, Default)]
pub struct Options {
    pub model: Option<String>,
    pub adapter: Option<String>,
}

/// What the reply must mirror.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Framing {
    pub json_lines: bool,
    pub csv_header: bool,
}

impl Decoded {
    pub(crate) fn new(inputs: Vec<Input>, form: Form) -> Self {
        let request = Request { inputs, form };
        Self { request, framing: Framing::default(), options: Options::default() }
    }

    pub(crate) fn unnamed(values: Values, form: Form) -> Self {
        Self::new(vec![Input { name: String::new(), values }], form)
    }
}
