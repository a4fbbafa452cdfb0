//! A body that has arrived whole, and may still be compressed.

use std::sync::Arc;

use berth_core::{
    compression::Compression,
    error::{Error, Kind, Result},
    units::{Limit, Size},
};
use bytes::Bytes;

use crate::{context::RequestContext, reading::Reading};

pub struct Body {
    pub bytes: Bytes,
    pub compression: Option<Compression>,
    /// It holds the request's memory for work that runs on after its caller has left.
    pub context: Arc<RequestContext>,
}

impl Body {
    /// The most bytes that decoding may have to go through.
    pub fn size(&self) -> usize {
        let limit = self.context.app.settings.max_request_size.value;
        if self.compression.is_some() { limit.0 as usize } else { self.bytes.len() }
    }

    pub fn expand(&self) -> Result<Bytes> {
        let Some(compression) = self.compression else { return Ok(self.bytes.clone()) };
        let limit = &self.context.app.settings.max_request_size;
        compression.expand(&self.bytes, |size| {
            check_size("once decompressed, the body", size, limit)?;
            self.context.memory.grow_to(self.bytes.len() + size)
        })
    }

    /// For a body that is read without a [`crate::dispatch::Dialect`]. A large one is decoded off
    /// the I/O threads.
    pub async fn decode<T: Send + 'static>(
        self,
        reading: Reading,
        decode: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.context.clone();
        let size = self.size();
        let work = move || {
            let bytes = self.expand()?;
            self.context.memory.grow_to(reading.cost(&bytes))?;
            match self.context.model.get() {
                Some(model) => model.metrics.decode.time(|| decode(bytes)),
                None => decode(bytes),
            }
        };
        context.admit(size, work).await
    }
}

pub fn check_size(what: &str, size: usize, limit: &Limit<Size>) -> Result<()> {
    if size as u64 <= limit.value.0 { Ok(()) } else { Err(too_large(what, limit)) }
}

pub fn too_large(what: &str, limit: &Limit<Size>) -> Error {
    Error::new(Kind::TooLarge, format!("{what} is larger than the limit of {limit}"))
}
