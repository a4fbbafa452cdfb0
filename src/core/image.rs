//! How an image becomes a model's input.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resize {
    Off,
    Shorter(usize),
    /// A height and a width.
    Exact(usize, usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

/// `None` is for what was not given.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ImageSettings {
    pub resize: Option<Resize>,
    /// A height and a width, unless it is off.
    pub crop: Option<Option<(usize, usize)>>,
    pub filter: Option<Filter>,
    /// One for each channel: three, or one for a model of grey images.
    pub mean: Option<Vec<f32>>,
    pub deviation: Option<Vec<f32>>,
    /// transformers halves an odd margin downwards, and torchvision to the even number.
    pub rounds_crop_down: bool,
}

impl ImageSettings {
    pub fn or(self, weaker: Self) -> Self {
        Self {
            resize: self.resize.or(weaker.resize),
            crop: self.crop.or(weaker.crop),
            filter: self.filter.or(weaker.filter),
            mean: self.mean.or(weaker.mean),
            deviation: self.deviation.or(weaker.deviation),
            rounds_crop_down: weaker.rounds_crop_down,
        }
    }
}
