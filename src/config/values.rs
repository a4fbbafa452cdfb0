//! The kinds of value that settings take. An error says what would be right.

use std::time::Duration;

use berth_core::{
    error::listed,
    format::Format,
    tensor::{TensorSpec, element_count},
    units::{Size, UNITS},
};
use serde::Deserialize;

pub type Parsed<T> = Result<T, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Batching {
    Auto,
    On,
    Off,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn size(text: &str) -> Parsed<Size> {
    let (amount, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_uppercase().replace("IB", "B");
    match (amount.trim().parse::<f64>(), UNITS.iter().position(|known| *known == unit)) {
        (Ok(amount), Some(power)) if amount > 0.0 => {
            Ok(Size((amount * (1_u64 << (10 * power)) as f64) as u64))
        }
        _ => Err("give a size above zero with its unit, such as 512KB, 100MB or 2GB".into()),
    }
}

pub fn duration(text: &str) -> Parsed<Duration> {
    // Far enough for any use, and near enough to add to a clock.
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let parsed = humantime::parse_duration(text).map(|duration| duration.min(YEAR));
    parsed.map_err(|_| "give a duration with its unit, such as 5ms, 60s or 15m".into())
}

pub fn timeout(text: &str) -> Parsed<Duration> {
    let timeout = Some(duration(text)?).filter(|timeout| !timeout.is_zero());
    timeout.ok_or("a deadline must be above zero".into())
}

pub fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}

pub fn model_name(text: &str) -> Parsed<String> {
    if text.contains(|character: char| character == '/' || character.is_control()) {
        return Err("a model's name is one segment of a URL, so it has no slash".into());
    }
    Ok(text.to_owned())
}

pub fn names(text: &str) -> Parsed<Vec<String>> {
    Ok(text.split(',').map(|name| name.trim().to_owned()).collect())
}

pub fn count(text: &str) -> Parsed<usize> {
    text.parse().ok().filter(|&count| count > 0).ok_or("give a whole number above zero".into())
}

pub fn count_from_zero(text: &str) -> Parsed<usize> {
    text.parse().map_err(|_| "give a whole number".into())
}

pub fn threads(text: &str) -> Parsed<usize> {
    let threads = count(text).ok().filter(|&count| count <= 4096);
    threads.ok_or("give a whole number from 1 to 4096".into())
}

pub fn port(text: &str) -> Parsed<u16> {
    text.parse().map_err(|_| "give a port from 0 to 65535".into())
}

pub fn port_or_off(text: &str) -> Parsed<Option<u16>> {
    match port(text) {
        Err(_) if boolean(text) == Ok(false) => Ok(None),
        port => port.map(Some).map_err(|why| format!("{why}, or off")),
    }
}

pub fn boolean(text: &str) -> Parsed<bool> {
    match text.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("give true or false".into()),
    }
}

pub fn batching(text: &str) -> Parsed<Batching> {
    match boolean(text) {
        Ok(true) => Ok(Batching::On),
        Ok(false) => Ok(Batching::Off),
        Err(_) if text.eq_ignore_ascii_case("auto") => Ok(Batching::Auto),
        Err(_) => Err("give auto, on or off".into()),
    }
}

pub fn log_format(text: &str) -> Parsed<LogFormat> {
    match text.to_lowercase().as_str() {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("give text or json".into()),
    }
}

pub fn log_level(text: &str) -> Parsed<tracing::Level> {
    text.parse().map_err(|_| "give error, warn, info or debug".into())
}

pub fn format(text: &str) -> Parsed<Format> {
    let essence = text.split(';').next().unwrap_or(text).trim().to_lowercase();
    Format::from_media_type(&essence)
        .ok_or(format!("give one of {}", listed(Format::ALL.map(Format::media_type))))
}

pub fn signature(text: &str) -> Parsed<Vec<TensorSpec>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Declared {
        name: String,
        datatype: String,
        shape: Vec<i64>,
    }

    let example = r#"[{"name": "ids", "datatype": "INT64", "shape": [-1, 16]}]"#;
    let declared: Vec<Declared> = serde_json::from_str(text).map_err(|error| {
        // The position is in text that the user may never have written.
        let error = error.to_string();
        let cause = error.split(" at line ").next().unwrap_or(&error);
        format!("{cause}; give a list such as {example}")
    })?;
    let convert = |Declared { name, datatype, shape }| {
        if shape.iter().any(|&size| size < -1) {
            return Err(format!("input {name}: a size is -1, for any, or a whole number"));
        }
        let sizes: Vec<_> = shape.iter().map(|size| size.unsigned_abs() as usize).collect();
        let datatype = element_count(&sizes).and_then(|_| datatype.to_uppercase().parse());
        let datatype = datatype.map_err(|error| format!("input {name}: {error}"))?;
        Ok(TensorSpec { name, datatype, shape })
    };
    declared.into_iter().map(convert).collect()
}
