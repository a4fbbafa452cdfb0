//! v2's inference over HTTP.

use berth_codec::{
    Heading,
    kserve::{
        self,
        strings::{self, StringRequest},
        v2::TensorRequest,
        wanted::Wanted,
    },
};
use berth_core::{bad_input, error::Result, tensor::Named};
use berth_serve::{Reading, dispatch::Target, registry::Service};
use bytes::Bytes;

use super::infer::{Infer, Transport};
use crate::http::{Gzip, Incoming, Outgoing};

pub const JSON_LENGTH: &str = "inference-header-content-length";

/// The paths of a model, with a version and without.
pub fn of_model(end: &str) -> [String; 2] {
    ["", "/versions/{version}"].map(|version| format!("/v2/models/{{name}}{version}{end}"))
}

/// `json_length` is that of the body's JSON, when binary tensors follow it.
pub async fn infer(
    mut request: Incoming,
    target: Target,
    json_length: Option<String>,
) -> Result<Outgoing> {
    let json_length = json_length.map(|length| length.parse()).transpose();
    let json_length = json_length
        .map_err(|_| bad_input!("Inference-Header-Content-Length must be a number of bytes"))?;
    let gzip = if json_length == Some(0) { Gzip::OnlyDeclared } else { Gzip::Recognised };
    request.answer(target, gzip, move |body| Ok(Infer(Rest { body, json_length }))).await
}

struct Rest {
    body: Bytes,
    /// That of the body's JSON, when binary tensors follow it.
    json_length: Option<usize>,
}

impl Transport for Rest {
    type Reply = Outgoing;

    fn cost(&self, service: Service) -> usize {
        let reading = match service {
            Service::Raw | Service::Workflow if self.has_strings() => Reading::Values,
            Service::Workflow => Reading::Tensors,
            _ => Reading::for_service(service),
        };
        reading.cost(&self.body)
    }

    fn has_strings(&self) -> bool {
        strings::are_in(&self.body, self.json_length)
    }

    fn tensors(self, target: &Target) -> Result<TensorRequest> {
        if self.json_length == Some(0) {
            let known = target.model.port_info().filter(|info| info.inputs_known);
            return kserve::v2::decode_raw(self.body, &known.unwrap_or_default().inputs);
        }
        kserve::v2::decode(&self.body, self.json_length, |id| target.context.note_body_id(id))
    }

    fn strings(self, target: &Target) -> Result<StringRequest> {
        strings::decode(&self.body, self.json_length, |id| target.context.note_body_id(id))
    }

    fn mixed(self, target: &Target) -> Result<StringRequest<Named>> {
        strings::decode_mixed(&self.body, self.json_length, |id| target.context.note_body_id(id))
    }

    fn encode(heading: &Heading, outputs: Vec<Named>, wanted: &Wanted) -> Result<Outgoing> {
        Ok(match kserve::v2::encode(heading, &outputs, wanted)? {
            (body, Some(length)) => {
                Outgoing::new("application/octet-stream", body).header(JSON_LENGTH, length)
            }
            (body, None) => Outgoing::json(body),
        })
    }
}
