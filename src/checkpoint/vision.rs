//! What the files beside a vision model say about its images and its labels.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use berth_core::{
    error::{Error, Result},
    image::{Filter, ImageSettings, Resize},
    task::Scoring,
};
use serde_json::{Value, json};

use crate::{json_file::JsonFile, labels::Labels};

const PREPROCESSOR: &str = "preprocessor_config.json";
const NAMES: &str = "index_to_name.json";

/// By channel, CLIP's `image_mean` and `image_std`, which other processors have taken over.
pub(crate) const CLIP_MEAN: [f64; 3] = [0.48145466, 0.4578275, 0.40821073];
pub(crate) const CLIP_STD: [f64; 3] = [0.26862954, 0.26130258, 0.27577711];

/// From the first of the folders that has it.
fn find(folders: &[PathBuf], name: &str) -> Result<Option<JsonFile>> {
    let path = folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
    path.as_deref().map(JsonFile::read).transpose()
}

/// What transformers' image processor would do, if one of these folders describes it.
pub fn read_preprocessor(folders: &[PathBuf]) -> Result<Option<ImageSettings>> {
    // Models of sound have a file of the same name.
    let keys = ["size", "image_mean", "data_config"];
    let is_for_images = |file: &JsonFile| keys.iter().any(|key| file.is_set(key));
    find(folders, PREPROCESSOR)?.filter(is_for_images).map(read_steps).transpose()
}

/// The settings of a checkpoint's processor of images or of sound. transformers 5 saves them under
/// `key` in another file.
pub(crate) fn processor_in(folder: &Path, key: &str) -> Result<JsonFile> {
    let newer = JsonFile::read_if_present(&folder.join("processor_config.json"))?;
    if newer.is_set(key) {
        newer.section(&[key])
    } else {
        JsonFile::read(&folder.join(PREPROCESSOR))
    }
}

/// The class that an image processor's file names, under its newer key or its older one.
pub(crate) fn processor_class(file: &JsonFile) -> Result<Option<String>> {
    Ok(file.get::<String>("image_processor_type")?.or(file.get("feature_extractor_type")?))
}

/// For a processor whose sizes depend on the image: its filter, and what it does to each value.
pub(crate) fn read_levels(file: &JsonFile, defaults: Value) -> Result<ImageSettings> {
    let mut file = file.with_defaults(defaults);
    file.set_all(
        json!({"do_resize": false, "do_pad": false, "do_center_crop": false, "size": null}),
    );
    read_steps(file)
}

pub(crate) fn read_steps(file: JsonFile) -> Result<ImageSettings> {
    let other = [
        "data_config",
        "do_pad",
        "do_flip_channel_order",
        "do_color_quantize",
        "rescale_offset",
        "include_top",
    ];
    if let Some(key) = other.into_iter().find(|key| file.is_set(key)) {
        return Err(file
            .lack(format_args!("{key} is not implemented"))
            .advise("remove the file, and give image_resize and the like in berth.toml"));
    }
    let class = processor_class(&file)?.unwrap_or_default();
    // A key that is left out has its class's default.
    let is_among = |families: &[&str]| families.iter().any(|family| class.starts_with(family));
    let crops = !is_among(&["ViTImage", "ViTFeature"])
        && file.or("do_center_crop", file.is_set("crop_size"))?;
    let mut crop = crops.then(|| read_box(&file, "crop_size")).transpose()?;
    let crop_share = file.get::<f64>("crop_pct")?.or(is_among(&["ConvNext"]).then_some(0.875));
    let is_bicubic = is_among(&["Beit", "Bit", "Blip", "CLIP", "ConvNext", "DeiT", "Siglip"]);
    let shorter = match file.fields.get("size") {
        Some(Value::Object(size))
            if size.contains_key("shortest_edge") && !size.contains_key("longest_edge") =>
        {
            Some(file.section(&["size"])?.size("shortest_edge")?)
        }
        // A bare number is a square, unless a crop follows. BEiT and DeiT crop a square.
        Some(Value::Number(_))
            if crop_share.is_some() || (crops && !is_among(&["Beit", "DeiT"])) =>
        {
            Some(file.size("size")?)
        }
        _ => None,
    };
    let resize = match (shorter, crop_share) {
        _ if !file.or("do_resize", true)? => Resize::Off,
        // ConvNeXt's processor, which ResNets use too, warps large images and crops small ones.
        (Some(side @ 384..), Some(_)) => Resize::Exact(side, side),
        (Some(side), Some(share @ 0.1..=1.0)) => {
            crop = Some((side, side));
            Resize::Shorter((side as f64 / share) as usize)
        }
        (_, Some(share)) => {
            return Err(file.refuse(format_args!("crop_pct = {share} does not go with its size")));
        }
        (Some(side), None) => Resize::Shorter(side),
        (None, None) => {
            read_box(&file, "size").map(|(height, width)| Resize::Exact(height, width))?
        }
    };
    // Values are divided by 255 in any case, so another factor goes into these.
    let factor = if file.or("do_rescale", true)? {
        255.0 * file.or("rescale_factor", 1.0 / 255.0)?
    } else {
        255.0
    };
    let channels = |key, neutral: f64| {
        let given = if file.or("do_normalize", true)? {
            file.required::<Vec<f64>>(key)
                .or_else(|_| file.required(key).map(|all| vec![all; 3]))?
        } else {
            vec![neutral; 3]
        };
        Ok::<_, Error>(Some(given.into_iter().map(|value| (value / factor) as f32).collect()))
    };
    Ok(ImageSettings {
        resize: Some(resize),
        crop: Some(crop),
        filter: Some(match file.or("resample", if is_bicubic { 3 } else { 2 })? {
            0 => Filter::Nearest,
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            other => return Err(file.refuse(format_args!("resample = {other} is not implemented"))),
        }),
        mean: channels("image_mean", 0.0)?,
        deviation: channels("image_std", 1.0)?,
        rounds_crop_down: true,
    })
}

/// A height and a width.
fn read_box(file: &JsonFile, key: &str) -> Result<(usize, usize)> {
    if file.fields.get(key).is_some_and(Value::is_object) {
        let size = file.section(&[key])?;
        return Ok((size.size("height")?, size.size("width")?));
    }
    file.size(key).map(|side| (side, side))
}

/// TorchServe's file of names, or else the `id2label` of a `config.json`.
pub fn read_labels(folders: &[PathBuf]) -> Result<Option<Labels>> {
    let Some(file) = find(folders, NAMES)? else {
        let Some(config) = find(folders, "config.json")? else { return Ok(None) };
        let count = config.section(&["id2label"])?.fields.len();
        return (count > 0).then(|| Labels::read(&config, count)).transpose();
    };
    let names: Vec<String> = match file.get("object_type_names")? {
        Some(names) => names,
        None => {
            // ImageNet's entries are an id and then a name.
            let entry = |(key, value): (&String, &Value)| {
                let name =
                    value.as_array().and_then(|names| names.last()).unwrap_or(value).as_str()?;
                Some((key.parse::<usize>().ok()?, name.to_owned()))
            };
            let names: Option<BTreeMap<_, _>> = file.fields.iter().map(entry).collect();
            let names = names.filter(|names| names.keys().copied().eq(0..names.len()));
            let cause = r#"it must name each index from 0, as in {"0": "cat", "1": "dog"}"#;
            names.ok_or_else(|| file.refuse(cause))?.into_values().collect()
        }
    };
    let scoring = if names.len() == 1 { Scoring::Sigmoid } else { Scoring::Softmax };
    Ok(Some(Labels { names, scoring }))
}
