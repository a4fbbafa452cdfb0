//! The container: a list of values by key, and a list of tensors.

use std::path::Path;

use berth_core::error::{Error, Result};
use bytes::{Buf, Bytes};
use serde_json::Value;

use crate::{json_file::JsonFile, mapping::map_file, weights::refuse_pointer};

/// Of all its lists together. Several times what the largest vocabulary needs.
const MAX_VALUES: usize = 1 << 23;
const CUT_SHORT: &str = "it is damaged or cut short; fetch it again";

pub struct File {
    pub metadata: JsonFile,
    pub tensors: Vec<Entry>,
}

pub struct Entry {
    pub name: String,
    /// ggml's number for its type.
    pub kind: u32,
    /// The innermost axis is last.
    pub shape: Vec<usize>,
    /// From its start to the end of the file.
    pub bytes: Bytes,
}

struct Reader {
    rest: Bytes,
    values_left: usize,
}

impl File {
    pub fn map(path: &Path) -> Result<Self> {
        let bytes = map_file(path).map_err(|error| Error::io(path, error))?;
        refuse_pointer(path, &bytes)?;
        if ![b"GGUF\x02\0\0\0", b"GGUF\x03\0\0\0"].iter().any(|start| bytes.starts_with(*start)) {
            return Err(Error::bad_file(
                path,
                "it is not a little-endian GGUF file of version 2 or 3",
            ));
        }
        Self::parse(path, &bytes).ok_or_else(|| Error::bad_file(path, CUT_SHORT))
    }

    fn parse(path: &Path, bytes: &Bytes) -> Option<Self> {
        let mut reader = Reader { rest: bytes.slice(8..), values_left: MAX_VALUES };
        let tensor_count = reader.count()?;
        let mut metadata = JsonFile { path: path.to_owned(), fields: Default::default() };
        for _ in 0..reader.count()? {
            let key = reader.text()?;
            let kind = reader.rest.try_get_u32_le().ok()?;
            let value = if kind == 9 { reader.list()? } else { reader.scalar(kind)? };
            // JSON has only null for such a float, and null would stand for the default.
            metadata.fields.insert(key, if value.is_null() { "not finite".into() } else { value });
        }
        let mut listed = Vec::new();
        for _ in 0..tensor_count {
            let name = reader.text()?;
            let rank = reader.rest.try_get_u32_le().ok().filter(|&rank| rank <= 4)?;
            let mut shape = (0..rank).map(|_| reader.size()).collect::<Option<Vec<_>>>()?;
            shape.reverse();
            listed.push((name, shape, reader.rest.try_get_u32_le().ok()?, reader.size()?));
        }
        let alignment = metadata.size_or("general.alignment", 32).ok()?;
        let first = (bytes.len() - reader.rest.len()).next_multiple_of(alignment);
        let entry = |(name, shape, kind, offset): (_, _, _, usize)| {
            let start = first.checked_add(offset).filter(|&start| start <= bytes.len())?;
            Some(Entry { name, kind, shape, bytes: bytes.slice(start..) })
        };
        Some(Self { metadata, tensors: listed.into_iter().map(entry).collect::<Option<_>>()? })
    }
}

impl Entry {
    /// So many bytes for each `block` of a row's values.
    pub fn data(&self, path: &Path, block: usize, block_bytes: usize) -> Result<Bytes> {
        let count = self.shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
        let length = count.and_then(|count| (count / block).checked_mul(block_bytes));
        let is_whole = self.shape.last().is_some_and(|width| width.is_multiple_of(block));
        let length = length.filter(|length| is_whole && (1..=self.bytes.len()).contains(length));
        Ok(self.bytes.slice(..length.ok_or_else(|| Error::bad_file(path, CUT_SHORT))?))
    }
}

impl Reader {
    fn size(&mut self) -> Option<usize> {
        self.rest.try_get_u64_le().ok()?.try_into().ok()
    }

    fn count(&mut self) -> Option<usize> {
        let count = self.size()?;
        self.values_left = self.values_left.checked_sub(count)?;
        Some(count)
    }

    fn text(&mut self) -> Option<String> {
        let length = self.size().filter(|&length| length <= self.rest.len())?;
        Some(String::from_utf8_lossy(&self.rest.split_to(length)).into_owned())
    }

    fn list(&mut self) -> Option<Value> {
        let kind = self.rest.try_get_u32_le().ok()?;
        (0..self.count()?).map(|_| self.scalar(kind)).collect()
    }

    fn scalar(&mut self, kind: u32) -> Option<Value> {
        let rest = &mut self.rest;
        let value = match kind {
            0 => rest.try_get_u8().map(Value::from),
            1 => rest.try_get_i8().map(Value::from),
            2 => rest.try_get_u16_le().map(Value::from),
            3 => rest.try_get_i16_le().map(Value::from),
            4 => rest.try_get_u32_le().map(Value::from),
            5 => rest.try_get_i32_le().map(Value::from),
            6 => rest.try_get_f32_le().map(Value::from),
            7 => rest.try_get_u8().map(|byte| Value::from(byte != 0)),
            8 => return self.text().map(Value::from),
            10 => rest.try_get_u64_le().map(Value::from),
            11 => rest.try_get_i64_le().map(Value::from),
            12 => rest.try_get_f64_le().map(Value::from),
            _ => return None,
        };
        value.ok()
    }
}
