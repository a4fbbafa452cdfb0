//! How an image in a chat becomes pixels for a tower, and text for the prompt.

use berth_core::{error::Result, image::ImageSettings};

use crate::json_file::JsonFile;

/// A height and a width.
pub type Size = [usize; 2];

pub struct ImageReader {
    /// They say nothing of sizes.
    pub settings: ImageSettings,
    /// What the chat template writes for an image.
    pub marker: String,
    /// The token whose place each of the tower's rows takes.
    pub token: u32,
    /// Its template reads every message as a list of parts.
    pub wants_parts: bool,
    pub plan: Box<dyn Fn(Size) -> Result<ImagePlan> + Send + Sync>,
}

/// What is done to an image of one size.
pub struct ImagePlan {
    /// It is resized to each in turn, as its processor does it.
    pub sizes: Vec<Size>,
    /// It is then cut into squares with this side, row by row, and a small copy of the whole follows.
    pub tile: Option<usize>,
    /// In place of the marker.
    pub text: String,
}

/// What a family describes its tower and its reader by.
pub(crate) struct VisionFiles<'a> {
    /// The whole of `config.json`.
    pub config: &'a JsonFile,
    pub text_config: &'a JsonFile,
    pub processor: &'a JsonFile,
    /// A token as the vocabulary writes it.
    pub spell: &'a dyn Fn(u32) -> Option<String>,
}

impl VisionFiles<'_> {
    /// The token that the first of these keys names, with its text.
    pub fn token(&self, keys: &[&str], default: u32) -> Result<(u32, String)> {
        let key = keys.iter().find(|key| self.config.is_set(key)).unwrap_or(&keys[0]);
        let id = self.config.or(key, default)?;
        let lacking =
            || self.config.refuse(format_args!("{key} is {id}, which its tokenizer lacks"));
        Ok((id, (self.spell)(id).ok_or_else(lacking)?))
    }
}
