//! Each parser may refuse its input, but must not panic, hang or take much memory.

use std::{
    io::{Cursor, Write},
    path::PathBuf,
    sync::{LazyLock, OnceLock},
};

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{
    codec::{
        self, CsvHeader, Fields, Format, Hints,
        columns::{Cells, Expected},
        generation::{invocations, oip},
        records::{self, Sheet},
        tasks::{self, Purpose, images, pipeline},
        v2,
    },
    config::{self, InvocationsFormat, Models, Platform, RecordSettings, Settings},
    grpc_cost, media, package, pickle,
    task::Task,
    tensor::Datatype,
    text,
    workflow::{Datum, Template},
};

pub fn named(name: &str) -> fn(&[u8]) {
    match name {
        "tensors" => tensors,
        "records" => lines,
        "v2" => open_inference,
        "generation" => generation,
        "tasks" => task,
        "headers" => headers,
        "protobuf" => |data| _ = grpc_cost::of_message(data),
        "settings" => settings,
        "workflows" => workflows,
        "pickle" => state_dict,
        "package" => compiled_package,
        _ => panic!("PARSER names no parser"),
    }
}

/// What is read can be written, in every format that holds it.
fn tensors(data: &[u8]) {
    let body = Bytes::copy_from_slice(data);
    for (format, datatype) in Format::ALL.into_iter().flat_map(|format| {
        [None, Some(Datatype::Uint8), Some(Datatype::Fp16)].map(|datatype| (format, datatype))
    }) {
        let hints = Hints { datatype_of: &|_, _| datatype, csv_header: CsvHeader::default() };
        let Ok(decoded) = codec::decode(format, &body, hints) else { continue };
        let Ok(response) = Datum::of_inputs(decoded.request.inputs).to_response() else { continue };
        for format in Format::ALL.into_iter().filter(|&own| codec::can_encode(own, &response)) {
            _ = codec::encode(format, &response, decoded.framing);
        }
    }
}

/// N records give N lines.
fn lines(data: &[u8]) {
    let [choice, data @ ..] = data else { return };
    let Ok((text, spoiled)) = records::decode_text(data, 0, true) else { return };
    let (names, is_set) = (["id", "a", "b"].map(String::from), |bit: u8| choice >> bit & 1 == 1);
    let settings = RecordSettings {
        marks: true,
        input_columns: is_set(0).then(|| vec!["2-3".into()]),
        id_columns: Vec::from_iter(is_set(1).then(|| "1".into())),
    };
    let header = CsvHeader { names: is_set(2).then_some(&names), is_present: is_set(3) };
    let sheets = [Cells::Numbers, Cells::Text, Cells::TextOrPair, Cells::Pair].map(|takes| {
        let expected = Expected { header, settings: &settings, takes, has_tabs: is_set(4) };
        Sheet::from_csv(&text, expected, &OnceLock::new()).ok()
    });
    for mut sheet in sheets.into_iter().flatten().chain([Sheet::from_json(&text)]) {
        sheet.spoil(&spoiled);
        for format in [Format::Csv, Format::JsonLines] {
            let body = sheet.write(format, &names, true);
            assert_eq!(memchr::memchr_iter(b'\n', &body).count(), sheet.records.len());
        }
    }
}

/// Binary tensors follow the first line.
fn with_json_length(data: &[u8]) -> (Bytes, Option<usize>) {
    (Bytes::copy_from_slice(data), memchr::memchr(b'\n', data).map(|end| end + 1))
}

fn open_inference(data: &[u8]) {
    let (body, json_length) = with_json_length(data);
    _ = v2::decode_any(&body, json_length, drop);
    _ = oip::infer(&body, json_length, drop);
    _ = [true, false].map(|images| tasks::kserve::infer(&body, json_length, images, drop));
}

