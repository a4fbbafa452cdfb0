//! What sentence-transformers' configs say about an encoder's texts and its vectors.

use std::{collections::BTreeMap, path::Path};

use berth_core::{error::Result, words::is_among};

use super::{as_chat::AsChat, chain::Chain, pooling::HostStage};
use crate::{activation::Activation, json_file::JsonFile, spec::Pooling};

/// The older spelling, in the order in which their vectors are joined.
const SWITCHES: [(&str, Pooling); 6] = [
    ("pooling_mode_cls_token", Pooling::Cls),
    ("pooling_mode_max_tokens", Pooling::Max),
    ("pooling_mode_mean_tokens", Pooling::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Pooling::RootMean),
    ("pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
    ("pooling_mode_lasttoken", Pooling::LastToken),
];

/// The first of these that a folder has describes its Transformer.
const FAMILIES: [&str; 7] =
    ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];

// The keys of each file that are honoured, or that change no vector of `encode`.
const WHOLE_KEYS: &str = "__version__ activation_fn default_prompt_name model_type prompts \
    similarity_fn_name truncate_dim";
const TRANSFORMER_KEYS: &str = "backend config_args config_kwargs do_lower_case document_length \
    max_seq_length modality_config model_args model_kwargs module_output_name processing_kwargs \
    processor_kwargs query_expansion query_length tokenizer_args tokenizer_name_or_path \
    transformer_task unpad_inputs";
const POOLING_KEYS: &str =
    "embedding_dimension include_prompt pooling_mode word_embedding_dimension";
/// Of the arguments that a Transformer passes on to transformers.
const HARMLESS_ARGUMENTS: &str = "attn_implementation device_map dtype padding padding_side \
    return_tensors torch_dtype trust_remote_code";

/// A plain checkpoint has what sentence-transformers would give it: the mean, and nothing else.
pub struct Sentence {
    /// Whether the folder itself describes a pooling.
    pub is_defined: bool,
    /// Whether sentence-transformers saved it, and so would truncate its text.
    pub truncates: bool,
    pub pooling: Vec<Pooling>,
    pub pools_prompt: bool,
    pub max_length: Option<usize>,
    pub lowers_case: bool,
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    pub dimensions: Option<usize>,
    pub chat: Option<AsChat>,
    /// What a cross-encoder does to its logit.
    pub ranks_with: Activation,
    /// What follows an adapter's own pooling. Its base's is part of the model.
    pub own_stages: Option<Vec<HostStage>>,
}

impl Sentence {
    /// `model` is the encoder's `config.json`.
    pub(super) fn read(folder: &Path, chain: &Chain, model: &JsonFile) -> Result<Self> {
        let names = FAMILIES
            .map(|family| model.path.with_file_name(format!("sentence_{family}_config.json")));
        let transformer = JsonFile::read_if_present(
            names.iter().find(|path| path.exists()).unwrap_or(&names[0]),
        )?;
        transformer.warn_of_others(|key| is_among(key, &[TRANSFORMER_KEYS]));
        let whole = JsonFile::read_if_present(&folder.join("config_sentence_transformers.json"))?;
        let pooling = match chain.folder_of("Pooling") {
            Some(folder) => JsonFile::read(&folder.join("config.json"))?,
            None => model.section(&[])?,
        };
        whole.warn_of_others(|key| is_among(key, &[WHOLE_KEYS]));
        pooling.warn_of_others(|key| {
            is_among(key, &[POOLING_KEYS]) || SWITCHES.iter().any(|(known, _)| *known == key)
        });
        let mut modes = pooling
            .or("pooling_mode", Vec::new())
            .or_else(|_| pooling.required("pooling_mode").map(|one| vec![one]))?;
        if modes.is_empty() {
            let switched_on = SWITCHES.iter().filter(|(key, _)| pooling.is_set(key));
            modes.extend(switched_on.map(|(_, mode)| mode));
        }
        let section = model.section(&["sentence_transformers"])?;
        let ranking = [
            (&whole, "activation_fn"),
            (&section, "activation_fn"),
            (model, "sbert_ce_default_activation_function"),
        ];
        let ranking = ranking.into_iter().find(|(file, key)| file.is_set(key));
        let ranks_with =
            ranking.map(|(file, key)| match Activation::read(file, key, Activation::Sigmoid)? {
                known @ (Activation::Identity | Activation::Sigmoid) => Ok(known),
                _ => Err(file.refuse(format_args!("{key} must be Identity or Sigmoid"))),
            });
        let prompts: BTreeMap<String, Option<String>> = whole.or("prompts", BTreeMap::new())?;
        let prompts: BTreeMap<_, _> =
            prompts.into_iter().map(|(name, text)| (name, text.unwrap_or_default())).collect();
        let default_prompt = whole.get::<String>("default_prompt_name")?.map(|name| {
            let missing = || whole.refuse(format_args!("there is no prompt {name}"));
            prompts.get(&name).cloned().ok_or_else(missing)
        });
        Ok(Self {
            is_defined: chain.has_pooling(),
            truncates: chain.transformer().is_some() || ranking.is_some(),
            pooling: if modes.is_empty() { vec![Pooling::Mean] } else { modes },
            pools_prompt: pooling.or("include_prompt", true)?,
            max_length: max_length_of(&transformer)?,
            lowers_case: transformer.or("do_lower_case", false)?,
            default_prompt: default_prompt.transpose()?,
            prompts,
            chat: AsChat::read(&transformer, &pooling)?,
            dimensions: whole.get("truncate_dim")?,
            ranks_with: ranks_with.transpose()?.unwrap_or(Activation::Sigmoid),
            own_stages: None,
        })
    }
}

/// The length at which a Transformer truncates. Any other argument that would change its tokens or
/// its states is refused.
fn max_length_of(transformer: &JsonFile) -> Result<Option<usize>> {
    transformer.refuse_set(&["tokenizer_name_or_path"])?;
    let modalities = transformer.section(&["modality_config"])?;
    let output = modalities.section(&["text"])?.or("method_output_name", "logits".to_owned())?;
    if !["last_hidden_state", "logits"].contains(&output.as_str()) {
        return Err(transformer.unimplemented("modality_config"));
    }
    let processing = transformer.section(&["processing_kwargs"])?;
    // The strongest first.
    let sections = [
        ("processing_kwargs", processing.section(&["text"])?),
        ("processing_kwargs", processing.section(&["common"])?),
        ("processor_kwargs", transformer.section(&["processor_kwargs", "tokenizer_args"])?),
        ("model_kwargs", transformer.section(&["model_kwargs", "model_args"])?),
        ("config_kwargs", transformer.section(&["config_kwargs", "config_args"])?),
    ];
    let mut max_length = None;
    for (name, section) in sections {
        for (key, value) in &section.fields {
            match key.as_str() {
                "max_length" | "model_max_length" => max_length = max_length.or(section.get(key)?),
                "truncation" | "add_special_tokens"
                    if value == true || value == "longest_first" => {}
                _ if is_among(key, &[HARMLESS_ARGUMENTS]) => {}
                _ => {
                    return Err(
                        section.lack(format_args!("{key} = {value} in {name} is not implemented"))
                    );
                }
            }
        }
    }
    Ok(max_length.or(transformer.get("max_seq_length")?))
}
