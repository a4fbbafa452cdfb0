//! gRPC's inference messages as v2 bodies with binary tensors, and back. The two say the same, so
//! one decoder checks both, for every kind of model.

use std::collections::HashMap;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::proto::{
    InferParameter, InferTensorContents, ModelInferRequest, ModelInferResponse,
    infer_parameter::ParameterChoice, model_infer_response::InferOutputTensor,
};
use crate::{
    codec::{self, Whole},
    error::{Error, Kind, Result, quoted},
    tensor::{Datatype, Element, write_strings},
};

/// The body, and the length of its JSON.
pub fn to_body(message: ModelInferRequest) -> Result<(Bytes, usize)> {
    let ModelInferRequest { parameters, inputs, outputs, raw_input_contents: raw, .. } = message;
    codec::v2::check_counts(inputs.len(), outputs.len())?;
    if !raw.is_empty() && raw.len() != inputs.len() {
        let (raw, inputs) = (raw.len(), inputs.len());
        return Err(Error::bad_input(format!(
            "raw_input_contents has {raw} entries for {inputs} inputs"
        )));
    }
    let (mut described, mut parts, mut raw) = (Vec::new(), Vec::new(), raw.into_iter());
    for input in inputs {
        let contents = input.contents.unwrap_or_default();
        let data = match raw.next() {
            Some(raw) if count(&contents) == 0 => Ok(raw),
            Some(_) => Err(Error::bad_input(
                "it has contents, which cannot be mixed with raw_input_contents",
            )),
            None => to_raw(&input.datatype, &contents).map(Bytes::from),
        };
        let data = data.map_err(|error| error.at(format_args!("input {}", quoted(&input.name))))?;
        let parameters = to_json(input.parameters, "binary_data_size", data.len().into());
        described.push(json!({"name": input.name, "datatype": input.datatype, "shape": input.shape, "parameters": parameters}));
        parts.push(data);
    }
    let outputs = outputs.into_iter().map(|output| {
        json!({"name": output.name, "parameters": to_json(output.parameters, "binary_data", true.into())})
    });
    let parameters = to_json(parameters, "binary_data_output", true.into());
    let json = json!({"parameters": parameters, "inputs": described, "outputs": outputs.collect::<Value>()}).to_string();
    let json_length = json.len();
    parts.insert(0, json.into());
    Ok((parts.concat().into(), json_length))
}

/// The parameters, with one of them set.
fn to_json(
    parameters: HashMap<String, InferParameter>,
    name: &str,
    value: Value,
) -> Map<String, Value> {
    let convert = |choice| match choice {
        ParameterChoice::BoolParam(value) => Value::from(value),
        ParameterChoice::Int64Param(value) => value.into(),
        ParameterChoice::StringParam(value) => value.into(),
        ParameterChoice::DoubleParam(value) => value.into(),
        ParameterChoice::Uint64Param(value) => value.into(),
    };
    let given = parameters
        .into_iter()
        .filter_map(|(name, parameter)| Some((name, convert(parameter.parameter_choice?))));
    given.chain([(name.to_owned(), value)]).collect()
}

fn count(all: &InferTensorContents) -> usize {
    let whole = all.int_contents.len()
        + all.int64_contents.len()
        + all.uint_contents.len()
        + all.uint64_contents.len();
    whole
        + all.bool_contents.len()
        + all.fp32_contents.len()
        + all.fp64_contents.len()
        + all.bytes_contents.len()
}

fn to_raw(datatype: &str, all: &InferTensorContents) -> Result<Vec<u8>> {
    fn whole<T: Copy + Into<i128>>(
        values: &[T],
        datatype: Datatype,
        raw: &mut Vec<u8>,
    ) -> Result<usize> {
        match values.iter().position(|&value| !datatype.write(Element::Integer(value.into()), raw))
        {
            Some(index) => Err(Error::bad_input(format!("value {index} does not fit {datatype}"))),
            None => Ok(values.len()),
        }
    }
    fn each<T>(values: &[T], write: impl FnMut(&T)) -> usize {
        values.iter().for_each(write);
        values.len()
    }
    let mut raw = Vec::new();
    let (field, written) = match (datatype != "BYTES").then(|| datatype.parse()).transpose()? {
        None => {
            write_strings(&all.bytes_contents, &mut raw);
            ("bytes_contents", all.bytes_contents.len())
        }
        Some(Datatype::Fp32) => {
            ("fp32_contents", each(&all.fp32_contents, |value| raw.extend(value.to_le_bytes())))
        }
        Some(Datatype::Fp64) => {
            ("fp64_contents", each(&all.fp64_contents, |value| raw.extend(value.to_le_bytes())))
        }
        Some(Datatype::Fp16 | Datatype::Bf16) => ("raw_input_contents", 0),
        Some(own @ Datatype::Bool) => ("bool_contents", whole(&all.bool_contents, own, &mut raw)?),
        Some(own @ Datatype::Int64) => {
            ("int64_contents", whole(&all.int64_contents, own, &mut raw)?)
        }
        Some(own @ Datatype::Uint64) => {
            ("uint64_contents", whole(&all.uint64_contents, own, &mut raw)?)
        }
        Some(own @ (Datatype::Int8 | Datatype::Int16 | Datatype::Int32)) => {
            ("int_contents", whole(&all.int_contents, own, &mut raw)?)
        }
        Some(own @ (Datatype::Uint8 | Datatype::Uint16 | Datatype::Uint32)) => {
            ("uint_contents", whole(&all.uint_contents, own, &mut raw)?)
        }
    };
    match written == count(all) {
        true => Ok(raw),
        false => {
            Err(Error::bad_input(format!("the values of a {datatype} tensor belong in {field}")))
        }
    }
}

/// `whole` must have only binary outputs.
pub fn from_body(whole: Whole) -> Result<ModelInferResponse> {
    #[derive(Deserialize)]
    struct Reply {
        model_name: String,
        #[serde(default)]
        model_version: String,
        id: String,
        outputs: Vec<Output>,
    }
    #[derive(Deserialize)]
    struct Output {
        name: String,
        datatype: String,
        shape: Vec<i64>,
        parameters: Parameters,
    }
    #[derive(Deserialize)]
    struct Parameters {
        binary_data_size: usize,
    }

    let mut binary = Bytes::from(whole.body);
    let json = binary.split_to(whole.json_length.unwrap_or(binary.len()));
    let Reply { model_name, model_version, id, outputs } = serde_json::from_slice(&json)
        .map_err(|error| Error::new(Kind::Internal, format!("the reply is malformed: {error}")))?;
    let split = |Output { name, datatype, shape, parameters }| {
        (
            InferOutputTensor { name, datatype, shape, ..Default::default() },
            binary.split_to(parameters.binary_data_size),
        )
    };
    let (outputs, raw_output_contents) = outputs.into_iter().map(split).unzip();
    Ok(ModelInferResponse {
        model_name,
        model_version,
        id,
        outputs,
        raw_output_contents,
        ..Default::default()
    })
}