fn generation(data: &[u8]) {
    _ = (oip::generate(data, false, drop), oip::predict(data));
    let Ok(body) = serde_json::from_slice::<Value>(data) else { return };
    for format in [InvocationsFormat::Lmi, InvocationsFormat::Tgi] {
        _ = invocations::decode_value(body.clone(), format);
    }
}

fn task(data: &[u8]) {
    const TASKS: [Task; 6] = [
        Task::TextClassification,
        Task::TokenClassification,
        Task::QuestionAnswering,
        Task::FillMask,
        Task::ZeroShot,
        Task::SentenceEmbedding,
    ];
    _ = (images::are_in_json(data), images::from_bytes(Bytes::copy_from_slice(data)));
    _ = images::from_form(Bytes::copy_from_slice(data), "multipart/form-data; boundary=b");
    _ = codec::image::decode(data, &USUAL.usual.max_image_pixels);
    _ = Fields::parse(data)
        .map(|own| (tasks::openai::embeddings(own.clone()), tasks::openai::rerank(own)));
    for takes_images in [true, false] {
        _ = tasks::kserve::predict(data, takes_images);
        let Ok(body) = serde_json::from_slice(data) else { return };
        let (purpose, format) = (Purpose::Own, Format::Json);
        let style = pipeline::Style { takes_images, purpose, format, is_record: false };
        if let Ok(exchange) = pipeline::decode(body, style) {
            _ = TASKS.map(|task| tasks::options::read(exchange.parameters.clone(), task));
        }
    }
}

fn headers(data: &[u8]) {
    let header = String::from_utf8_lossy(data);
    _ = (media::content_type(Some(&header)), media::Accept::parse(Some(&header)));
}

static USUAL: LazyLock<Settings> = LazyLock::new(|| {
    let flags = ["berth", "--threads=1", "--shutdown-delay=1s"].map(String::from);
    Settings::read(config::parse_arguments(flags.into_iter()).1, Platform::default()).unwrap()
});

fn folder_with(name: &str, data: &[u8]) -> PathBuf {
    let folder = PathBuf::from(std::env::var("SCRATCH").unwrap()).join(name);
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(name), data).unwrap();
    folder
}

fn settings(data: &[u8]) {
    for name in [config::MODEL_FILE, config::PROPERTIES_FILE] {
        let folders = [folder_with(name, data)];
        _ = [Models::Tensors, Models::Decoder]
            .map(|kind| USUAL.for_model(&folders, &[], kind, true));
    }
    _ = config::torchserve::read_model_config(&folder_with("a.yaml", data).join("a.yaml"));
    let folder = folder_with("config.properties", data);
    if let Ok(Some(config)) = config::torchserve::ServerConfig::read(&folder) {
        _ = (config.listed(), config.settings_for("a", "1.0"), config.is_default("a", "1.0"));
    }
}

fn workflows(data: &[u8]) {
    if let Ok(Some(graph)) = config::read_graph(&folder_with(config::MODEL_FILE, data)) {
        _ = graph.drawing();
    }
    let Ok(Ok(template)) = text::decode(data).map(|text| Template::read(text.into())) else {
        return;
    };
    _ = template.fill(&[("input".into(), Datum::json(json!({"a": [1, {"b": "c"}]})))]);
}

fn zipped(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, data) in files {
        archive.start_file(*name, stored).unwrap();
        archive.write_all(data).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn state_dict(data: &[u8]) {
    _ = pickle::read_state_dict(&zipped(&[("a/data.pkl", data), ("a/data/0", &[0; 24])]).into());
}

fn compiled_package(data: &[u8]) {
    let names =
        ["a.so", "a.wrapper.cpp", "a.kernel.cpp"].map(|end| format!("a/data/aotinductor/m/{end}"));
    let file = zipped(&names.each_ref().map(|name| (name.as_str(), data)));
    _ = package::inspect(&folder_with("a.pt2", &file).join("a.pt2"));
    _ = package::layout(&String::from_utf8_lossy(data));
}
