//! Samples become Whisper's log-mel spectrum, as its feature extractor makes it.

use std::f64::consts::TAU;

use berth_checkpoint::decoder::SpectrumSettings;
use berth_core::{
    error::{Error, Result},
    tensor::HostTensor,
};
use realfft::RealFftPlanner;

const LEAST_POWER: f32 = 1e-10;
/// How many powers of ten below the loudest are told apart.
const RANGE: f32 = 8.0;
const HIGHEST_FREQUENCY: f64 = 8000.0;

pub struct Spectrum {
    settings: SpectrumSettings,
    /// Frames by bands. There is at least a window of them.
    values: Vec<f32>,
}

/// A triangle over some neighbouring frequencies.
struct Band {
    first: usize,
    weights: Vec<f32>,
}

impl Spectrum {
    pub fn new(mut samples: Vec<f32>, settings: SpectrumSettings) -> Result<Self> {
        let SpectrumSettings { frame, hop, window, .. } = settings;
        let heard = samples.len();
        samples.resize(heard.max(window * hop), 0.0);
        let last = samples.len() - 1;
        let hann = Vec::from_iter(
            (0..frame).map(|at| (0.5 - 0.5 * (TAU * at as f64 / frame as f64).cos()) as f32),
        );
        let bands = bands(settings);
        let transform = RealFftPlanner::new().plan_fft_forward(frame);
        let mut input = transform.make_input_vec();
        let mut output = transform.make_output_vec();
        let mut scratch = transform.make_scratch_vec();
        let mut values = vec![LEAST_POWER.log10(); samples.len() / hop * bands.len()];
        let centres = (0..heard + frame).step_by(hop);
        for (centre, levels) in centres.zip(values.chunks_exact_mut(bands.len())) {
            for (at, (value, weight)) in input.iter_mut().zip(&hann).enumerate() {
                // Each end is a mirror.
                let place = (centre + at).abs_diff(frame / 2);
                *value = weight * samples[last - last.abs_diff(place)];
            }
            let done = transform.process_with_scratch(&mut input, &mut output, &mut scratch);
            done.map_err(|error| Error::internal(error.to_string()))?;
            for (level, Band { first, weights }) in levels.iter_mut().zip(&bands) {
                let powers = output[*first..]
                    .iter()
                    .zip(weights)
                    .map(|(wave, weight)| wave.norm_sqr() * weight);
                *level = powers.sum::<f32>().max(LEAST_POWER).log10();
            }
        }
        let floor = values.iter().copied().fold(f32::MIN, f32::max) - RANGE;
        values.iter_mut().for_each(|level| *level = (level.max(floor) + 4.0) / 4.0);
        Ok(Self { settings, values })
    }

    pub fn frames(&self) -> usize {
        self.values.len() / self.settings.bands
    }

    /// With that of one window.
    pub fn size_in_bytes(&self) -> usize {
        (self.frames() + self.settings.window) * self.settings.bands * size_of::<f32>()
    }

    /// From this frame on, and filled up with zeros.
    pub fn window(&self, start: usize) -> Result<HostTensor> {
        let SpectrumSettings { bands, window, .. } = self.settings;
        let mut values =
            self.values[start * bands..self.frames().min(start + window) * bands].to_vec();
        values.resize(window * bands, 0.0);
        HostTensor::from_floats(vec![window, bands], &values)
    }
}

/// On Slaney's scale, which is even up to 1 kHz and logarithmic above. They all have the same area.
fn bands(SpectrumSettings { rate, frame, bands, .. }: SpectrumSettings) -> Vec<Band> {
    const KNEE: f64 = 15.0;
    let growth = 6.4_f64.ln() / 27.0;
    let highest = KNEE + (HIGHEST_FREQUENCY / 1000.0).ln() / growth;
    let edge = |index: usize| match highest * index as f64 / (bands + 1) as f64 {
        mel @ ..KNEE => 1000.0 * mel / KNEE,
        mel => 1000.0 * (growth * (mel - KNEE)).exp(),
    };
    let step = (rate / 2) as f64 / (frame / 2) as f64;
    let band = |index: usize| {
        let [low, peak, high] = [index, index + 1, index + 2].map(edge);
        let first = (low / step).ceil() as usize;
        let weights = (first..(high / step).ceil() as usize).map(|bin| {
            let frequency = bin as f64 * step;
            let height = ((frequency - low) / (peak - low)).min((high - frequency) / (high - peak));
            (height * 2.0 / (high - low)) as f32
        });
        Band { first, weights: weights.collect() }
    };
    (0..bands).map(band).collect()
}
