//! Each parser may refuse its input, but must not panic, hang or take much memory.

use std::{
    io::{Cursor, Write},
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use berth_checkpoint::{
    decoder, package, pickle,
    reply::{Parser, Reader, ReplyFormat},
};
use berth_codec::{
    self as codec, CsvHeader, Fields, Hints,
    kserve::{self, grpc_cost, strings},
    media, openai,
    records::{self, Cells, Expected, Layout, Records, Scope},
    sagemaker::{self, tasks::Style},
    tasks::{self, Purpose, form, images},
    workflow::{Datum, Graph, Template},
};
use berth_config::{self as config, Platform, Settings};
use berth_core::{
    format::{Format, InvocationsFormat},
    guidance::{Guidance, Tools},
    kind::ModelKind,
    records::{HeaderLine, RecordFormat, RecordSettings},
    task::Task,
    tensor::Datatype,
    text,
};
use bytes::Bytes;
use serde_json::{Map, Value, json};

pub fn named(name: &str) -> fn(&[u8]) {
    match name {
        "tensors" => tensors,
        "records" => lines,
        "v2" => open_inference,
        "generation" => generation,
        "tasks" => task,
        "recordings" => recording,
        "traffic" => traffic,
        "headers" => headers,
        "protobuf" => |data| _ = grpc_cost::of_message(data),
        "settings" => settings,
        "triton" => triton_config,
        "workflows" => workflows,
        "pickle" => state_dict,
        "gguf" => gguf_file,
        "replies" => reply,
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
        for format in Format::ALL.into_iter().filter(|&format| codec::can_encode(format, &response))
        {
            _ = codec::encode(
                format,
                &response,
                decoded.framing,
                &berth_core::memory::Permit::unlimited(),
            );
        }
    }
}

/// N records give N lines.
fn lines(data: &[u8]) {
    let [choice, data @ ..] = data else { return };
    let names = ["id", "a", "b"].map(String::from);
    let is_set = |bit: u8| choice >> bit & 1 == 1;
    let settings = RecordSettings {
        marks: true,
        input_columns: is_set(0).then(|| vec![if is_set(6) { "a" } else { "2-3" }.into()]),
        id_columns: Vec::from_iter(is_set(1).then(|| if is_set(6) { "id" } else { "1" }.into())),
        are_given: true,
    };
    for takes in [Cells::Numbers, Cells::Text, Cells::TextOrPair, Cells::Pair, Cells::Any] {
        let expected = Expected {
            names: is_set(2).then_some(&names),
            header_line: if is_set(3) { HeaderLine::At(1) } else { HeaderLine::Auto },
            settings: &settings,
            takes,
            keeps_names: false,
            has_tabs: is_set(4),
            scope: if is_set(5) { Scope::File } else { Scope::Piece },
        };
        let as_csv = Records::split(data, |text| Layout::of_csv(text, true, expected));
        let as_json = Records::split(data, |text| Layout::of_json(text, true, expected));
        for records in [as_csv, as_json].into_iter().flatten() {
            let inputs = Vec::from_iter(records.all.iter().filter_map(|one| one.input().cloned()));
            _ = records::decode_rows(&inputs, &records.layout, &|_, _| None);
            _ = records::write(&records, RecordFormat::JsonLines, &names, "");
            let body = records::write(&records, RecordFormat::Csv, &names, "");
            let mut reader = csv::ReaderBuilder::new();
            let mut reader = reader.has_headers(false).flexible(true).from_reader(&body[..]);
            assert_eq!(reader.byte_records().count(), records.all.len());
        }
    }
}

/// Binary tensors follow the first line.
fn open_inference(data: &[u8]) {
    let body = Bytes::copy_from_slice(data);
    let json_length = memchr::memchr(b'\n', data).map(|end| end + 1);
    _ = strings::are_in(&body, json_length);
    _ = kserve::v2::decode(&body, json_length, drop);
    let decode = || strings::decode(&body, json_length, drop);
    if let Ok(request) = decode() {
        _ = request.wanted.check_sole(kserve::generation::OUTPUT);
        _ = kserve::generation::infer(request.inputs, request.fields, &Map::new());
    }
    for takes_files in [true, false] {
        let Ok(request) = decode() else { return };
        _ = kserve::tasks::infer(request.inputs, request.fields, takes_files);
    }
}

fn generation(data: &[u8]) {
    _ = kserve::generation::generate(data, false, &Map::new(), drop);
    _ = kserve::generation::predict(data, &Map::new());
    let Ok(body) = serde_json::from_slice::<Value>(data) else { return };
    _ = Fields::parse(data).and_then(openai::responses::decode);
    _ = Fields::parse(data).and_then(codec::anthropic::decode);
    _ = Fields::parse(data).and_then(codec::tgi::root);
    _ = Fields::parse(data).and_then(codec::vllm::tokenize);
    _ = Fields::parse(data).and_then(codec::vllm::detokenize);
    for format in [InvocationsFormat::Lmi, InvocationsFormat::Tgi] {
        _ = sagemaker::generation::decode(body.clone(), format, Task::Summarization, &Map::new());
    }
}

fn task(data: &[u8]) {
    const TASKS: [Task; 8] = [
        Task::TextClassification,
        Task::TokenClassification,
        Task::QuestionAnswering,
        Task::FillMask,
        Task::ZeroShot,
        Task::SentenceEmbedding,
        Task::ZeroShotImage,
        Task::SpeechRecognition,
    ];
    _ = (images::are_in_json(data), images::from_bytes(Bytes::copy_from_slice(data)));
    _ = form::read(Bytes::copy_from_slice(data), "multipart/form-data; boundary=b");
    _ = codec::image::decode(data, &USUAL.usual.max_image_pixels);
    _ = Fields::parse(data).and_then(openai::tasks::embeddings);
    _ = Fields::parse(data).and_then(openai::tasks::rerank);
    _ = Fields::parse(data).and_then(codec::vllm::classify);
    for task in TASKS.map(Some) {
        _ = Fields::parse(data).and_then(|fields| codec::vllm::score(fields, task));
        _ = Fields::parse(data).and_then(|fields| codec::tei::root(fields, task));
    }
    for takes_files in [true, false] {
        _ = kserve::tasks::predict(data, takes_files);
        let Ok(body) = serde_json::from_slice(data) else { return };
        let style = Style { takes_files, purpose: Purpose::Default, format: Format::Json };
        if let Ok((inputs, _)) = sagemaker::tasks::decode(body, style) {
            _ = TASKS
                .map(|task| tasks::options::read(inputs.parameters.clone(), task, style.purpose));
        }
    }
}

fn recording(data: &[u8]) {
    let file = Bytes::copy_from_slice(data);
    let memory = berth_core::memory::Permit::unlimited();
    _ = codec::audio::decode(file.clone(), 16_000, &USUAL.usual.max_audio_duration, &memory);
    _ = openai::audio::decode(file, "multipart/form-data; boundary=b", false);
}

/// What is saved is read again, and a reply agrees with itself.
fn traffic(data: &[u8]) {
    use codec::replay::{Rules, Traffic, as_line, compare, read_reply};
    let mut traffic = Traffic::default();
    _ = traffic.add_file("a", data);
    for request in traffic.finish() {
        _ = (request.path_for("a"), request.for_adapter("a"), request.is_sampled(true));
        let reply = request.reply.as_ref().unwrap_or(&request.request);
        _ = Traffic::default().add_file("b", as_line(&request, reply).to_string().as_bytes());
        let [own, other] = [reply, &request.request].map(read_reply);
        let rules = Rules {
            tolerance: 0.0,
            min_cosine: 1.0,
            has_vectors: true,
            is_shape_only: false,
            ignored: &[],
        };
        compare(&own, &other, rules);
        assert!(compare(&own, &own, rules).worst.is_none());
    }
}

fn headers(data: &[u8]) {
    let header = String::from_utf8_lossy(data);
    _ = (media::content_type(Some(&header)), media::Accept::parse(Some(&header)));
}

static USUAL: LazyLock<Settings> = LazyLock::new(|| {
    let flags = ["berth", "--threads=1", "--shutdown-delay=1s"].map(String::from);
    let line = config::parse_arguments(flags.into_iter(), &config::Variables::default());
    Settings::read(line.layers, Platform::default()).unwrap()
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
        _ = [ModelKind::Tensors, ModelKind::Decoder]
            .map(|kind| USUAL.for_model(&folders, &[], &[], kind, true));
    }
    _ = config::torchserve::read_model_config(&folder_with("a.yaml", data).join("a.yaml"));
    let folder = folder_with("config.properties", data);
    if let Ok(Some(config)) = config::torchserve::ServerConfig::read(&folder, &Default::default()) {
        _ = (config.listed(), config.settings_for("a", "1.0"), config.is_default("a", "1.0"));
    }
}

fn triton_config(data: &[u8]) {
    use config::triton::{CONFIG_FILE, Config, to_protobuf, with_defaults};
    let Ok(config) = Config::read(&folder_with(CONFIG_FILE, data).join(CONFIG_FILE)) else {
        return;
    };
    _ = (config.versions_among(&[1, 3]), with_defaults(&config.json), to_protobuf(&config.json));
    _ = config.ports().map(|ports| config.settings(&ports));
}

fn workflows(data: &[u8]) {
    let keys = config::read_graph(&folder_with(config::MODEL_FILE, data));
    if let Ok(Ok(Some(graph))) = keys.map(Graph::read) {
        _ = graph.drawing();
    }
    let Ok(Ok(template)) = text::decode(data).map(|text| Template::read(text.into())) else {
        return;
    };
    _ = template.fill(
        &[("input".into(), Datum::json(json!({"a": [1, {"b": "c"}]})))],
        &berth_core::memory::Permit::unlimited(),
    );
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

fn gguf_file(data: &[u8]) {
    _ = decoder::Checkpoint::open(&folder_with("a.gguf", data).join("a.gguf"), None);
}

/// The first line is a chat template or a response template. The rest has the same parts however it is cut.
fn reply(data: &[u8]) {
    let data = String::from_utf8_lossy(data);
    let Some((template, text)) = data.split_once('\n') else { return };
    let own = serde_json::from_str(template).ok();
    let Ok(format) = ReplyFormat::new(own.as_ref(), template) else { return };
    let tools = Some(Tools { is_parallel: true, ..Tools::default() });
    let guidance = Guidance { tools, is_message: true, ..Guidance::default() };
    let Some(reader) = Reader::new(&format, &guidance) else { return };
    let mut parser = Parser::after("", &format, Arc::new(reader));
    let whole = parser.clone().push(text, true);
    let mut parts = Vec::new();
    for piece in text.split("") {
        parser.push(piece, false).iter().for_each(|part| part.add_to(&mut parts));
    }
    parser.push("", true).iter().for_each(|part| part.add_to(&mut parts));
    assert_eq!(parts, whole);
}
