//! Tensors of numbers or of strings, as v2 and the Python workers exchange them.

use bytes::{Buf, Bytes};

use super::HostTensor;
use crate::{
    bail,
    error::{Error, Kind, Result},
};

/// Enough for the most pairs of texts that a request may have.
const MAX_STRINGS: usize = 200_000;

/// A v2 input or output.
#[derive(Debug, Clone)]
pub struct Named {
    pub name: String,
    pub content: Content,
}

#[derive(Debug, Clone)]
pub enum Content {
    Numbers(HostTensor),
    /// The datatype BYTES.
    Strings {
        shape: Vec<usize>,
        elements: Vec<Bytes>,
    },
}

impl Content {
    pub fn datatype_name(&self) -> &'static str {
        if let Self::Numbers(tensor) = self { tensor.datatype().name() } else { "BYTES" }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Numbers(tensor) => tensor.shape(),
            Self::Strings { shape, .. } => shape,
        }
    }

    /// In the protocol's binary form, where each of the strings follows its length.
    pub fn to_raw(&self) -> Bytes {
        match self {
            Self::Numbers(tensor) => tensor.data().clone(),
            Self::Strings { elements, .. } => {
                let mut raw = Vec::new();
                for element in elements {
                    raw.extend((element.len() as u32).to_le_bytes());
                    raw.extend_from_slice(element);
                }
                raw.into()
            }
        }
    }

    pub fn from_raw(datatype: &str, shape: Vec<usize>, raw: Bytes) -> Result<Self> {
        if datatype != "BYTES" {
            return HostTensor::new(datatype.parse()?, shape, raw).map(Self::Numbers);
        }
        Ok(Self::Strings { shape, elements: split_strings(raw)? })
    }
}

/// Reads strings that each follow their length.
pub fn split_strings(mut raw: Bytes) -> Result<Vec<Bytes>> {
    let mut elements = Vec::new();
    while !raw.is_empty() {
        let length = raw.try_get_u32_le().map_or(usize::MAX, |length| length as usize);
        if length > raw.len() {
            bail!("an element's length passes its binary_data_size");
        }
        check_string_count(elements.len() + 1)?;
        elements.push(raw.split_to(length));
    }
    Ok(elements)
}

/// Four bytes make an empty string, which takes many times that.
pub fn check_string_count(count: usize) -> Result<()> {
    if count > MAX_STRINGS {
        let cause = format!("a request has at most {MAX_STRINGS} BYTES elements");
        return Err(Error::new(Kind::TooLarge, cause));
    }
    Ok(())
}
