//! The ways in which weights can be rounded.

/// What `--quantize` makes of weights as they load.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quantization {
    Int8,
    /// A product's inputs are rounded to 8 bits too.
    W8a8,
    Int4,
    /// As bitsandbytes rounds them, which is what a QLoRA adapter was trained on.
    Nf4,
}

impl Quantization {
    pub const ALL: [Self; 4] = [Self::Int8, Self::W8a8, Self::Int4, Self::Nf4];

    pub fn name(self) -> &'static str {
        match self {
            Self::Int8 => "int8",
            Self::W8a8 => "w8a8",
            Self::Int4 => "int4",
            Self::Nf4 => "nf4",
        }
    }
}
