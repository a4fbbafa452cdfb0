//! NumPy's `.npy` format.

use berth_core::{
    bad_input, bail,
    error::{Error, Place, Result, quoted},
    format::NPY_MAGIC,
    tensor::{Datatype, Element, HostTensor},
};
use bytes::Bytes;
use npyz::{DType, Endianness, NpyHeader, TypeChar, WriterBuilder};

/// NumPy's own limit on a header that it will read.
const MAX_HEADER_LENGTH: usize = 10_000;

pub fn decode(body: &Bytes) -> Result<HostTensor> {
    check_header_is_plain(body)?;
    let mut data = &body[..];
    let header = NpyHeader::from_reader(&mut data)
        .map_err(|error| bad_input!("invalid npy header: {}", quoted(&error.to_string())))?;
    let (datatype, endianness) = datatype_of(&header.dtype())?;
    let shape = header.shape().iter().map(|&size| size as usize).collect();
    let tensor = HostTensor::new(datatype, shape, body.slice_ref(data))
        .map_err(|error| error.at(Place::Named("npy".to_owned())))?;
    let mut data = tensor.data().clone();
    if endianness == Endianness::Big {
        data = data.chunks(datatype.size()).flat_map(|bytes| bytes.iter().rev().copied()).collect();
    }
    let strides = Vec::from_iter(header.strides().iter().map(|&stride| stride as usize));
    HostTensor::strided(datatype, tensor.shape().to_vec(), &strides, &data)
        .ok_or_else(|| bad_input!("npy: its order does not fit its data"))
}

/// npyz allocates the length that a header claims, and parses nested brackets recursively.
fn check_header_is_plain(body: &[u8]) -> Result<()> {
    let header = match body.strip_prefix(NPY_MAGIC) {
        Some([1, _, a, b, rest @ ..]) => rest.get(..u16::from_le_bytes([*a, *b]).into()),
        Some([_, _, a, b, c, d, rest @ ..]) => {
            rest.get(..u32::from_le_bytes([*a, *b, *c, *d]) as usize)
        }
        _ => bail!("the body is not an npy file"),
    };
    let header = header.filter(|header| header.len() <= MAX_HEADER_LENGTH);
    let header = header.ok_or_else(|| bad_input!("the npy header is cut short or too long"))?;
    if header.iter().filter(|byte| b"([{".contains(byte)).count() > 2 {
        bail!("a structured npy array is not a tensor; send a plain array of numbers");
    }
    Ok(())
}

fn datatype_of(dtype: &DType) -> Result<(Datatype, Endianness)> {
    let unsupported = || {
        let dtype = quoted(&dtype.descr());
        bad_input!("npy dtype {dtype} is not a tensor's; send booleans, integers or floats")
    };
    let DType::Plain(plain) = dtype else { return Err(unsupported()) };
    let datatype = match (plain.type_char(), plain.size_field()) {
        (TypeChar::Bool, 1) => Datatype::Bool,
        (TypeChar::Uint, 1) => Datatype::Uint8,
        (TypeChar::Uint, 2) => Datatype::Uint16,
        (TypeChar::Uint, 4) => Datatype::Uint32,
        (TypeChar::Uint, 8) => Datatype::Uint64,
        (TypeChar::Int, 1) => Datatype::Int8,
        (TypeChar::Int, 2) => Datatype::Int16,
        (TypeChar::Int, 4) => Datatype::Int32,
        (TypeChar::Int, 8) => Datatype::Int64,
        (TypeChar::Float, 2) => Datatype::Fp16,
        (TypeChar::Float, 4) => Datatype::Fp32,
        (TypeChar::Float, 8) => Datatype::Fp64,
        _ => return Err(unsupported()),
    };
    Ok((datatype, plain.endianness()))
}

/// Widens to `<f8` or `<i8`, as SageMaker's PyTorch container does.
pub fn encode(tensor: &HostTensor) -> Result<Vec<u8>> {
    let whole = |element| if let Element::Integer(value) = element { value } else { 0 };
    let written = match tensor.datatype() {
        Datatype::Bool => write(tensor, |element| element == Element::Bool(true)),
        Datatype::Uint64 => write(tensor, |element| whole(element) as u64),
        datatype if datatype.is_float() => write(tensor, Element::as_f64),
        _ => write(tensor, |element| whole(element) as i64),
    };
    written.map_err(|error| Error::internal(format!("cannot write npy: {error}")))
}

fn write<T: npyz::AutoSerialize>(
    tensor: &HostTensor,
    widen: impl Fn(Element) -> T,
) -> std::io::Result<Vec<u8>> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let mut body = Vec::with_capacity(128 + tensor.elements().len() * size_of::<T>());
    let mut writer =
        npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut body).begin_nd()?;
    writer.extend(tensor.elements().map(widen))?;
    writer.finish()?;
    Ok(body)
}
