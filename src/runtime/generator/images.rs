//! The images of a chat become text in its prompt, and pixels for the tokens of that text.

use std::sync::Arc;

use berth_checkpoint::{
    image_reader::{ImagePlan, ImageReader},
    spec::{ModelSpec, Tower},
};
use berth_codec::image;
use berth_core::{
    bad_input,
    error::{Error, Place, Result},
    media::{Digest, Media, PromptImage},
    memory::Permit,
    tensor::HostTensor,
    units::Limit,
};
use bytes::Bytes;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use crate::Preprocessor;

pub struct Sight {
    pub reader: ImageReader,
    pub spec: Arc<ModelSpec>,
    /// It only scales the values.
    pub preprocessor: Preprocessor,
    pub max_pixels: Limit<usize>,
}

/// Images of which only the headers have been read.
pub struct Pictures<'a> {
    sight: &'a Sight,
    planned: Vec<(Bytes, ImagePlan)>,
}

impl Sight {
    pub fn shape_messages(&self, messages: &mut [Value]) {
        for message in messages.iter_mut().filter(|_| self.reader.wants_parts) {
            if let text @ Value::String(_) = &mut message["content"] {
                *text = json!([{"type": "text", "text": text.take()}]);
            }
        }
    }

    /// Puts each image's text in place of its marker.
    pub fn plan(&self, text: &mut String, images: Vec<Media>) -> Result<Pictures<'_>> {
        let ImageReader { marker, plan, .. } = &self.reader;
        let count = images.len();
        let markers = text.matches(marker).count();
        if markers != count {
            return Err(bad_input!(
                "the chat has {count} images, and comes to a prompt with {markers} of {marker}"
            )
            .advise(
                "no text may spell that token, and the chat template must write one for each image",
            ));
        }
        let mut between = text.split(marker);
        let mut whole = between.next().unwrap_or_default().to_owned();
        let mut planned = Vec::new();
        for (index, (media, after)) in images.into_iter().zip(between).enumerate() {
            let file = media.into_file()?;
            let own = image::upright_size(&file, &self.max_pixels).and_then(plan);
            let own = own.map_err(|error| error.at(Place::Item("image", index)))?;
            whole.extend([&own.text[..], after]);
            planned.push((file, own));
        }
        *text = whole;
        Ok(Pictures { sight: self, planned })
    }

    /// What the tower takes of one image, in order.
    fn pieces(&self, file: &[u8], plan: &ImagePlan, memory: &Permit) -> Result<Vec<HostTensor>> {
        let areas = plan.sizes.iter().map(|[height, width]| height * width);
        let kept = areas.clone().next_back().unwrap_or(0) + plan.tile.map_or(0, |side| side * side);
        let kept = kept * 3 * size_of::<f32>();
        memory.reserve(kept).and_then(|()| memory.charge(kept))?;
        let passing = 2 * image::decoded_size(file, &self.max_pixels)? + 6 * areas.sum::<usize>();
        memory.with_scratch(passing, || {
            let mut whole = image::decode(file, &self.max_pixels)?;
            for &size in &plan.sizes {
                whole = self.preprocessor.resized(whole, size)?;
            }
            let mut pieces = Vec::new();
            if let Some(side) = plan.tile {
                for top in (0..whole.height()).step_by(side) {
                    for left in (0..whole.width()).step_by(side) {
                        pieces.push(
                            self.preprocessor
                                .apply(whole.crop_imm(left, top, side as u32, side as u32), None)?,
                        );
                    }
                }
                whole = self.preprocessor.resized(whole, [side; 2])?;
            }
            pieces.push(self.preprocessor.apply(whole, None)?);
            Ok(pieces)
        })
    }
}

impl Pictures<'_> {
    /// Decodes them, and finds the tokens that stand for each piece.
    pub fn prepare(self, tokens: &[u32], memory: &Permit) -> Result<Vec<PromptImage>> {
        let Self { sight, planned } = self;
        let Some(tower) = &sight.spec.tower else { return Err(Error::dropped()) };
        let places = (0..tokens.len()).filter(|&place| tokens[place] == sight.reader.token);
        let mut places = &Vec::from_iter(places)[..];
        let mut images = Vec::new();
        let mut digest = Digest::default();
        for (index, (file, plan)) in planned.into_iter().enumerate() {
            digest = Sha256::new().chain_update(digest).chain_update(&file).finalize().into();
            let pieces = sight.pieces(&file, &plan, memory);
            for pixels in pieces.map_err(|error| error.at(Place::Item("image", index)))? {
                images.push(place(tower, pixels, digest, &mut places).ok_or_else(misplaced)?);
            }
        }
        if places.is_empty() { Ok(images) } else { Err(misplaced()) }
    }
}

/// It takes the first of `places`, which must follow one another.
fn place(
    tower: &Tower,
    pixels: HostTensor,
    digest: Digest,
    places: &mut &[usize],
) -> Option<PromptImage> {
    let [rows, columns] = tower.grid([pixels.shape()[2], pixels.shape()[3]]);
    let own = places.split_off(..rows * columns)?;
    let tokens = *own.first()?..own.last()? + 1;
    (tokens.len() == own.len()).then_some(PromptImage { pixels, tokens, columns, digest })
}

fn misplaced() -> Error {
    bad_input!("the prompt's image tokens do not match its images")
        .advise("no text may spell that token, and truncation cannot cut an image")
}
