//! A Parquet file that is read in ranges, wherever it is.

use std::{
    io::{self, BufReader, Read},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use berth_core::{
    bad_input,
    error::{Error, Result, shortened},
};
use bytes::Bytes;
use parquet::{
    errors::ParquetError,
    file::{
        reader::{ChunkReader, Length},
        serialized_reader::SerializedFileReader,
    },
};

pub type File = SerializedFileReader<Ranges>;

#[derive(Clone)]
pub struct Ranges {
    pub size: u64,
    pub read: Arc<dyn Fn(Range<u64>) -> Result<Bytes> + Send + Sync>,
}

/// What follows a position.
pub struct Tail(Ranges, u64);

impl Read for Tail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, position) = self;
        let end = file.size.min(position.saturating_add(buffer.len() as u64));
        let bytes = (file.read)(end.min(*position)..end).map_err(io::Error::other)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        *position += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl Length for Ranges {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for Ranges {
    type T = BufReader<Tail>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        // Only a page's header is read in this way.
        Ok(BufReader::with_capacity(512, Tail(self.clone(), start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let end = start.checked_add(length as u64).filter(|&end| end <= self.size);
        let end = end.ok_or_else(|| ParquetError::EOF("the file is cut short".into()))?;
        (self.read)(start..end).map_err(|error| ParquetError::External(error.into()))
    }
}

/// The library panics on some damaged files.
pub fn reading<T>(work: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let unreadable = |cause: &str| bad_input!("it cannot be read as Parquet: {cause}");
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(done)) => Ok(done),
        Ok(Err(ParquetError::External(error))) => match error.downcast::<Error>() {
            Ok(own) => Err(*own),
            Err(other) => Err(unreadable(&other.to_string())),
        },
        Ok(Err(error)) => Err(unreadable(&shortened(&error.to_string(), 200))),
        Err(_) => Err(unreadable("it is damaged, or has a type that is not supported")),
    }
}
