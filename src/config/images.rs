//! The settings of a model that takes images.

use berth_core::{
    error::Result,
    image::{Filter, ImageSettings, Resize},
};

use crate::{
    Layers,
    values::{self, Parsed},
};

/// Far above any model's input, and it bounds a tensor.
const MAX_SIDE: usize = 8192;

pub(super) fn read(layers: &Layers) -> Result<ImageSettings> {
    Ok(ImageSettings {
        resize: layers.optional("image-resize", resize)?,
        crop: layers.optional("image-crop", crop)?,
        filter: layers.optional("image-filter", filter)?,
        mean: layers.optional("image-mean", channels)?,
        deviation: layers.optional("image-std", channels)?,
        rounds_crop_down: false,
    })
}

/// A list in `berth.toml` arrives in its brackets.
fn numbers<T: std::str::FromStr>(text: &str) -> Option<Vec<T>> {
    let numbers = text.trim_matches(['[', ']']).split([',', 'x', 'X', '×']);
    numbers.map(|number| number.trim().parse().ok()).collect()
}

fn resize(text: &str) -> Parsed<Resize> {
    match numbers(text).as_deref() {
        Some(&[side @ 1..=MAX_SIDE]) => Ok(Resize::Shorter(side)),
        Some(&[height @ 1..=MAX_SIDE, width @ 1..=MAX_SIDE]) => Ok(Resize::Exact(height, width)),
        _ if values::boolean(text) == Ok(false) => Ok(Resize::Off),
        _ => Err(format!(
            "give a side such as 256, a height and a width such as 224x224, or off; the most is {MAX_SIDE}"
        )),
    }
}

fn crop(text: &str) -> Parsed<Option<(usize, usize)>> {
    Ok(match resize(text)? {
        Resize::Off => None,
        Resize::Shorter(side) => Some((side, side)),
        Resize::Exact(height, width) => Some((height, width)),
    })
}

fn filter(text: &str) -> Parsed<Filter> {
    match text.to_lowercase().as_str() {
        "nearest" => Ok(Filter::Nearest),
        "bilinear" => Ok(Filter::Bilinear),
        "bicubic" => Ok(Filter::Bicubic),
        "lanczos" => Ok(Filter::Lanczos),
        _ => Err("give nearest, bilinear, bicubic or lanczos".into()),
    }
}

fn channels(text: &str) -> Parsed<Vec<f32>> {
    let values = numbers::<f32>(text).filter(|values| {
        [1, 3].contains(&values.len()) && values.iter().all(|value| value.is_finite())
    });
    values.ok_or(
        "give three numbers, for red, green and blue, or one for a model of grey images".into(),
    )
}
