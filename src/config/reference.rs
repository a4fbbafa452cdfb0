//! The manual's page of flags, made from the table of settings.

use berth_core::{error::listed, kind::ModelKind};

use crate::{
    replay::{BENCH_FLAGS, COMPARE_FLAGS},
    table::{Flag, SETTINGS, Setting},
    transform,
};

const KINDS: [(ModelKind, &str); 5] = [
    (ModelKind::Tensors, "tensors"),
    (ModelKind::Decoder, "generators"),
    (ModelKind::Encoder, "encoders"),
    (ModelKind::Python, "Python"),
    (ModelKind::Workflow, "workflows"),
];

pub fn markdown() -> String {
    let rows = |in_model_file: bool| -> String {
        SETTINGS.iter().filter(|setting| setting.in_model_file == in_model_file).map(row).collect()
    };
    let flag_row = |(name, placeholder, help): Flag| {
        format!(
            "| `{}` | {help} |\n",
            format!("--{name} {}", placeholder.replace('|', "\\|")).trim_end()
        )
    };
    format!(
        "# Flags\n\n\
         `make flags` writes this page from `src/config/table.rs`. [Settings](settings.md) says how\n\
         flags, variables and files combine.\n\n\
         ## For the server\n\n| Flag | Default | Meaning |\n|---|---|---|\n{}\n\
         ## For each model\n\nThese are also keys of `berth.toml`, written with `_`.\n\n\
         | Flag | Default | Meaning | Models |\n|---|---|---|---|\n{}\n\
         ## For `berth transform`\n\nThese are only flags.\n\n| Flag | Meaning |\n|---|---|\n{}\n\
         ## For `berth compare`\n\n| Flag | Meaning |\n|---|---|\n{}\n\
         ## For `berth bench`\n\n| Flag | Meaning |\n|---|---|\n{}",
        rows(false),
        rows(true),
        transform::FLAGS.map(flag_row).concat(),
        COMPARE_FLAGS.map(flag_row).concat(),
        BENCH_FLAGS.map(flag_row).concat()
    )
}

fn row(setting: &Setting) -> String {
    let default = setting.default.map(|default| format!("`{default}`"));
    let value = setting.placeholder.map(|value| format!(" {}", value.replace('|', "\\|")));
    let kinds = KINDS.iter().filter(|(kind, _)| setting.applies_to.contains(kind));
    let models = match setting.applies_to.len() {
        _ if !setting.in_model_file => String::new(),
        count if count == KINDS.len() => " all |".to_owned(),
        _ => format!(" {} |", listed(kinds.map(|(_, name)| name))),
    };
    format!(
        "| `--{}{}` | {} | {} |{models}\n",
        setting.name,
        value.unwrap_or_default(),
        default.as_deref().or(setting.described_default).unwrap_or_default(),
        setting.help,
    )
}
