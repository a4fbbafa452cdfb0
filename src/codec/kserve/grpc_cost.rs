//! The memory that a request takes once it is decoded, where two bytes can become hundreds.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

const COPIES: usize = 4;
/// An input, an output or a parameter, as a struct and then as JSON.
const ENTRY: usize = 600;
const AXIS: usize = 160;
const STRING: usize = 100;
/// A number that may have come in one byte.
const NUMBER: usize = 24;

#[derive(Clone, Copy)]
enum Part {
    Request,
    Input,
    Output,
    Contents,
}

pub fn of_message(message: &[u8]) -> usize {
    COPIES * message.len() + of_fields(message, Part::Request)
}

/// The tags are those of `inference.proto`. Decoding stops at the same fault as this does.
fn of_fields(mut rest: &[u8], part: Part) -> usize {
    let numbers = |packed: &[u8]| packed.iter().filter(|byte| byte.is_ascii()).count().max(1);
    let cost = |(tag, inner)| match (part, tag) {
        (Part::Request, 5) => ENTRY + of_fields(inner, Part::Input),
        (Part::Request, 6) => ENTRY + of_fields(inner, Part::Output),
        (Part::Input, 3) => AXIS * numbers(inner),
        (Part::Input, 5) => of_fields(inner, Part::Contents),
        (Part::Contents, ..=5) => NUMBER * numbers(inner),
        (Part::Contents, 6 | 7) => NUMBER,
        (Part::Contents, _) => STRING,
        _ => ENTRY,
    };
    std::iter::from_fn(|| next_field(&mut rest)).map(cost).sum()
}

/// Its tag, and its bytes if it has a length.
fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (tag, wire_type) = decode_key(rest).ok()?;
    if wire_type != WireType::LengthDelimited {
        skip_field(wire_type, tag, rest, DecodeContext::default()).ok()?;
        return Some((tag, &[][..]));
    }
    let length = usize::try_from(decode_varint(rest).ok()?).ok()?;
    Some((tag, rest.split_off(..length)?))
}
