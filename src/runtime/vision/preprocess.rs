//! Resizes, crops and normalises an image as torchvision and transformers do with Pillow.

use std::fmt;

use berth_core::{
    bad_input,
    error::{Error, Kind, Result},
    image::{Filter, ImageSettings, Resize},
    tensor::{Datatype, Element, HostTensor},
};
use fast_image_resize::{
    FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer,
    images::{Image, ImageRef},
};
use image::{DynamicImage, RgbImage};

const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];
/// A long, thin image grows without bound when its shorter side is fixed.
const MAX_INPUT_PIXELS: usize = 1 << 24;

pub struct Preprocessor {
    resize: Resize,
    crop: Option<(usize, usize)>,
    filter: Filter,
    /// One for each channel.
    mean: Vec<f32>,
    deviation: Vec<f32>,
    rounds_crop_down: bool,
}

/// Along one axis: what is read from the image, and where in the model's input it goes.
struct Stretch {
    from: f64,
    extent: f64,
    offset: usize,
    length: usize,
}

impl Preprocessor {
    /// What is not given is as for ImageNet.
    pub fn new(given: ImageSettings) -> Result<Self> {
        let (resize, crop) = match (given.resize, given.crop) {
            (Some(resize), Some(crop)) => (resize, crop),
            (Some(Resize::Shorter(side)), None) => (Resize::Shorter(side), Some((side, side))),
            (Some(resize), None) => (resize, None),
            (None, Some(Some((height, width)))) => {
                (Resize::Shorter(height.max(width) * 8 / 7), Some((height, width)))
            }
            (None, crop) => (Resize::Shorter(256), crop.unwrap_or(Some((224, 224)))),
        };
        let mean = given.mean.unwrap_or(IMAGENET_MEAN.into());
        let deviation = given.deviation.unwrap_or(IMAGENET_DEVIATION.into());
        if mean.len() != deviation.len()
            || ![1, 3].contains(&mean.len())
            || deviation.contains(&0.0)
        {
            let problem =
                format!("the images' mean is {mean:?}, and their deviation {deviation:?}");
            let advice =
                "give three of each, or one of each for grey images; no deviation can be zero";
            return Err(Error::bad_input(problem).advise(advice));
        }
        let filter = given.filter.unwrap_or(Filter::Bilinear);
        Ok(Self { resize, crop, filter, mean, deviation, rounds_crop_down: given.rounds_crop_down })
    }

    /// It takes an image at the size that it has.
    pub fn of_levels(settings: ImageSettings) -> Result<Self> {
        Self::new(ImageSettings { resize: Some(Resize::Off), crop: Some(None), ..settings })
    }

    /// To a height and a width, in colour, with its own filter.
    pub fn resized(
        &self,
        image: DynamicImage,
        [height, width]: [usize; 2],
    ) -> Result<DynamicImage> {
        check_size(height, width)?;
        let down = self.stretch(image.height() as usize, height, height);
        let across = self.stretch(image.width() as usize, width, width);
        let pixels =
            RgbImage::from_raw(width as u32, height as u32, self.resample(image, &down, &across)?);
        pixels
            .map(DynamicImage::from)
            .ok_or_else(|| Error::internal("a model of grey images has no tiles"))
    }

    pub fn blank(&self, datatype: Option<Datatype>) -> Result<HostTensor> {
        let (height, width) = self.crop.unwrap_or((224, 224));
        let shade = |x: u32, y: u32| image::Rgb([x as u8, y as u8, (x ^ y) as u8]);
        let image = RgbImage::from_fn(width.min(1024) as u32, height.min(1024) as u32, shade);
        self.apply(image.into(), datatype)
    }

