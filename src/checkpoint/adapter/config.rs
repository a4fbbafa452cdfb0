//! What `adapter_config.json` says about the arithmetic. Which modules it targets is read from
//! the tensors.

use std::path::Path;

use berth_core::{error::Result, words::is_among};
use onig::{Regex, RegexOptions, Syntax};
use serde_json::Value;

use crate::{json_file::JsonFile, weights::ADAPTER_CONFIG};

const OTHER_ARITHMETIC: [&str; 7] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
];
const HONOURED: &str = "alpha_pattern auto_mapping base_model_name_or_path ensure_weight_tying \
    init_lora_weights lora_alpha modules_to_save peft_type r rank_pattern revision target_parameters \
    task_type trainable_token_indices use_dora use_rslora";
/// They are about training, or the tensors show them, or they belong to a key that is checked.
const HARMLESS: &str = "astra_config bias corda_config enable_lora eva_config exclude_modules \
    fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_bias \
    lora_dropout lora_ga_config megatron_config megatron_core merge_weights peft_version \
    qalora_group_size runtime_config target_modules velora_config";
/// The others move part of the base's weights into the adapter.
const INITS_THAT_KEEP_THE_BASE: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub struct Config {
    pub file: JsonFile,
    pub uses_dora: bool,
    pub ties_weights: bool,
    saved_modules: Vec<String>,
    parameters: Vec<String>,
    is_rank_stabilised: bool,
    rank: PerModule,
    alpha: PerModule,
}

struct PerModule {
    default: f64,
    /// The first that matches wins.
    patterns: Vec<(Regex, f64)>,
}

impl PerModule {
    fn read(file: &JsonFile, key: &str, patterns_key: &str) -> Result<Self> {
        let section = file.section(&[patterns_key])?;
        let compile = |pattern: &String| {
            let whole = format!(r"^(.*\.)?({pattern})$");
            let regex =
                Regex::with_options(&whole, RegexOptions::REGEX_OPTION_NONE, Syntax::python());
            let invalid = |error| file.refuse(format_args!("{patterns_key}: {pattern}: {error}"));
            Ok((regex.map_err(invalid)?, section.required(pattern)?))
        };
        let patterns = section.fields.keys().map(compile).collect::<Result<_>>()?;
        Ok(Self { default: file.or(key, 8.0)?, patterns })
    }

    fn at(&self, path: &str) -> f64 {
        // `is_match` panics on a pattern that backtracks too much.
        let matches = |regex: &Regex| {
            let options = onig::SearchOptions::SEARCH_OPTION_NONE;
            let limits = Default::default();
            matches!(regex.match_with_param(path, 0, options, None, limits), Ok(Some(_)))
        };
        self.patterns.iter().find(|(regex, _)| matches(regex)).map_or(self.default, |found| found.1)
    }
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let file = JsonFile::read(&folder.join(ADAPTER_CONFIG))?;
        let merge = "merge it into its base with PEFT, and serve the result";
        let kind: String = file.required("peft_type")?;
        if !kind.eq_ignore_ascii_case("lora") {
            return Err(file.refuse(format_args!("peft_type is {kind}, not LORA")).advise(merge));
        }
        if let Some(key) = OTHER_ARITHMETIC.into_iter().find(|key| file.is_set(key)) {
            return Err(file.refuse(format_args!("{key} is not implemented")).advise(merge));
        }
        if let Some(Value::String(init)) = file.fields.get("init_lora_weights")
            && !INITS_THAT_KEEP_THE_BASE.contains(&init.to_lowercase().as_str())
        {
            return Err(file
                .refuse(format_args!("init_lora_weights is {init}, which alters the base"))
                .advise("save it with PEFT's path_initial_model_for_weight_conversion"));
        }
        file.warn_of_others(|key| {
            is_among(key, &[HONOURED, HARMLESS]) || OTHER_ARITHMETIC.contains(&key)
        });
        Ok(Self {
            uses_dora: file.or("use_dora", false)?,
            ties_weights: file.or("ensure_weight_tying", false)?,
            saved_modules: file.or("modules_to_save", Vec::new())?,
            parameters: file.or("target_parameters", Vec::new())?,
            is_rank_stabilised: file.or("use_rslora", false)?,
            rank: PerModule::read(&file, "r", "rank_pattern")?,
            alpha: PerModule::read(&file, "lora_alpha", "alpha_pattern")?,
            file,
        })
    }

    /// The base that it records, which may be a quantised twin or a path that has gone.
    pub fn base(&self) -> Option<&str> {
        self.file.fields.get("base_model_name_or_path")?.as_str().filter(|name| !name.is_empty())
    }

    /// Whether it comes from a PEFT that knows which way round the experts are stored.
    pub fn orients_experts(&self) -> bool {
        let version = self.file.fields.get("peft_version").and_then(Value::as_str).unwrap_or("");
        Vec::from_iter(version.split('.').map_while(|number| number.parse::<u32>().ok()))
            >= vec![0, 19]
    }

    /// What the patterns are matched against: a module's path, or its weight's if that is the target.
    pub fn target(&self, path: &str) -> String {
        let weight = format!(".{path}.weight");
        let is_parameter = self.parameters.iter().any(|name| weight.ends_with(&format!(".{name}")));
        if is_parameter { weight[1..].to_owned() } else { path.to_owned() }
    }

    pub fn rank(&self, path: &str) -> usize {
        (self.rank.at(path) as usize).max(1)
    }

    pub fn scale(&self, path: &str) -> f64 {
        let rank = self.rank(path) as f64;
        self.alpha.at(path) / if self.is_rank_stabilised { rank.sqrt() } else { rank }
    }

    /// Whether PEFT trained a copy of this module, and not the base's own tensor.
    pub fn saves_a_copy_of(&self, path: &str) -> bool {
        self.saved_modules.iter().any(|ending| path.ends_with(ending))
    }

    /// Every PEFT copies a module that is named in whole parts. Only older ones take `norm` to
    /// mean `input_layernorm` too.
    pub fn must_bring(&self, path: &str) -> bool {
        let path = format!(".{path}");
        self.saved_modules.iter().any(|name| path.ends_with(&format!(".{name}")))
    }

    pub fn trainable_tokens(&self, path: &str) -> Option<Vec<u32>> {
        let ids = match self.file.fields.get("trainable_token_indices")? {
            Value::Object(by_module) => by_module.iter().find(|(key, _)| path.ends_with(*key))?.1,
            ids => ids,
        };
        serde_json::from_value(ids.clone()).ok()
    }
}
