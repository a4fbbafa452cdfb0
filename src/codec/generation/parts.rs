//! The parts of a message's content, as OpenAI, Anthropic and transformers write them.

use berth_core::{bad_input, bail, error::Result, media::Media};
use serde_json::{Value, json};

use crate::image;

/// Where each has its image.
const PLACES: [&str; 7] =
    ["/image_url/url", "/image_url", "/source/data", "/source/url", "/image", "/url", "/base64"];

/// The content that templates are written for: one text, or with images, a list of plain parts. Those
/// are added to `images`.
pub fn read(parts: &[Value], images: &mut Vec<Media>) -> Result<Value> {
    let texts = Vec::from_iter(parts.iter().map(|part| part["text"].as_str().or(part.as_str())));
    if let Some(all) = texts.iter().copied().collect::<Option<Vec<_>>>() {
        return Ok(all.join("\n").into());
    }
    let plain = |(part, text): (&Value, Option<&str>)| {
        if let Some(text) = text {
            return Ok(json!({"type": "text", "text": text}));
        }
        if !matches!(part["type"].as_str(), Some("image_url" | "input_image" | "image")) {
            bail!("content has a part that is not text or an image");
        }
        let given = PLACES.iter().find_map(|place| part.pointer(place)?.as_str());
        let given =
            given.ok_or_else(|| bad_input!("an image's part needs its url, or its data"))?;
        images.push(image::from_text(given.as_bytes())?);
        Ok(json!({"type": "image"}))
    };
    parts.iter().zip(texts).map(plain).collect()
}
