//! The text of a reply, which is charged as it grows.

use std::io;

use berth_core::{
    error::{Error, Result},
    infer::{Layout, Response},
    memory::Permit,
    tensor::{Datatype, Element, HostTensor},
};

use crate::Encoded;

/// Once the ledger has refused it more room, it writes nothing.
pub struct Writer<'a> {
    body: Vec<u8>,
    non_finite: u64,
    memory: &'a Permit,
    charged: usize,
    refusal: Option<Error>,
}

impl io::Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> Writer<'a> {
    pub fn new(memory: &'a Permit) -> Self {
        Self { body: Vec::new(), non_finite: 0, memory, charged: 0, refusal: None }
    }

    /// Capacity takes no memory until it is written to, and spares a copy.
    pub fn for_response(response: &Response, memory: &'a Permit) -> Self {
        Self { body: Vec::with_capacity(1024 + 7 * response.size_in_bytes()), ..Self::new(memory) }
    }

    pub fn check(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    pub fn finish(self) -> Result<Encoded> {
        self.check()?;
        self.memory.refund(self.charged - self.body.len());
        Ok(Encoded { body: self.body, non_finite: self.non_finite })
    }

    pub fn length(&self) -> usize {
        self.body.len()
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) {
        let length = self.body.len() + bytes.len();
        if length <= self.charged || self.make_room(length) {
            self.body.extend_from_slice(bytes);
        }
    }

    #[inline]
    pub fn text(&mut self, text: &str) {
        self.bytes(text.as_bytes());
    }

    #[cold]
    fn make_room(&mut self, length: usize) -> bool {
        let room = length + (length / 16).max(512);
        // Growing makes a copy.
        let copied = if room > self.body.capacity() { self.body.len() } else { 0 };
        if self.refusal.is_none() {
            self.refusal = self.memory.charge(room - self.charged + copied).err();
        }
        if self.refusal.is_none() {
            self.body.reserve(room - self.body.len());
            self.memory.refund(copied);
            self.charged = room;
        }
        self.refusal.is_none()
    }

    pub fn json(&mut self, value: impl serde::Serialize) {
        // A refusal is kept for `finish`.
        _ = serde_json::to_writer(self, &value);
    }

    pub fn separated<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        for (index, item) in items.into_iter().enumerate() {
            if self.refusal.is_some() {
                return;
            }
            if index > 0 {
                self.text(",");
            }
            write(self, item);
        }
    }

    pub fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        write: impl FnMut(&mut Self, T),
    ) {
        self.text("[");
        self.separated(items, write);
        self.text("]");
    }

    pub fn object<T>(
        &mut self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, T)>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        self.text("{");
        self.separated(entries, |writer, (key, item)| {
            writer.json(key.as_ref());
            writer.text(":");
            write(writer, item);
        });
        self.text("}");
    }

    /// A flat array, whose floats are as short as their stated datatype allows.
    pub fn flat(&mut self, tensor: &HostTensor) {
        let is_narrow = tensor.datatype() != Datatype::Fp64;
        self.array(tensor.elements(), |writer, element| match element {
            Element::Float(value) if is_narrow && value.is_finite() => {
                writer.text(zmij::Buffer::new().format_finite(value as f32));
            }
            _ => writer.element(element),
        });
    }

    /// Floats are widened to 64 bits, so that a reader gets the values that `tolist()` gives.
    #[inline]
    pub fn element(&mut self, element: Element) {
        match element {
            Element::Bool(value) => self.text(if value { "true" } else { "false" }),
            Element::Integer(value) => self.text(itoa::Buffer::new().format(value)),
            Element::Float(value) if value.is_finite() => {
                self.text(zmij::Buffer::new().format_finite(value))
            }
            Element::Float(_) => {
                self.non_finite += 1;
                self.text("null");
            }
        }
    }

    /// Nested arrays, leaving out some leading axes of size 1.
    pub fn nested(&mut self, tensor: &HostTensor, skipped_axes: usize) {
        fn write(
            writer: &mut Writer<'_>,
            shape: &[usize],
            elements: &mut impl Iterator<Item = Element>,
        ) {
            match shape {
                [] => elements.take(1).for_each(|element| writer.element(element)),
                [length] => writer.array(elements.take(*length), Writer::element),
                [length, inner @ ..] => {
                    writer.array(0..*length, |writer, _| write(writer, inner, elements))
                }
            }
        }
        write(self, &tensor.shape()[skipped_axes..], &mut tensor.elements());
    }

    pub fn whole(&mut self, response: &Response) {
        self.value(&response.layout, &mut |writer, index| {
            writer.nested(&response.tensors[index], 0)
        });
    }

    pub fn row(&mut self, response: &Response, row: usize) {
        self.value(&response.layout, &mut |writer, index| {
            writer.nested(&response.tensors[index].slice_rows(row..row + 1), 1);
        });
    }

    fn value(&mut self, layout: &Layout, tensor: &mut impl FnMut(&mut Self, usize)) {
        match layout {
            Layout::Nothing => self.text("null"),
            Layout::Tensor(index) => tensor(self, *index),
            Layout::List(items) => self.array(items, |writer, item| writer.value(item, tensor)),
            Layout::Dict(entries) => {
                let entries = entries.iter().map(|(key, item)| (key, item));
                self.object(entries, |writer, item| writer.value(item, tensor))
            }
        }
    }
}
