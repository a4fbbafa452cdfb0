use std::sync::Arc;

use berth_core::guidance::{Guidance, Part, Tools};
use proptest::{prelude::*, sample::select};

use super::{Parser, Reader, ReplyFormat};

/// What a chat template of each format has.
const SIGNS: [&str; 8] = [
    "<tool_call></think>",
    "<tool_call><function=<parameter=",
    "<|start_header_id|>\"parameters\"",
    "[TOOL_CALLS][/THINK]",
    "[TOOL_CALLS][ARGS]",
    "<|start_of_role|><|tool_call|>",
    "<|tool_call>",
    "<|channel|>analysis<|message|>",
];
const PIECES: &str = r#"<think>,</think>,<tool_call>,</tool_call>,<function=f>,</function>,<parameter=a>,
    </parameter>,{"name": "f"},{"name": "f"} ,{},},{,[,],",[TOOL_CALLS],f[ARGS],[THINK],[/THINK],<|tool_call|>,
    <|tool_call>call:f,<tool_call|>,<|"|>,<|channel|>analysis<|message|>,<|end|>, to=functions.f<|message|>,
    <, ,é,a"#;

fn parse(signs: &str, pieces: &[&str]) -> Vec<Part> {
    let format = ReplyFormat::new(None, signs).unwrap();
    let tools = Some(Tools { is_parallel: true, ..Tools::default() });
    let guidance = Guidance { tools, is_message: true, ..Guidance::default() };
    let mut parser = Parser::after("", &format, Arc::new(Reader::new(&format, &guidance).unwrap()));
    let mut parts = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        parser
            .push(piece, index + 1 == pieces.len())
            .iter()
            .for_each(|part| part.add_to(&mut parts));
    }
    parts
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn the_parts_do_not_depend_on_the_pieces(
        signs in select(&SIGNS[..]),
        pieces in prop::collection::vec(select(Vec::from_iter(PIECES.split(','))), 1..40),
    ) {
        let text = pieces.concat();
        let whole = parse(signs, &[&text]);
        prop_assert_eq!(&parse(signs, &pieces), &whole);
        prop_assert_eq!(&parse(signs, &Vec::from_iter(text.split(""))), &whole);
    }
}

#[test]
fn a_mark_counts_as_soon_as_it_is_whole() {
    let format = ReplyFormat::new(None, "</think>").unwrap();
    let reader = Reader::new(&format, &Guidance { is_message: true, ..Guidance::default() });
    let mut parser = Parser::after("a <think> b\n<think>\n", &format, Arc::new(reader.unwrap()));
    assert!(parser.is_reasoning());
    assert_eq!(parser.push("So </think", false), [Part::Reasoning("So".into())]);
    assert_eq!(parser.push(">", false), []);
    assert!(!parser.is_reasoning());
}
