//! transformers' tokenizer classes. Each but the plain one takes only the vocabulary from the files,
//! and builds the other parts anew.

use berth_core::error::Result;
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, ModelWrapper, Tokenizer,
    processors::{bert::BertProcessing, roberta::RobertaProcessing, template::TemplateProcessing},
};

use super::{
    config::{ROLES, SpecialTokens},
    parts::{Parts, metaspace, replace, split, unmark_spaces},
};
use crate::json_file::JsonFile;

/// How Qwen cuts text into words.
pub(super) const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The same, with combining marks as letters.
pub(super) const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const CLIP_WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// It follows the files.
    Plain,
    Bert,
    Clip,
    Deberta,
    /// BERT's, with no token types.
    DistilBert,
    Gemma,
    Gpt2,
    GptNeoX,
    Llama,
    Marian,
    /// BERT's words, between RoBERTa's special tokens.
    MpNet,
    Qwen,
    Qwen3_5,
    Roberta,
    /// T5's, in lower case and with no punctuation.
    Siglip,
    T5,
    XlmRoberta,
}

/// Which class a family's checkpoints get.
#[derive(Clone, Copy)]
pub enum Style {
    /// Unless the checkpoint names another.
    Usually(Class),
    Always(Class),
}

impl Style {
    pub(super) fn choose(self, declared: Option<&str>, parts: &Parts) -> Class {
        let class = match (self, declared.map(|name| name.trim_end_matches("Fast"))) {
            (Self::Always(class), _) | (Self::Usually(class), None) => class,
            (_, Some("BertTokenizer" | "ElectraTokenizer")) => Class::Bert,
            (_, Some("DebertaV2Tokenizer")) => Class::Deberta,
            (_, Some("DistilBertTokenizer")) => Class::DistilBert,
            (_, Some("GemmaTokenizer")) => Class::Gemma,
            (_, Some("GPT2Tokenizer")) => Class::Gpt2,
            (_, Some("GPTNeoXTokenizer")) => Class::GptNeoX,
            (_, Some("Qwen3_5Tokenizer")) => Class::Qwen3_5,
            (_, Some("LlamaTokenizer")) => Class::Llama,
            (_, Some("MPNetTokenizer")) => Class::MpNet,
            (_, Some("Qwen2Tokenizer")) => Class::Qwen,
            (_, Some("BartTokenizer" | "RobertaTokenizer")) => Class::Roberta,
            (_, Some("CLIPTokenizer")) => Class::Clip,
            (_, Some("MarianTokenizer")) => Class::Marian,
            (_, Some("SiglipTokenizer")) => Class::Siglip,
            (_, Some("T5Tokenizer")) => Class::T5,
            (_, Some("XLMRobertaTokenizer")) => Class::XlmRoberta,
            _ => Class::Plain,
        };
        let has_bytes = [&parts.pre_tokenizer, &parts.decoder]
            .iter()
            .any(|part| part.to_string().contains("ByteLevel"));
        // A class would make nonsense of another kind of vocabulary.
        match (class, &parts.model) {
            _ if parts.sentencepiece.is_some() => match class {
                Class::Deberta | Class::Gemma | Class::Llama | Class::XlmRoberta => class,
                Class::Marian | Class::Siglip | Class::T5 => class,
                _ => Class::Plain,
            },
            (Class::Llama, _) if has_bytes => Class::Plain,
            (Class::Bert | Class::DistilBert | Class::MpNet, ModelWrapper::WordPiece(_))
            | (
                Class::Deberta | Class::Siglip | Class::T5 | Class::XlmRoberta,
                ModelWrapper::Unigram(_),
            )
            | (
                Class::Clip
                | Class::Gpt2
                | Class::GptNeoX
                | Class::Qwen
                | Class::Qwen3_5
                | Class::Roberta,
                ModelWrapper::BPE(_),
            ) => class,
            _ if !parts.is_complete => match parts.model {
                ModelWrapper::WordPiece(_) => Class::Bert,
                _ => Class::Gpt2,
            },
            (Class::Gemma | Class::Llama, ModelWrapper::BPE(_)) => class,
            _ => Class::Plain,
        }
    }
}

