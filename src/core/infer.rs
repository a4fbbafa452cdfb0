//! A request that is made of tensors, and its response.

use std::sync::Arc;

use crate::{
    error::Result,
    tensor::{Content, HostTensor, Named, TensorSpec},
};

#[derive(Debug, Clone)]
pub struct Request {
    pub inputs: Vec<Input>,
    pub form: Form,
}

/// How far the caller's shapes can be taken at their word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The caller stated them.
    Shaped,
    /// They are those of plain arrays, so a 1-D array may be one row without its batch axis.
    Arrays,
    /// Axis 0 counts records, and a record may be a flattened row.
    Records,
    /// Axis 0 counts records, and each must get the answer that it would get alone.
    SeparateRecords,
}

#[derive(Debug, Clone)]
pub struct Input {
    /// Empty when the body has no names.
    pub name: String,
    pub values: Values,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Values {
    pub tensor: HostTensor,
    /// Nothing gave a datatype, so the numbers were read as FP32.
    pub guessed: bool,
    /// The same text as INT64 or BOOL, to try if the model rejects the guess.
    pub fallback: Option<HostTensor>,
}

impl Values {
    pub fn typed(tensor: HostTensor) -> Self {
        Self { tensor, guessed: false, fallback: None }
    }

    /// Whole numbers that came with no datatype stay whole.
    pub fn exact(&self) -> &HostTensor {
        self.fallback.as_ref().unwrap_or(&self.tensor)
    }

    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let reshape = |tensor: &HostTensor| tensor.reshaped(shape.to_vec());
        let fallback = self.fallback.as_ref().map(reshape).transpose()?;
        Ok(Self { tensor: reshape(&self.tensor)?, guessed: self.guessed, fallback })
    }

    pub fn slice_rows(&self, rows: std::ops::Range<usize>) -> Self {
        let fallback = self.fallback.as_ref().map(|tensor| tensor.slice_rows(rows.clone()));
        Self { tensor: self.tensor.slice_rows(rows), guessed: self.guessed, fallback }
    }
}

#[derive(Debug, Clone)]
pub struct Response {
    pub layout: Arc<Layout>,
    pub tensors: Vec<HostTensor>,
}

/// How a model nested its output tensors. A `Tensor` is an index into [`Response::tensors`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Layout {
    Nothing,
    Tensor(usize),
    List(Vec<Layout>),
    Dict(Vec<(String, Layout)>),
}

impl Response {
    pub fn of(tensor: HostTensor) -> Self {
        Self { layout: Arc::new(Layout::Tensor(0)), tensors: vec![tensor] }
    }

    /// Each tensor's name: a dict's key, else `output_N`; nested ones join with dots.
    pub fn names(&self) -> Vec<String> {
        fn collect(layout: &Layout, path: Option<&str>, names: &mut Vec<String>) {
            let below = |step: &str| path.map(|path| format!("{path}.{step}"));
            match layout {
                Layout::Nothing => {}
                Layout::Tensor(_) => names.push(path.unwrap_or("output_0").to_owned()),
                Layout::List(items) => {
                    for (index, item) in items.iter().enumerate() {
                        let name = below(&index.to_string()).unwrap_or(format!("output_{index}"));
                        collect(item, Some(&name), names);
                    }
                }
                Layout::Dict(entries) => {
                    for (key, item) in entries {
                        collect(item, Some(below(key).as_deref().unwrap_or(key)), names);
                    }
                }
            }
        }
        let mut names = Vec::new();
        collect(&self.layout, None, &mut names);
        names
    }

    pub fn named(&self) -> Vec<Named> {
        let tensors = self.tensors.iter().cloned().map(Content::Numbers);
        let named = self.names().into_iter().zip(tensors);
        named.map(|(name, content)| Named { name, content }).collect()
    }

    pub fn specs(&self) -> Vec<TensorSpec> {
        let spec = |(name, tensor): (String, &HostTensor)| {
            TensorSpec::with_any_rows(&name, tensor.datatype(), tensor.shape())
        };
        self.names().into_iter().zip(&self.tensors).map(spec).collect()
    }

    /// The number of rows, if all the tensors have the same.
    pub fn rows(&self) -> Option<usize> {
        let rows = self.tensors.first()?.rows()?;
        self.tensors.iter().all(|tensor| tensor.rows() == Some(rows)).then_some(rows)
    }

    /// For the answer to one row, which may have come without its batch axis.
    pub fn give_one_row(&mut self) -> Result<()> {
        if self.rows() != Some(1) {
            for tensor in &mut self.tensors {
                *tensor = tensor.reshaped([&[1], tensor.shape()].concat())?;
            }
        }
        Ok(())
    }

    pub fn slice_rows(&self, rows: std::ops::Range<usize>) -> Self {
        let tensors = self.tensors.iter().map(|tensor| tensor.slice_rows(rows.clone())).collect();
        Self { layout: self.layout.clone(), tensors }
    }

    /// Joins responses row after row, if they are alike in all else.
    pub fn join(parts: &[Self]) -> Option<Self> {
        let first = parts.first()?;
        if parts.iter().any(|part| part.layout != first.layout) {
            return None;
        }
        let join = |index| {
            HostTensor::join(&parts.iter().map(|part| &part.tensors[index]).collect::<Vec<_>>())
        };
        let tensors = (0..first.tensors.len()).map(join).collect::<Option<_>>()?;
        Some(Self { layout: first.layout.clone(), tensors })
    }

    pub fn size_in_bytes(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.data().len()).sum()
    }
}
