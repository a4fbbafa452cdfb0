//! `BERTH_*` variables, and those that SageMaker and KServe set.

use std::{collections::BTreeMap, path::PathBuf};

use berth_core::{bad_input, error::Result, words::is_among};

use crate::{
    Layers, Origin, Platform, djl,
    offer::JobSettings,
    other_servers,
    servers::{self, Choice},
    table::{self, SETTINGS},
    values,
};

/// What SageMaker can put in place of an empty value.
const EMPTY_PLACEHOLDER: &str = "__MAEVE_EMPTY_STRING_PLACEHOLDER__";

/// A platform's variable, the setting that it gives, and the unit of its bare number.
/// Strongest first.
const PLATFORM_SETTINGS: [(&str, &str, &str); 29] = [
    ("SAGEMAKER_TS_MAX_WORKERS", "usual-workers", ""),
    ("SAGEMAKER_TS_MIN_WORKERS", "usual-workers", ""),
    ("SAGEMAKER_MODEL_SERVER_WORKERS", "usual-workers", ""),
    ("TS_DEFAULT_WORKERS_PER_MODEL", "usual-workers", ""),
    ("HF_TRUST_REMOTE_CODE", "trust-remote-code", ""),
    ("HF_MODEL_TRUST_REMOTE_CODE", "trust-remote-code", ""),
    ("SAGEMAKER_MULTI_MODEL", "multi-model", ""),
    ("INFERENCE_SERVICE_NAME", "model-name", ""),
    ("SAGEMAKER_BIND_TO_PORT", "http-port", ""),
    ("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "default-accept", ""),
    ("SAGEMAKER_MAX_PAYLOAD_IN_MB", "max-request-size", "MB"),
    ("TS_MAX_REQUEST_SIZE", "max-request-size", "B"),
    ("TS_JOB_QUEUE_SIZE", "max-queue", ""),
    ("SAGEMAKER_TS_BATCH_SIZE", "max-batch-requests", ""),
    ("SAGEMAKER_TS_MAX_BATCH_DELAY", "max-batch-delay", "ms"),
    ("SAGEMAKER_TS_RESPONSE_TIMEOUT", "request-timeout", "s"),
    ("SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS", "request-timeout", "s"),
    ("SAGEMAKER_MODEL_SERVER_TIMEOUT", "request-timeout", "s"),
    ("SAGEMAKER_STARTUP_TIMEOUT", "load-timeout", "s"),
    ("SAGEMAKER_ENABLE_STATEFUL_SESSIONS", "sessions", ""),
    ("SAGEMAKER_SESSIONS_EXPIRATION", "session-timeout", "s"),
    ("HF_TASK", "task", ""),
    ("HF_MODEL_QUANTIZE", "quantize", ""),
    ("MAX_BATCH_SIZE", "max-batch-requests", ""),
    ("MAX_CONCURRENT_REQUESTS", "max-queue", ""),
    ("MAX_TOTAL_TOKENS", "max-model-len", ""),
    ("VLLM_API_KEY", "api-key", ""),
    ("SM_VLLM_API_KEY", "api-key", ""),
    ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "platform-manages-adapters", ""),
];

