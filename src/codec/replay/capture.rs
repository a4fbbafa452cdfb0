//! A line of SageMaker's Data Capture.

use berth_core::{bad_input, error::Result};
use serde_json::Value;

use super::recorded::{Body, INVOCATIONS, Recorded};

fn body_in(part: &Value) -> Result<Option<Body>> {
    let content_type = part["observedContentType"].as_str();
    let read = |data| Body::of_text(content_type, data, part["encoding"] == "BASE64");
    part["data"].as_str().map(read).transpose()
}

pub fn is_capture(line: &Value) -> bool {
    line.get("captureData").is_some()
}

pub fn read(line: &Value, place: String) -> Result<Recorded> {
    let about = &line["eventMetadata"];
    let request = body_in(&line["captureData"]["endpointInput"])?.ok_or_else(|| {
        bad_input!("it has no request").advise("the endpoint's CaptureOptions must have Input")
    })?;
    let reply = body_in(&line["captureData"]["endpointOutput"])?;
    let accept = reply.as_ref().map(|reply| ("accept", reply.content_type.as_str()));
    let attributes = about["customAttributes"][0].as_str();
    let attributes = attributes.map(|value| ("x-amzn-sagemaker-custom-attributes", value));
    let headers = accept.into_iter().chain(attributes);
    let headers = headers.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let id = about["inferenceId"].as_str().or(about["eventId"].as_str());
    let id = id.map_or(place, String::from);
    Ok(Recorded { id, path: INVOCATIONS.into(), headers, request, reply })
}
