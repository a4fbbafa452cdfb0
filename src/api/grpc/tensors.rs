//! gRPC's inference messages to core's types, and back.

use std::collections::HashMap;

use berth_codec::{
    Fields, Heading,
    kserve::{
        strings::{StringRequest, Strings},
        unread::pass_over,
        v2::{self, TensorRequest},
        wanted::{Wanted, check_counts},
    },
};
use berth_core::{
    bad_input, bail,
    error::{Place, Result},
    infer::{Form, Input, Request, Values},
    tensor::{Content, Datatype, Element, HostTensor, Named, check_string_count, split_strings},
};
use berth_serve::{Reading, dispatch::Target, registry::Service};
use bytes::Bytes;
use serde_json::Value;

use super::proto::{
    InferParameter, InferTensorContents, ModelInferRequest, ModelInferResponse,
    infer_parameter::ParameterChoice, model_infer_request::InferInputTensor,
    model_infer_response::InferOutputTensor,
};
use crate::v2::Transport;

type Parameters = HashMap<String, InferParameter>;

impl Transport for ModelInferRequest {
    type Reply = ModelInferResponse;

    /// Its numbers were charged before it was decoded. Its strings may hold JSON.
    fn cost(&self, _: Service) -> usize {
        let contents = self.inputs.iter().flat_map(|input| &input.contents);
        let contents = contents.flat_map(|all| &all.bytes_contents);
        let strings = self.raw_input_contents.iter().filter(|_| self.has_strings()).chain(contents);
        strings.map(|bytes| Reading::Values.cost(bytes)).sum()
    }

    fn has_strings(&self) -> bool {
        self.inputs.iter().any(|input| input.datatype == "BYTES")
    }

    fn tensors(self, _: &Target) -> Result<TensorRequest> {
        let wanted = wanted(&self)?;
        let mut fields = fields_of(&self.parameters)?;
        let adapter = fields.take::<String>("adapter")?.filter(|name| !name.is_empty());
        let outputs = self.outputs.iter().flat_map(|output| output.parameters.keys());
        let outputs = outputs.filter(|name| *name != "classification");
        let inputs = self.inputs.iter().flat_map(|input| input.parameters.keys());
        let names =
            self.parameters.keys().filter(|name| *name != "adapter").chain(outputs).chain(inputs);
        pass_over(names.filter(|name| !name.starts_with("binary_data")))?;
        let inputs = each_input(self, |input, raw| {
            let values = Values::typed(read_numbers(&input, raw)?);
            Ok(Input { name: input.name, values })
        })?;
        Ok(TensorRequest { request: Request { inputs, form: Form::Shaped }, adapter, wanted })
    }

    fn strings(self, _: &Target) -> Result<StringRequest> {
        let request = with_fields(self, read_strings)?;
        check_string_count(request.inputs.iter().map(|input| input.elements.len()).sum())?;
        Ok(request)
    }

    fn mixed(self, _: &Target) -> Result<StringRequest<Named>> {
        let request = with_fields(self, |input, raw| match input.datatype.as_str() {
            "BYTES" => read_strings(input, raw).map(Named::from),
            _ => Ok(Named {
                content: Content::Numbers(read_numbers(&input, raw)?),
                name: input.name,
            }),
        })?;
        let strings = request.inputs.iter().map(|input| match &input.content {
            Content::Strings { elements, .. } => elements.len(),
            Content::Numbers(_) => 0,
        });
        check_string_count(strings.sum()).map(|()| request)
    }

    fn encode(
        heading: &Heading,
        outputs: Vec<Named>,
        wanted: &Wanted,
    ) -> Result<ModelInferResponse> {
        let mut response = ModelInferResponse {
            model_name: heading.model.clone(),
            model_version: heading.version.clone().unwrap_or_default(),
            id: heading.id.clone(),
            ..Default::default()
        };
        for (Named { name, content }, _) in wanted.choose(&outputs)? {
            // tonic copies it into its own buffer.
            heading.memory.charge(response.raw_output_contents.push_mut(content.to_raw()).len())?;
            response.outputs.push(InferOutputTensor {
                name: name.clone(),
                datatype: content.datatype_name().into(),
                shape: content.shape().iter().map(|&size| size as i64).collect(),
                ..Default::default()
            });
        }
        Ok(response)
    }
}

impl ModelInferRequest {
    /// Clients of Triton's vLLM backend send switches as inputs.
    pub fn take_switch(&mut self, name: &str) -> Option<bool> {
        let index =
            self.inputs.iter().position(|input| input.name == name && input.datatype == "BOOL")?;
        let typed = self.inputs.remove(index).contents.unwrap_or_default().bool_contents;
        let raw =
            (index < self.raw_input_contents.len()).then(|| self.raw_input_contents.remove(index));
        Some(raw.map_or(typed == [true], |raw| raw[..] == [1]))
    }
}

fn read_numbers(input: &InferInputTensor, raw: Option<Bytes>) -> Result<HostTensor> {
    let shape = v2::shape_of(&input.shape)?;
    let datatype = input.datatype.parse()?;
    let typed = || to_raw(datatype, input.contents.as_ref().unwrap_or(&Default::default()));
    HostTensor::new(datatype, shape, raw.map_or_else(typed, Ok)?)
}