/// The variables that have a value.
#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn from_environment() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let mut variables = BTreeMap::from_iter(std::env::vars_os().filter_map(text));
        variables.retain(|_, value| !["", EMPTY_PLACEHOLDER].contains(&value.trim()));
        Self(variables)
    }

    /// `berth transform` runs as SageMaker's own jobs do.
    pub fn for_a_job(mut self) -> Self {
        self.0.insert("SAGEMAKER_BATCH".into(), "true".into());
        self
    }

    /// Empty if it is not set.
    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value.trim())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Whether berth finds a model with none on its command line.
    pub(super) fn lead_to_a_model(&self) -> bool {
        let platform = self.platform().unwrap_or_default();
        let has_entries =
            |folder: &PathBuf| folder.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        platform.weights_source().is_some()
            || platform.model_comes_late
            || platform.default_folders().iter().any(has_entries)
            || ["BERTH_MODEL_DIR", "BERTH_MULTI_MODEL", "SAGEMAKER_MULTI_MODEL"]
                .iter()
                .any(|name| self.0.contains_key(*name))
    }

    pub(super) fn are_sagemakers(&self) -> bool {
        self.0.keys().any(|name| name.starts_with("SAGEMAKER_") || name.starts_with("SM_VLLM_"))
    }

    fn is_batch_job(&self) -> bool {
        values::boolean(self.text("SAGEMAKER_BATCH")) == Ok(true)
    }

    /// Adds berth's variables and then the platform's, below what `layers` holds already.
    pub fn add_to(&self, layers: &mut Layers, choice: Option<&Choice>) {
        let mut of_server = Layers::default();
        for (variable, value) in &self.0 {
            if let Some(name) = variable.strip_prefix("BERTH_") {
                add_berth_variable(layers, variable, &name.to_lowercase().replace('_', "-"), value);
            } else if PLATFORM_SETTINGS.iter().all(|(known, ..)| known != variable)
                && !is_service_link(variable, value)
                && variable != "LORA_ADAPTERS"
                && !choice.is_some_and(|choice| {
                    servers::add_variable(
                        choice.server,
                        choice.is_certain,
                        variable,
                        value,
                        &mut of_server,
                    )
                })
                && let Some(why) = other_servers::why_unused(variable)
            {
                layers.warnings.push(format!("{variable} has no effect: {why}"));
            }
        }
        layers.start_platform();
        self.0.iter().for_each(|(variable, value)| djl::add_variable(layers, variable, value));
        for (name, adapter) in
            servers::lora_adapters(self.text("LORA_ADAPTERS")).unwrap_or_default()
        {
            layers.add(name, &adapter, &Origin::Variable("LORA_ADAPTERS".into()));
        }
        if self.0.contains_key("HF_TASK") {
            layers.add("usual-format", "huggingface", &Origin::Variable("HF_TASK".into()));
        }
        for (variable, name, unit) in PLATFORM_SETTINGS {
            match self.text(variable) {
                "0" if variable == "SAGEMAKER_MAX_PAYLOAD_IN_MB" => layers.warnings.push(format!(
                    "{variable}=0 asks for no limit, but --max-request-size still applies"
                )),
                value => {
                    layers.add_with_unit(name, value, unit, &Origin::Variable(variable.into()))
                }
            }
        }
        layers.add_weaker(of_server);

        let under_kubernetes = self.0.contains_key("KUBERNETES_SERVICE_HOST");
        layers.set_default("shutdown-delay", if under_kubernetes { "5s" } else { "1s" });
        // This follows the cgroup's quota and the cpuset, and not its shares.
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        layers.set_default("threads", &threads.to_string());
        if self.is_batch_job() {
            layers.set_default("request-timeout", "1h");
        }
    }

    pub fn platform(&self) -> Result<Platform> {
        // envy ignores case, so a lower-case twin would look like a repeated field.
        let upper_case =
            self.0.clone().into_iter().filter(|(name, _)| !name.contains(char::is_lowercase));
        let mut platform: Platform = envy::from_iter(upper_case)
            .map_err(|error| bad_input!("cannot read the environment: {error}"))?;
        let signs = [
            "SAGEMAKER_",
            "KUBERNETES_",
            "KSERVE_",
            "INFERENCE_SERVICE_NAME",
            "STORAGE_URI",
            "K_SERVICE",
        ];
        platform.evidence =
            self.0.keys().find(|name| signs.iter().any(|sign| name.starts_with(sign))).cloned();
        platform.is_sagemaker = self.0.keys().any(|name| name.starts_with("SAGEMAKER_"))
            || platform.default_folders()[0].exists();
        platform.is_batch_job = self.is_batch_job();
        let text = |name| self.text(name);
        let strategy = text("SAGEMAKER_BATCH_STRATEGY").to_lowercase();
        platform.job = JobSettings {
            payload_mb: text("SAGEMAKER_MAX_PAYLOAD_IN_MB").parse().ok(),
            concurrency: text("SAGEMAKER_MAX_CONCURRENT_TRANSFORMS").parse().ok(),
            is_single_record: (!strategy.is_empty()).then(|| strategy.starts_with("single")),
            is_local: text("SAGEMAKER_BATCH") == "True",
        };
        let option = |(name, value): (&String, &String)| {
            Some((name.strip_prefix("OPTION_")?.to_lowercase(), value.clone()))
        };
        platform.options = self.0.iter().filter_map(option).collect();
        let is_hook = |name: &&String| is_among(name, &[other_servers::HOOKS]);
        platform.hook_variable = self.0.keys().find(is_hook).cloned();
        platform.model_comes_late = text("MODEL_INIT_MODE") == "async";
        Ok(platform)
    }
}