impl Class {
    pub(super) fn special_tokens(self) -> Vec<(String, AddedToken)> {
        const END: &str = "<|endoftext|>";
        let usual = match self {
            Self::Plain => [""; 7],
            Self::Bert | Self::DistilBert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Deberta => ["[CLS]", "[SEP]", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Clip => ["<|startoftext|>", END, END, "", END, "", ""],
            Self::Marian | Self::T5 => ["", "</s>", "<unk>", "", "<pad>", "", ""],
            Self::Siglip => ["", "</s>", "<unk>", "", "</s>", "", ""],
            Self::Gemma => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"],
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::MpNet => ["<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"],
            Self::GptNeoX => [END, END, END, "", "<|padding|>", "", ""],
            Self::Qwen | Self::Qwen3_5 => ["", END, END, "", END, "", ""],
            Self::Roberta | Self::XlmRoberta => {
                ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"]
            }
        };
        let named = ROLES.into_iter().zip(usual).filter(|(_, text)| !text.is_empty());
        named.map(|(role, text)| (role.to_owned(), AddedToken::from(text, true))).collect()
    }

    pub(super) fn rebuild(
        self,
        parts: &mut Parts,
        config: &JsonFile,
        special: &SpecialTokens,
    ) -> Result<()> {
        let is_marked =
            matches!(self, Self::Deberta | Self::Gemma | Self::Llama | Self::XlmRoberta);
        let adds_space = config.or("add_prefix_space", is_marked)?;
        let bytes = |cuts_words: bool| json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": cuts_words});
        let sequence = |steps: [Value; 2]| json!({"type": "Sequence", "pretokenizers": steps});
        let prepend = |scheme| if adds_space { scheme } else { "never" };
        [parts.normalizer, parts.pre_tokenizer, parts.decoder] = match self {
            Self::Plain => return Ok(()),
            Self::Bert | Self::DistilBert | Self::MpNet => [
                json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": config.or("tokenize_chinese_chars", true)?,
                    "strip_accents": config.get::<bool>("strip_accents")?,
                    "lowercase": config.or("do_lower_case", true)?,
                }),
                json!({"type": "BertPreTokenizer"}),
                json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
            ],
            Self::Clip => {
                let spaces = replace(json!({"Regex": r"\s+"}), " ");
                let steps = [json!({"type": "NFC"}), spaces, json!({"type": "Lowercase"})];
                let mut words = split(json!({"Regex": CLIP_WORDS}), "Removed");
                words["invert"] = true.into();
                [
                    json!({"type": "Sequence", "normalizers": steps}),
                    sequence([words, bytes(true)]),
                    bytes(true),
                ]
            }
            Self::Deberta => deberta_steps(parts, config, adds_space)?,
            Self::Gemma => [
                replace(json!({"String": " "}), "▁"),
                split(json!({"String": " "}), "MergedWithPrevious"),
                unmark_spaces(true, false),
            ],
            Self::Gpt2 | Self::Roberta => [Value::Null, bytes(true), bytes(true)],
            Self::Llama => {
                let scheme = if config.or("legacy", false)? { "always" } else { "first" };
                [Value::Null, metaspace(prepend(scheme), false), unmark_spaces(true, adds_space)]
            }
            Self::GptNeoX => [json!({"type": "NFC"}), bytes(true), bytes(true)],
            Self::Qwen | Self::Qwen3_5 => {
                let words = if self == Self::Qwen { QWEN_WORDS } else { QWEN3_5_WORDS };
                let words = split(json!({"Regex": words}), "Isolated");
                [json!({"type": "NFC"}), sequence([words, bytes(false)]), bytes(true)]
            }
            Self::Marian | Self::Siglip | Self::T5 | Self::XlmRoberta => {
                let marks = metaspace(
                    if self == Self::XlmRoberta { prepend("always") } else { "always" },
                    true,
                );
                let words = sequence([json!({"type": "WhitespaceSplit"}), marks.clone()]);
                let mut steps = Vec::new();
                if self == Self::Siglip {
                    steps.extend(
                        config.or("do_lower_case", true)?.then(|| json!({"type": "Lowercase"})),
                    );
                    steps.push(replace(json!({"Regex": r"[!-/:-@\[-`{-~]"}), ""));
                }
                steps.extend(parts.character_table());
                [json!({"type": "Sequence", "normalizers": steps}), words, marks]
            }
        };
        let unknown = special.get("unk_token").cloned();
        match &mut parts.model {
            ModelWrapper::BPE(model) => {
                model.unk_token = unknown.filter(|_| matches!(self, Self::Clip | Self::Gemma));
                model.byte_fallback = is_marked;
                model.fuse_unk = is_marked;
                model.dropout = None;
                model.ignore_merges = false;
                model.end_of_word_suffix = (self == Self::Clip).then(|| "</w>".into());
            }
            ModelWrapper::WordPiece(model) => model.unk_token = unknown.unwrap_or_default(),
            _ => {}
        }
        Ok(())
    }

    /// Sets the special tokens that go around a text. Those of `tokenizer.json` beat `add_bos_token`.
    pub(super) fn surround(
        self,
        tokenizer: &mut Tokenizer,
        config: &JsonFile,
        special: &SpecialTokens,
        is_complete: bool,
    ) -> Result<()> {
        let numbered = |role: &str| {
            let text = special.get(role)?;
            Some((text.clone(), tokenizer.token_to_id(text)?))
        };
        let needed =
            |role| numbered(role).ok_or_else(|| config.refuse(format_args!("{role} is missing")));
        match self {
            Self::Bert | Self::Deberta | Self::DistilBert => {
                let processor = BertProcessing::new(needed("sep_token")?, needed("cls_token")?);
                tokenizer.with_post_processor(Some(processor));
            }
            Self::MpNet | Self::Roberta => {
                let processor = RobertaProcessing::new(needed("sep_token")?, needed("cls_token")?)
                    .trim_offsets(config.or("trim_offsets", true)?)
                    .add_prefix_space(config.or("add_prefix_space", false)?);
                tokenizer.with_post_processor(Some(processor));
            }
            Self::Marian | Self::Siglip | Self::T5 => {
                let processor = between([None, Some(needed("eos_token")?)]);
                tokenizer
                    .with_post_processor(Some(processor.map_err(|error| config.refuse(error))?));
            }
            Self::Clip | Self::XlmRoberta => {
                let processor = RobertaProcessing::new(needed("eos_token")?, needed("bos_token")?);
                tokenizer.with_post_processor(Some(processor.trim_offsets(false)));
            }
            _ if is_complete && self != Self::GptNeoX => {}
            _ => {
                let wanted =
                    |role| numbered(role).filter(|_| config.is_set(&format!("add_{role}")));
                let processor = between(["bos_token", "eos_token"].map(wanted))
                    .map_err(|error| config.refuse(error))?;
                tokenizer.with_post_processor(Some(processor));
            }
        }
        Ok(())
    }
}

