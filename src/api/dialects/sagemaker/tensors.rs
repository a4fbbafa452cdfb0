//! `/invocations` for a model that takes tensors.

use berth_codec::{
    CsvHeader, Decoded, Heading,
    media::{self, Accept},
};
use berth_core::{
    bail,
    error::Result,
    format::Format,
    infer::{Form, Response},
};
use berth_serve::dispatch::{Exchange, Target};

use super::invocation::Invocation;
use crate::http::Outgoing;

pub fn decode(invocation: Invocation, target: &Target) -> Result<Exchange<Outgoing>> {
    let Target { model, context, .. } = target;
    let given = invocation.media?;
    let accept = Accept::parse(invocation.accept.as_deref())?;
    let format = given.format.or_else(|| Format::recognise(&invocation.body));
    let format = format.ok_or_else(|| media::unsupported("the body needs a Content-Type"))?;
    let header =
        CsvHeader { names: model.settings.csv_header.as_deref(), is_present: given.has_header };
    let Decoded { request, framing, options } =
        target.decode_tensors(format, &invocation.body, header)?;
    if let Some(other) =
        options.model.filter(|name| *name != model.name && context.app.registry.has(name))
    {
        bail!("to reach model {other}, name it in X-Amzn-SageMaker-Target-Model");
    }
    let usual = if format == Format::JsonLines { format } else { Format::Json };
    let default = context.app.settings.default_accept.unwrap_or(usual);
    // A request that was JSON Lines under JSON's name is answered in the same way.
    let json_means_lines = framing.json_lines && format == Format::Json;
    let first = request.inputs.first().filter(|_| request.form == Form::Records);
    let records = first.and_then(|input| input.values.tensor.rows());

    let encode = move |heading: &Heading, response: Response| {
        let (mut format, media_type) =
            accept.choose(default, |format| berth_codec::can_encode(format, &response))?;
        if format == Format::Json && json_means_lines {
            format = Format::JsonLines;
        }
        let lines = response.rows().unwrap_or(1);
        if matches!(format, Format::Csv | Format::JsonLines)
            && let Some(records) = records.filter(|&records| records > 1 && records != lines)
        {
            bail!(
                "the model's answer to {records} records has {lines} rows, so the lines would not \
                 match; send one record a request, or ask for application/json"
            );
        }
        Ok(Outgoing::new(
            media_type,
            berth_codec::encode(format, &response, framing, &heading.memory)?,
        ))
    };
    Ok(Exchange::Infer(request, Box::new(encode)))
}
