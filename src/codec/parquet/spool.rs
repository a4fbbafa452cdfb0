//! Answers on their way to a Parquet file, in a form that can be appended to and cut anywhere
//! between pieces. Each entry is a line of JSON, and then the bytes of any tensors that it lists.

use std::{
    io::{self, BufRead},
    sync::Arc,
};

use berth_core::{
    infer::Response,
    tensor::{Datatype, HostTensor},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::records::{Content, Record, Records};

/// One record, or several whose answers are rows of the same tensors.
#[derive(Default, Serialize, Deserialize)]
pub struct Entry {
    pub rows: usize,
    /// Row after row.
    pub ids: Vec<Value>,
    pub error: Option<String>,
    pub output: Value,
    pub tensors: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    datatype: String,
    pub shape: Vec<usize>,
}

pub fn write(records: &Records) -> Vec<u8> {
    let are_joined = |first: &Record, second: &Record| match (&first.content, &second.content) {
        (Content::Row(one, row), Content::Row(other, next)) => {
            Arc::ptr_eq(one, other) && row + 1 == *next
        }
        _ => false,
    };
    let parse = |json: &[u8]| {
        serde_json::from_slice(json).unwrap_or_else(|_| String::from_utf8_lossy(json).into())
    };
    let mut spool = Vec::new();
    for run in records.all.chunk_by(are_joined) {
        let mut entry = Entry { rows: run.len(), ..Entry::default() };
        let mut rows = None;
        match &run[0].content {
            Content::Header | Content::Input(_) => continue,
            Content::Bad(error) => {
                entry.error = Some(records.layout.locate(error.clone(), run[0].line).to_string())
            }
            Content::Answer(answer) => entry.output = parse(answer),
            Content::Row(response, first) => {
                rows = Some(response.slice_rows(*first..first + run.len()))
            }
        }
        for index in 0..run.len() * records.layout.id_names.len() {
            let width = records.layout.id_names.len();
            let id = run[index / width].ids.get(index % width);
            entry.ids.push(id.map_or(Value::Null, |id| parse(id.to_json().as_bytes())));
        }
        entry.write(rows.as_ref(), &mut spool);
    }
    spool
}

/// For rows that have no ids here.
pub fn write_block(response: &Response) -> Vec<u8> {
    let mut spool = Vec::with_capacity(256 + response.size_in_bytes());
    Entry { rows: response.rows().unwrap_or(0), ..Entry::default() }
        .write(Some(response), &mut spool);
    spool
}

impl Entry {
    fn write(mut self, response: Option<&Response>, spool: &mut Vec<u8>) {
        let tensors = response.map_or(&[][..], |response| &response.tensors);
        let listed = |(name, tensor): (String, &HostTensor)| Listed {
            name,
            datatype: tensor.datatype().to_string(),
            shape: tensor.shape().to_vec(),
        };
        let names = response.map(Response::names).unwrap_or_default();
        self.tensors = names.into_iter().zip(tensors).map(listed).collect();
        // Writing to memory cannot fail.
        _ = serde_json::to_writer(&mut *spool, &self);
        spool.push(b'\n');
        tensors.iter().for_each(|tensor| spool.extend_from_slice(tensor.data()));
    }

    /// Leaves the reader at the bytes of its tensors.
    pub fn read(spool: &mut impl BufRead) -> io::Result<Option<Self>> {
        let mut line = Vec::new();
        if spool.read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        Ok(Some(serde_json::from_slice(&line)?))
    }
}

impl Listed {
    pub fn datatype(&self) -> io::Result<Datatype> {
        self.datatype.parse().map_err(io::Error::other)
    }

    pub fn size(&self) -> io::Result<usize> {
        Ok(self.datatype()?.size() * self.shape.iter().product::<usize>())
    }

    pub fn read(&self, spool: &mut impl BufRead) -> io::Result<HostTensor> {
        let mut data = vec![0; self.size()?];
        spool.read_exact(&mut data)?;
        HostTensor::new(self.datatype()?, self.shape.clone(), data).map_err(io::Error::other)
    }
}
