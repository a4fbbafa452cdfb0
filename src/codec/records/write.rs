//! A line for each record, with its ids and its answer or its error.

use berth_core::records::RecordFormat;
use serde_json::{Value, json};

use super::{
    layout::{Layout, Records, Source},
    record::{Content, Id, Record},
};
use crate::{
    csv::{Scope, cell, plain_cell},
    openai::batch,
};

/// `columns` name the cells of an answer in CSV. `id` is that of the body or the file.
pub fn write(records: &Records, format: RecordFormat, columns: &[String], id: &str) -> Vec<u8> {
    let layout = &*records.layout;
    let mut body = Vec::new();
    for record in &records.all {
        match (format, &record.content) {
            (RecordFormat::Csv, _) => write_csv(layout, record, columns, &mut body),
            (_, Content::Header) if layout.scope == Scope::File => continue,
            _ if matches!(layout.source, Source::Requests) => write_response(record, id, &mut body),
            _ => write_json(layout, record, columns, &mut body),
        }
        // A script may answer a file with another, such as an image.
        if !matches!(layout.source, Source::File) || str::from_utf8(&body).is_ok() {
            body.push(b'\n');
        }
    }
    body
}

/// Where bad records are marked, each line ends in an error cell.
fn write_csv(layout: &Layout, record: &Record, columns: &[String], body: &mut Vec<u8>) {
    for index in 0..layout.id_names.len() {
        let id = record.ids.get(index).map(Id::to_text).unwrap_or_default();
        body.extend(plain_cell(&id, b',').into_bytes());
        body.push(b',');
    }
    let error = match &record.content {
        Content::Answer(answer) => {
            body.extend_from_slice(answer);
            String::new()
        }
        Content::Bad(cause) => {
            body.extend(std::iter::repeat_n(b',', columns.len().saturating_sub(1)));
            cell(&layout.locate(cause.clone(), record.line).to_string())
        }
        _ => {
            let names = Vec::from_iter(columns.iter().map(|name| cell(name)));
            body.extend(names.join(",").into_bytes());
            "error".to_owned()
        }
    };
    if layout.marks {
        body.push(b',');
        body.extend(error.into_bytes());
    }
}

fn id_of(record: &Record, index: usize) -> String {
    record.ids.get(index).map_or("null".to_owned(), Id::to_json)
}

fn write_json(layout: &Layout, record: &Record, columns: &[String], body: &mut Vec<u8>) {
    let open = |body: &mut Vec<u8>| {
        body.push(b'{');
        for (index, name) in layout.id_names.iter().enumerate() {
            body.extend(
                format!("{}:{},", Value::from(&name[..]), id_of(record, index)).into_bytes(),
            );
        }
    };
    match &record.content {
        Content::Answer(answer) if layout.id_names.is_empty() => body.extend_from_slice(answer),
        Content::Answer(answer) => {
            open(body);
            body.extend([br#""output":"#, &answer[..], b"}"].concat());
        }
        Content::Bad(cause) => {
            open(body);
            let cause = Value::from(cause.to_string());
            body.extend(format!(r#""error":{cause},"line":{}}}"#, record.line).into_bytes());
        }
        _ => body.extend(json!({"header": columns}).to_string().into_bytes()),
    }
}

fn write_response(record: &Record, id: &str, body: &mut Vec<u8>) {
    let outcome = match &record.content {
        Content::Answer(answer) => Ok(&answer[..]),
        Content::Bad(error) => Err(error),
        _ => return,
    };
    batch::write(&format!("{id}-{}", record.line), &id_of(record, 0), outcome, body);
}