/// Kubernetes injects variables for each Service, and one may be named berth or vllm.
fn is_service_link(variable: &str, value: &str) -> bool {
    value.starts_with("tcp://")
        || value.starts_with("udp://")
        || ["SERVICE_HOST", "SERVICE_PORT", "_TCP_", "_UDP_"]
            .iter()
            .any(|part| variable.contains(part))
}

fn add_berth_variable(layers: &mut Layers, variable: &str, name: &str, value: &str) {
    let origin = &Origin::Variable(variable.to_owned());
    match table::find(name) {
        _ if is_service_link(variable, value) => {}
        Some(setting) if setting.adds_up => {
            value.split(',').for_each(|value| layers.add(setting.name, value, origin));
        }
        Some(setting) => layers.add(setting.name, value, origin),
        None => {
            let nearest = table::nearest(name, SETTINGS.iter())
                .map(|name| name.to_uppercase().replace('-', "_"));
            let hint =
                nearest.map(|name| format!("; did you mean BERTH_{name}?")).unwrap_or_default();
            layers.warnings.push(format!("{variable} is not a setting, and has no effect{hint}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use berth_core::kind::ModelKind;

    use super::*;
    use crate::{ModelSettings, Settings, parse_arguments};

    /// Each source is a flag, a variable or a file's name, with its text.
    fn read(sources: &[(&str, &str)]) -> Result<ModelSettings, String> {
        let folder = tempfile::tempdir().unwrap();
        let mut arguments = vec!["berth".to_owned()];
        let mut variables = Variables(BTreeMap::new());
        for &(name, text) in sources {
            if name.starts_with("--") {
                arguments.push(format!("{name}={text}"));
            } else if name.contains('.') {
                std::fs::write(folder.path().join(name), text).unwrap();
            } else {
                variables.0.insert(name.into(), text.into());
            }
        }
        let mut layers = parse_arguments(arguments.into_iter(), &variables).layers;
        variables.add_to(&mut layers, None);
        let folders = [folder.path().to_owned()];
        Settings::read(layers, Platform::default())
            .and_then(|server| server.for_model(&folders, &[], &[], ModelKind::Tensors, true))
            .map_err(|error| error.to_string().replace(folders[0].to_str().unwrap(), "DIR"))
    }

    #[test]
    fn the_strongest_source_wins_and_is_named() {
        let ladder = [
            (("--max-queue", "1"), "1 ("),
            (("BERTH_MAX_QUEUE", "2"), "2 (set by BERTH_MAX_QUEUE; "),
            (("serving.properties", "Job_Queue_Size=3"), "3 (set by Job_Queue_Size; "),
            (("TS_JOB_QUEUE_SIZE", "4"), "4 (set by TS_JOB_QUEUE_SIZE; "),
            (("berth.toml", "max_queue = 5"), "5 (set by max_queue; "),
            (("MAX_CONCURRENT_REQUESTS", " "), "1024 ("),
        ];
        let sources = ladder.map(|(source, _)| source);
        for (index, (_, start)) in ladder.into_iter().enumerate() {
            let limit = read(&sources[index..]).unwrap().max_queue;
            assert_eq!(limit.to_string(), format!("{start}--max-queue raises it)"));
        }
    }

    #[test]
    fn another_servers_bare_number_gets_its_unit() {
        let settings = read(&[("SAGEMAKER_TS_MAX_BATCH_DELAY", "250")]).unwrap();
        assert_eq!(settings.max_batch_delay.as_millis(), 250);
    }

    #[test]
    fn a_bad_value_is_named_with_its_origin() {
        for (source, start) in [
            (("--max-queue", "0"), r#"--max-queue cannot be "0"; give a whole number"#),
            (("BERTH_CACHE_SIZE", "5"), r#"BERTH_CACHE_SIZE cannot be "5"; give a size"#),
            (("OPTION_DTYPE", "fp8"), r#"OPTION_DTYPE cannot be "fp8"; give auto"#),
            (("berth.toml", "load_timeout = 5"), r#"load_timeout in DIR/berth.toml cannot be "5""#),
            (("berth.toml", "threads = 2"), "DIR/berth.toml: threads is not a key"),
        ] {
            let error = read(&[source]).err().unwrap();
            assert!(error.starts_with(start), "{error}");
        }
    }
}
