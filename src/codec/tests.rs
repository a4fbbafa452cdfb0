use std::sync::Arc;

use berth_core::{
    bad_input,
    error::{Kind, Result},
    format::Format,
    infer::{Layout, Response, Values},
    tensor::{Datatype, Element, HostTensor},
};
use bytes::Bytes;
use proptest::prelude::*;

use super::*;

fn decode_as(format: Format, body: impl Into<Bytes>, datatype: Option<Datatype>) -> Result<Values> {
    let hints = Hints { datatype_of: &|_, _| datatype, csv_header: CsvHeader::default() };
    let mut inputs = decode(format, &body.into(), hints)?.request.inputs;
    inputs.pop().map(|input| input.values).ok_or_else(|| bad_input!("no inputs"))
}

#[test]
fn the_fallback_keeps_digits_that_fp32_loses() {
    let values = decode_as(Format::Json, "[9007199254740993, 2.0]", None).unwrap();
    let fallback: Vec<_> = values.fallback.unwrap().elements().collect();
    assert_eq!(fallback, [Element::Integer(9_007_199_254_740_993), Element::Integer(2)]);
    assert_eq!(decode_as(Format::Json, "[1, 2.5]", None).unwrap().fallback, None);
}

#[test]
fn ragged_arrays_are_refused_in_any_order() {
    for body in [
        "[[1],[1,2]]",
        "[[1],2]",
        "[1,[2]]",
        "[[],[1]]",
        "[[1],[]]",
        "[[],1]",
        "[1,[]]",
        "[[[]],[]]",
        "[[],[[]]]",
    ] {
        assert!(decode_as(Format::Json, body, None).is_err(), "{body}");
    }
}

fn tensors() -> impl Strategy<Value = HostTensor> {
    (prop::sample::select(Datatype::ALL.to_vec()), 1..5_usize, 1..5_usize).prop_flat_map(
        |(datatype, rows, columns)| {
            // Clearing one exponent bit keeps floats finite.
            let mask = match datatype {
                Datatype::Bool => 1,
                _ if datatype.is_float() => 0xbf,
                _ => 0xff,
            };
            prop::collection::vec(
                any::<u8>().prop_map(move |byte| byte & mask),
                rows * columns * datatype.size(),
            )
            .prop_map(move |data| HostTensor::new(datatype, vec![rows, columns], data).unwrap())
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]

    #[test]
    fn every_format_keeps_every_value(tensor in tensors()) {
        let response = Response { layout: Arc::new(Layout::Tensor(0)), tensors: vec![tensor.clone()] };
        for format in Format::ALL {
            let body = encode(format, &response, Framing::default(), &berth_core::memory::Permit::unlimited()).unwrap().body;
            let back = decode_as(format, body, Some(tensor.datatype())).unwrap().tensor;
            prop_assert_eq!(back.shape(), tensor.shape());
            prop_assert!(back.elements().eq(tensor.elements()), "{:?}", format);
        }
    }

    #[test]
    fn any_text_is_read_whole_or_refused(body in r#"[\[\]\[\],,;1120.e \n\r"{}:é-]{0,24}"#) {
        for format in Format::ALL {
            match decode_as(format, body.clone(), None) {
                Ok(values) => prop_assert!(values.tensor.elements().len() <= body.len()),
                Err(error) => prop_assert!(matches!(error.kind, Kind::BadInput | Kind::StrayHeader)),
            }
        }
    }
}