    /// One image with its batch axis, channels first, in the model's own type of float.
    pub fn apply(&self, image: DynamicImage, datatype: Option<Datatype>) -> Result<HostTensor> {
        let height = image.height() as usize;
        let width = image.width() as usize;
        let count = self.mean.len();
        let (scaled_height, scaled_width) = match self.resize {
            Resize::Off => (height, width),
            Resize::Exact(height, width) => (height, width),
            Resize::Shorter(side) if width <= height => (side * height / width, side),
            Resize::Shorter(side) => (side, side * width / height),
        };
        let (rows, columns) = self.crop.unwrap_or((scaled_height, scaled_width));
        check_size(rows, columns)?;
        // Weights that are computed for a part round differently from those of transformers'
        // processors, so for those only a long image is cut before it is resized.
        let scaled = scaled_height * scaled_width;
        let is_whole = self.rounds_crop_down
            && count == 3
            && (rows * columns + 1..MAX_INPUT_PIXELS.min(4 * rows * columns)).contains(&scaled);
        let image =
            if is_whole { self.resized(image, [scaled_height, scaled_width])? } else { image };
        let down = self.stretch(image.height() as usize, scaled_height, rows);
        let across = self.stretch(image.width() as usize, scaled_width, columns);
        let pixels = self.resample(image, &down, &across)?;

        let mut values = Vec::with_capacity(count * rows * columns);
        for (channel, (&mean, &deviation)) in self.mean.iter().zip(&self.deviation).enumerate() {
            let levels: [f32; 256] =
                std::array::from_fn(|level| (level as f32 / 255.0 - mean) / deviation);
            let start = values.len() + down.offset * columns + across.offset;
            // A crop that is larger than the image has black edges.
            values.resize(values.len() + rows * columns, levels[0]);
            let lines = values[start..].chunks_mut(columns);
            for (line, row) in lines.zip(pixels.chunks_exact(count * across.length)) {
                for (value, pixel) in line.iter_mut().zip(row.chunks_exact(count)) {
                    *value = levels[usize::from(pixel[channel])];
                }
            }
        }
        let shape = vec![1, count, rows, columns];
        match datatype.filter(|&datatype| datatype.is_float() && datatype != Datatype::Fp32) {
            Some(other) => {
                let elements = values.into_iter().map(|value| Element::Float(value.into()));
                HostTensor::from_elements(other, shape, elements).ok_or_else(|| {
                    Error::internal(format!("the image's values do not fit {other}"))
                })
            }
            None => HostTensor::from_floats(shape, &values),
        }
    }

    fn stretch(&self, size: usize, scaled: usize, whole: usize) -> Stretch {
        let spare = scaled.saturating_sub(whole) as f64 / 2.0;
        let length = whole.min(scaled);
        let step = size as f64 / scaled as f64;
        let from =
            if self.rounds_crop_down { spare.floor() } else { spare.round_ties_even() } * step;
        let offset = (whole - length + usize::from(self.rounds_crop_down)) / 2;
        let extent = (length as f64 * step).min(size as f64 - from);
        Stretch { from, extent, offset, length }
    }

    /// Only the part that the crop keeps is computed.
    fn resample(&self, image: DynamicImage, down: &Stretch, across: &Stretch) -> Result<Vec<u8>> {
        let width = image.width();
        let height = image.height();
        let colour = image.into_rgb8().into_raw();
        // Pillow's weights.
        let grey = |pixel: &[u8]| {
            let [red, green, blue] = [0, 1, 2].map(|channel| u32::from(pixel[channel]));
            ((19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16) as u8
        };
        let (pixels, kind) = match self.mean.len() {
            1 => (colour.chunks_exact(3).map(grey).collect(), PixelType::U8),
            _ => (colour, PixelType::U8x3),
        };
        let algorithm = match self.filter {
            Filter::Nearest => ResizeAlg::Nearest,
            Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
            Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
            Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
        };
        let failed = |error: &dyn fmt::Display| bad_input!("the image cannot be resized: {error}");
        let resize = |pixels: &[u8], width: u32, down: &Stretch, across: &Stretch| {
            let source =
                ImageRef::new(width, height, pixels, kind).map_err(|error| failed(&error))?;
            let mut target = Image::new(across.length as u32, down.length as u32, kind);
            let options = ResizeOptions::new().resize_alg(algorithm);
            let options = options.crop(across.from, down.from, across.extent, down.extent);
            Resizer::new()
                .resize(&source, &mut target, &options)
                .map_err(|error| failed(&error))?;
            Ok(target.into_vec())
        };
        if height as usize * across.length > MAX_INPUT_PIXELS {
            return resize(&pixels, width, down, across);
        }
        // Pillow rounds after scaling the rows. The other order moves a ResNet's scores by up to 0.02.
        let unchanged = |size: usize| self.stretch(size, size, size);
        let narrow = resize(&pixels, width, &unchanged(height as usize), across)?;
        resize(&narrow, across.length as u32, down, &unchanged(across.length))
    }
}

fn check_size(rows: usize, columns: usize) -> Result<()> {
    if rows * columns > MAX_INPUT_PIXELS {
        let message = format!(
            "the model's input would be {columns}×{rows}, and the limit is {MAX_INPUT_PIXELS} pixels"
        );
        return Err(Error::new(Kind::TooLarge, message));
    }
    Ok(())
}

impl fmt::Display for Preprocessor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let filter = format!("{:?}", self.filter).to_lowercase();
        match self.resize {
            Resize::Off => write!(formatter, "no resize"),
            Resize::Shorter(side) => write!(formatter, "shorter side to {side}, {filter}"),
            Resize::Exact(height, width) => {
                write!(formatter, "resize to {height}x{width}, {filter}")
            }
        }?;
        if let Some((height, width)) = self.crop {
            write!(formatter, "; crop {height}x{width}")?;
        }
        write!(formatter, "; mean {:?}, std {:?}", self.mean, self.deviation)
    }
}
