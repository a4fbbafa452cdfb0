//! What travels along an edge, as the body of a reply or of a request to a Python handler.

use berth_core::{
    error::{Error, Kind, Result},
    format::Format,
    memory::Permit,
};
use bytes::Bytes;

use super::datum::Datum;
use crate::{Encoded, Framing, csv, media::Accept, writer::Writer};

impl Datum {
    /// As JSON.
    pub fn encode(&self, memory: &Permit) -> Result<Encoded> {
        let mut writer = Writer::new(memory);
        self.write(&mut writer)?;
        writer.finish()
    }

    fn write(&self, writer: &mut Writer<'_>) -> Result<()> {
        let mut outcome = Ok(());
        let write_item = |writer: &mut Writer<'_>, item: &Self| {
            if outcome.is_ok() {
                outcome = item.write(writer);
            }
        };
        match self {
            Self::Json(value, _) => writer.json(&**value),
            Self::Tensor(values) => writer.nested(values.exact(), 0),
            Self::Array(array) => writer.nested(array, 0),
            Self::List(items) => writer.array(items, write_item),
            Self::Map(entries) => {
                writer.object(entries.iter().map(|(key, item)| (key, item)), write_item)
            }
            Self::File(..) | Self::Skipped => writer.json(self.to_json()?),
        }
        outcome
    }

    /// A content type and a body. A file goes as it is, and all else as JSON unless another type is
    /// `chosen`.
    pub fn to_body(&self, chosen: Option<String>, memory: &Permit) -> Result<(String, Bytes)> {
        if let Self::File(content_type, body) = self {
            return Ok((chosen.unwrap_or(content_type.clone()), body.clone()));
        }
        let content_type = chosen.unwrap_or(Format::Json.media_type().into());
        let body = match Format::from_media_type(&content_type) {
            Some(Format::Json | Format::JsonLines) => self.encode(memory)?.body,
            Some(format) => {
                let response = self.to_response().ok();
                let Some(response) = response.filter(|all| crate::can_encode(format, all)) else {
                    let message = format!("this cannot be sent as {content_type}");
                    return Err(Error::new(Kind::NotAcceptable, message));
                };
                crate::encode(format, &response, Framing::default(), memory)?.body
            }
            None => self.to_text(memory)?.into_bytes(),
        };
        Ok((content_type, body.into()))
    }

    /// In a type that the caller takes. In CSV, an answer that is not numbers is one cell.
    pub fn to_reply(&self, accept: &Accept, memory: &Permit) -> Result<(String, Bytes)> {
        if let Self::File(..) = self {
            return self.to_body(None, memory);
        }
        let (format, _) = accept.choose(Format::Json, |_| true)?;
        match self.to_body(Some(format.media_type().into()), memory) {
            Err(error) if format == Format::Csv && error.kind == Kind::NotAcceptable => {
                Ok((format.media_type().into(), (csv::cell(&self.to_text(memory)?) + "\n").into()))
            }
            body => body,
        }
    }
}
