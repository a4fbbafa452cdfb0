//! Every setting, once. Flags, `BERTH_*` variables, `berth.toml` keys and the help come from here.

pub struct Setting {
    pub name: &'static str,
    /// What stands for the value in the help. A switch has none.
    pub placeholder: Option<&'static str>,
    pub default: Option<&'static str>,
    pub in_model_file: bool,
    pub help: &'static str,
}

const fn server(
    name: &'static str,
    placeholder: &'static str,
    default: &'static str,
    help: &'static str,
) -> Setting {
    let placeholder = if placeholder.is_empty() { None } else { Some(placeholder) };
    let default = if default.is_empty() { None } else { Some(default) };
    Setting { name, placeholder, default, in_model_file: false, help }
}

const fn model(
    name: &'static str,
    placeholder: &'static str,
    default: &'static str,
    help: &'static str,
) -> Setting {
    Setting { in_model_file: true, ..server(name, placeholder, default, help) }
}

#[rustfmt::skip]
pub const SETTINGS: &[Setting] = &[
    server("model-dir", "MODEL", "", "The same as MODEL"),
    server("model-name", "NAME", "", "The name of a sole model [default: model]"),
    server("default-model", "NAME", "", "Which of several models answers /invocations"),
    server("example-if-empty", "", "false", "Serve the embedded example if nothing points to a model or a platform"),
    server("host", "ADDRESS", "127.0.0.1", "The address to listen on"),
    server("http-port", "PORT", "8080", "The port of every route; 0 picks a free one"),
    server("max-request-size", "SIZE", "100MB", "The largest body, before and after decompression"),
    server("default-accept", "TYPE", "", "The media type of /invocations replies when Accept leaves it open"),
    server("shutdown-delay", "DURATION", "", "How long to keep accepting after SIGTERM [default: 5s under Kubernetes, else 1s]"),
    server("shutdown-timeout", "DURATION", "25s", "The longest time from SIGTERM to exit"),
    server("require-gpu", "", "false", "Fail if there is no GPU"),
    server("threads", "N", "", "Threads for inference [default: from the CPU quota and cpuset]"),
    server("cache-dir", "FOLDER", "", "Where downloads and unpacked archives go [default: the user's cache folder, else the temp folder]"),
    server("cache-size", "SIZE", "100GB", "The most that the cache holds"),
    server("api-key", "KEY", "", "Require this bearer token on everything but health"),
    server("log-format", "text|json", "", "The form of log lines [default: text on a terminal, else json]"),
    server("log-level", "LEVEL", "info", "error, warn, info, or debug for a line on every request"),
    model("batching", "auto|on|off", "auto", "auto checks that rows are independent first; off never merges or splits"),
    model("max-batch-size", "ROWS", "256", "The most rows in one forward call"),
    model("max-batch-requests", "N", "", "The most requests in one forward call"),
    model("max-batch-delay", "DURATION", "0ms", "How long a batch with room waits for more"),
    model("max-queue", "REQUESTS", "1024", "The most requests that wait for one model"),
    model("request-timeout", "DURATION", "60s", "The deadline of a request, queue time included"),
    model("load-timeout", "DURATION", "30m", "The deadline for fetching, and for loading and warming a model"),
    model("inputs", "JSON", "", "The signature: a list of {name, datatype, shape}, where -1 is any size"),
    model("sample", "JSON|FILE", "", "A request to warm up and probe with"),
    model("csv-header", "NAMES", "", "The header line that CSV bodies may start with"),
    model("devices", "DEVICE", "", "cpu or cuda:N [default: the first GPU if there is one, else cpu]"),
];

pub fn find(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name == name)
}

/// The name that `mistyped` most likely stands for.
pub fn nearest<'a>(
    mistyped: &str,
    settings: impl Iterator<Item = &'a Setting>,
) -> Option<&'static str> {
    let scored = settings.map(|setting| (strsim::jaro(mistyped, setting.name), setting.name));
    scored
        .filter(|(score, _)| *score > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}