/// Its normalizer, its pre-tokenizer and its decoder.
fn deberta_steps(parts: &Parts, config: &JsonFile, adds_space: bool) -> Result<[Value; 3]> {
    let strip = json!({"type": "Strip", "strip_left": false, "strip_right": true});
    let spaces = |pattern: &str| replace(json!({"Regex": pattern}), " ");
    let lower = config.or("do_lower_case", false)?.then(|| json!({"type": "Lowercase"}));
    let mut normalizers = Vec::from_iter(lower);
    normalizers.extend(match parts.character_table() {
        Some(table) => [table, strip, spaces(" {2,}")],
        None => [spaces(r"\s{2,}|[\n\r\t]"), json!({"type": "NFC"}), strip],
    });
    let marks = metaspace(if adds_space { "always" } else { "first" }, true);
    let punctuation = json!({"type": "Punctuation", "behavior": "Isolated"});
    let mut cuts = Vec::from_iter(config.or("split_by_punct", false)?.then_some(punctuation));
    cuts.push(marks.clone());
    Ok([
        json!({"type": "Sequence", "normalizers": normalizers}),
        json!({"type": "Sequence", "pretokenizers": cuts}),
        marks,
    ])
}

pub(super) fn between(
    [start, end]: [Option<(String, u32)>; 2],
) -> tokenizers::Result<TemplateProcessing> {
    let around = |text: &str, kind: u8| {
        let piece = |token: &Option<(String, u32)>| Some(format!("{}:{kind}", token.as_ref()?.0));
        Vec::from_iter(
            [piece(&start), Some(format!("{text}:{kind}")), piece(&end)].into_iter().flatten(),
        )
    };
    let mut builder = TemplateProcessing::builder();
    builder.try_single(around("$A", 0))?.try_pair([around("$A", 0), around("$B", 1)].concat())?;
    Ok(builder.special_tokens(Vec::from_iter(start.iter().chain(&end).cloned())).build()?)
}