fn read_strings(input: InferInputTensor, raw: Option<Bytes>) -> Result<Strings> {
    Strings::check_datatype(&input.datatype)?;
    let contents = input.contents.unwrap_or_default();
    check_field(&contents, contents.bytes_contents.len(), "BYTES", "bytes_contents")?;
    let elements = raw.map_or(Ok(contents.bytes_contents), split_strings)?;
    Strings::of_stated(input.name, &input.shape, elements)
}

fn with_fields<T>(
    message: ModelInferRequest,
    read: fn(InferInputTensor, Option<Bytes>) -> Result<T>,
) -> Result<StringRequest<T>> {
    let wanted = wanted(&message)?;
    let mut fields = Fields::default();
    let of_inputs = message.inputs.iter().map(|input| &input.parameters);
    for parameters in of_inputs.chain([&message.parameters]) {
        fields.add(fields_of(parameters)?.into_value())?;
    }
    Ok(StringRequest { inputs: each_input(message, read)?, fields, wanted })
}

fn wanted(message: &ModelInferRequest) -> Result<Wanted> {
    check_counts(message.inputs.len(), message.outputs.len())?;
    let mut wanted = Wanted::all(true);
    for output in &message.outputs {
        wanted.add(
            output.name.clone(),
            None,
            fields_of(&output.parameters)?.take("classification")?,
        )?;
    }
    Ok(wanted)
}

/// Gives `read` each input, and its entry of `raw_input_contents` if there are any.
fn each_input<T>(
    message: ModelInferRequest,
    read: impl Fn(InferInputTensor, Option<Bytes>) -> Result<T>,
) -> Result<Vec<T>> {
    let ModelInferRequest { inputs, raw_input_contents: raw, .. } = message;
    if !raw.is_empty() && raw.len() != inputs.len() {
        bail!("raw_input_contents has {} entries for {} inputs", raw.len(), inputs.len());
    }
    let mut raw = raw.into_iter();
    let one = |input: InferInputTensor| {
        let place = Place::Input(input.name.clone());
        let raw = raw.next();
        let outcome = if raw.is_some() && input.contents.as_ref().is_some_and(|all| count(all) > 0)
        {
            Err(bad_input!("it has contents, which cannot be mixed with raw_input_contents"))
        } else {
            read(input, raw)
        };
        outcome.map_err(|error| error.at(place))
    };
    inputs.into_iter().map(one).collect()
}

/// Without those of REST's binary extension, which some clients send here too.
fn fields_of(parameters: &Parameters) -> Result<Fields> {
    let convert = |(name, parameter): (&String, &InferParameter)| {
        let value = match parameter.parameter_choice.clone()? {
            ParameterChoice::BoolParam(value) => Value::from(value),
            ParameterChoice::Int64Param(value) => value.into(),
            ParameterChoice::StringParam(value) => value.into(),
            ParameterChoice::DoubleParam(value) => value.into(),
            ParameterChoice::Uint64Param(value) => value.into(),
        };
        (!name.starts_with("binary_data")).then(|| (name.clone(), value))
    };
    Fields::of(parameters.iter().filter_map(convert).collect())
}

fn count(all: &InferTensorContents) -> usize {
    let signed = all.int_contents.len() + all.int64_contents.len();
    let unsigned = all.uint_contents.len() + all.uint64_contents.len();
    let floats = all.fp32_contents.len() + all.fp64_contents.len();
    signed + unsigned + floats + all.bool_contents.len() + all.bytes_contents.len()
}

/// `field` has this many of the values, and must have them all.
fn check_field(all: &InferTensorContents, held: usize, datatype: &str, field: &str) -> Result<()> {
    if held != count(all) {
        bail!("the values of a {datatype} tensor belong in {field}");
    }
    Ok(())
}

fn to_raw(datatype: Datatype, all: &InferTensorContents) -> Result<Bytes> {
    fn whole<T: Copy + Into<i128>>(values: &[T], datatype: Datatype) -> Result<Vec<u8>> {
        let mut raw = Vec::new();
        for (index, &value) in values.iter().enumerate() {
            if !datatype.write(Element::Integer(value.into()), &mut raw) {
                bail!("value {index} does not fit {datatype}");
            }
        }
        Ok(raw)
    }
    use Datatype::*;
    let (field, raw) = match datatype {
        Fp32 => ("fp32_contents", bytemuck::cast_slice(&all.fp32_contents).to_vec()),
        Fp64 => ("fp64_contents", bytemuck::cast_slice(&all.fp64_contents).to_vec()),
        Fp16 | Bf16 => ("raw_input_contents", Vec::new()),
        Bool => ("bool_contents", whole(&all.bool_contents, datatype)?),
        Int64 => ("int64_contents", whole(&all.int64_contents, datatype)?),
        Uint64 => ("uint64_contents", whole(&all.uint64_contents, datatype)?),
        Int8 | Int16 | Int32 => ("int_contents", whole(&all.int_contents, datatype)?),
        Uint8 | Uint16 | Uint32 => ("uint_contents", whole(&all.uint_contents, datatype)?),
    };
    check_field(all, raw.len() / datatype.size(), datatype.name(), field)?;
    Ok(raw.into())
}
