//! The formats of bodies, which both the settings and the codecs name.

/// The formats of a plain tensor body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    JsonLines,
    Csv,
    Npy,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::Json, Self::JsonLines, Self::Csv, Self::Npy];

    /// The usual media type, then others in use.
    pub fn media_types(self) -> &'static [&'static str] {
        match self {
            Self::Json => &["application/json", "text/json"],
            Self::JsonLines => &[
                "application/jsonlines",
                "application/jsonl",
                "application/x-jsonlines",
                "application/x-ndjson",
            ],
            Self::Csv => &["text/csv", "application/csv"],
            Self::Npy => &["application/x-npy"],
        }
    }

    pub fn media_type(self) -> &'static str {
        self.media_types()[0]
    }

    pub fn from_media_type(essence: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.media_types().contains(&essence))
    }

    pub fn from_extension(extension: &str) -> Option<Self> {
        match extension {
            "json" => Some(Self::Json),
            "jsonl" | "ndjson" => Some(Self::JsonLines),
            "csv" | "tsv" => Some(Self::Csv),
            "npy" => Some(Self::Npy),
            _ => None,
        }
    }

    /// The format of a body that came without one, where its first bytes leave no doubt.
    pub fn recognise(body: &[u8]) -> Option<Self> {
        if body.starts_with(NPY_MAGIC) {
            return Some(Self::Npy);
        }
        let text = crate::text::trim_start(body);
        matches!(text.first(), None | Some(b'[' | b'{')).then_some(Self::Json)
    }
}

pub const NPY_MAGIC: &[u8] = b"\x93NUMPY";

/// Whose reply shapes `/invocations` gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InvocationsFormat {
    Pytorch,
    HuggingFace,
    Lmi,
    Tgi,
}

impl InvocationsFormat {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pytorch => "pytorch",
            Self::HuggingFace => "huggingface",
            Self::Lmi => "lmi",
            Self::Tgi => "tgi",
        }
    }
}

/// What KServe's Hugging Face runtime says of a set of labels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KServeScores {
    /// The index of the best.
    Best,
    Probabilities,
    Logits,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamFormat {
    JsonLines,
    Events,
}
