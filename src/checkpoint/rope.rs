//! Rotary position frequencies, under each scaling that checkpoints use.

use std::{borrow::Cow, f64::consts::TAU};

use berth_core::error::Result;
use serde_json::json;

use crate::json_file::{JsonFile, MAX_SIZE};

#[derive(Debug, Clone)]
pub struct Rope {
    frequencies: Vec<f32>,
    /// By pair, which of a patch's positions turns it. Empty where tokens have only one.
    pub axes: Vec<Axis>,
    /// Past this length, a sequence gets other frequencies.
    stretch: Option<(usize, Stretch)>,
    /// Multiplies both the sines and the cosines.
    pub amplitude: f32,
    /// Whether a sequence that outgrows its frequencies is computed again, as Phi-3 has it.
    pub recomputes_keys: bool,
    max_length: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    Time,
    Row,
    Column,
}

#[derive(Debug, Clone)]
enum Stretch {
    Dynamic { base: f64, factor: f64 },
    Fixed(Vec<f32>),
}

/// In FP32 as transformers does it, since a far position magnifies any difference in rounding.
fn plain(base: f64, pairs: usize) -> impl Iterator<Item = f32> {
    (0..pairs).map(move |pair| 1.0 / (base as f32).powf(pair as f32 / pairs as f32))
}

fn share_turned(scaling: &JsonFile) -> Result<f64> {
    match scaling.positive_or("partial_rotary_factor", 1.0)? {
        share @ ..=1.0 => Ok(share),
        share => Err(scaling.refuse(format_args!("partial_rotary_factor cannot be {share}"))),
    }
}

impl Rope {
    pub fn unscaled(base: f64, pairs: usize) -> Self {
        Self {
            frequencies: plain(base, pairs).collect(),
            axes: Vec::new(),
            stretch: None,
            amplitude: 1.0,
            recomputes_keys: false,
            max_length: usize::MAX,
        }
    }

    /// Half of the pairs turn with a patch's row, and half with its column.
    pub(crate) fn axial(base: f64, pairs: usize) -> Self {
        let half = Self::unscaled(base, pairs / 2);
        let axes = [Axis::Row, Axis::Column].map(|axis| vec![axis; pairs / 2]).concat();
        Self { frequencies: half.frequencies.repeat(2), axes, ..half }
    }

    /// Qwen's M-RoPE: the axes take turns, until rows and columns have had so many pairs.
    pub(crate) fn interleave_axes(&mut self, rows: usize, columns: usize) {
        let axis = |pair: usize| match pair % 3 {
            1 if pair / 3 < rows => Axis::Row,
            2 if pair / 3 < columns => Axis::Column,
            _ => Axis::Time,
        };
        self.axes = (0..self.frequencies.len()).map(axis).collect();
    }

    /// From the usual keys, for a family that turns whole heads.
    pub(crate) fn read(config: &JsonFile, head_size: usize) -> Result<Self> {
        Self::of_whole_heads(config, &Self::parameters(config)?, head_size)
    }

    /// The section that describes it, with the keys that older configs keep beside it.
    pub(crate) fn parameters(config: &JsonFile) -> Result<JsonFile> {
        Ok(config.section(&["rope_scaling", "rope_parameters"])?.with_defaults(json!({
            "rope_theta": config.or("rope_theta", 1e4)?,
            "partial_rotary_factor": config.or("partial_rotary_factor", 1.0)?,
        })))
    }

    /// The section for one type of layer, in a family whose types each have their own.
    pub(crate) fn layer_parameters(
        config: &JsonFile,
        layer_type: &str,
        theta: f64,
    ) -> Result<JsonFile> {
        let section = config.section(&["rope_parameters"])?.section(&[layer_type])?;
        Ok(section.with_defaults(json!({"rope_theta": theta})))
    }

    /// For a type of layer that also follows an older config's one `rope_scaling`.
    pub(crate) fn scaled_layer_parameters(
        config: &JsonFile,
        layer_type: &str,
        theta: f64,
    ) -> Result<JsonFile> {
        let mut parameters = Self::layer_parameters(config, layer_type, theta)?;
        parameters.fields.extend(config.section(&["rope_scaling"])?.fields);
        Ok(parameters)
    }

    pub(crate) fn kind(parameters: &JsonFile) -> Result<String> {
        parameters.or("rope_type", parameters.or("type", "default".to_owned())?)
    }

    pub(crate) fn of_whole_heads(
        config: &JsonFile,
        parameters: &JsonFile,
        head_size: usize,
    ) -> Result<Self> {
        if Self::kind(parameters)? != "proportional"
            && parameters.or("partial_rotary_factor", 1.0)? != 1.0
        {
            return Err(config
                .lack("a partial_rotary_factor is not implemented for this architecture")
                .advise("serve a checkpoint that rotates whole heads"));
        }
        Self::new(config, parameters, head_size)
    }

    /// For a family in which `partial_rotary_factor` is the share of each head that is turned.
    pub(crate) fn of_part(config: &JsonFile, scaling: &JsonFile, head_size: usize) -> Result<Self> {
        Self::new(config, scaling, (head_size as f64 * share_turned(scaling)?) as usize)
    }

    /// It turns the first `size` values of each head.
    pub(crate) fn new(config: &JsonFile, scaling: &JsonFile, size: usize) -> Result<Self> {
        if size == 0 || !size.is_multiple_of(2) {
            let cause = format!("rotating {size} values of a head is not implemented");
            return Err(config.lack(cause));
        }
        let base = scaling.positive_or("rope_theta", 1e4)?;
        let positions = config.size("max_position_embeddings")?;
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original = config.or(ORIGINAL, scaling.or(ORIGINAL, positions)?)?.max(1);
        let kind = Self::kind(scaling)?;
        if ["linear", "dynamic", "llama3"].contains(&kind.as_str()) && !scaling.is_set("factor") {
            return Err(config.refuse(format_args!("the RoPE scaling {kind} needs a factor")));
        }
        let factor: f64 = scaling.or("factor", positions as f64 / original as f64)?;
        let stretched = |length: usize| positions.max((length as f64 * factor) as usize);
        let mut rope = Self { max_length: positions, ..Self::unscaled(base, size / 2) };
        match kind.as_str() {
            "default" => {}
            "linear" => {
                rope.slow_down(factor, |_, _| 1.0);
                rope.max_length = stretched(positions);
            }
            "dynamic" => {
                rope.stretch = Some((positions, Stretch::Dynamic { base, factor }));
                rope.max_length = stretched(positions);
            }
            "llama3" => {
                let low: f64 = scaling.required("low_freq_factor")?;
                let high: f64 = scaling.required("high_freq_factor")?;
                let turns = |frequency| original as f64 * frequency / TAU;
                rope.slow_down(factor, |_, frequency| (high - turns(frequency)) / (high - low));
            }
            "yarn" => {
                rope.apply_yarn(scaling, base, factor, original)?;
                rope.max_length = stretched(original);
            }
            "proportional" => {
                let turned = (size as f64 * share_turned(scaling)?) as usize / 2;
                rope.frequencies[turned..].fill(0.0);
                rope.slow_down(scaling.or("factor", 1.0)?, |_, _| 1.0);
            }
            "longrope" => rope.apply_longrope(scaling, factor, original)?,
            other => {
                return Err(config
                    .lack(format_args!("the RoPE scaling {other} is not implemented"))
                    .advise("berth has default, linear, dynamic, llama3, yarn, longrope and proportional"));
            }
        }
        let longest = rope.frequencies(rope.max_length);
        if !rope
            .frequencies
            .iter()
            .chain(&*longest)
            .chain([&rope.amplitude])
            .all(|each| each.is_finite())
        {
            let cause = format!("the RoPE scaling {kind} gives angles that are not numbers");
            return Err(config.refuse(cause).advise(format!("check its factors, and {ORIGINAL}")));
        }
        Ok(rope)
    }

    /// Divides by `factor` the share of each frequency that `share` gives, from 0 to 1.
    fn slow_down(&mut self, factor: f64, share: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let wide = f64::from(*frequency);
            let share = share(pair as f64, wide).clamp(0.0, 1.0);
            *frequency = (wide * (1.0 - share + share / factor)) as f32;
        }
    }

    fn apply_yarn(
        &mut self,
        scaling: &JsonFile,
        base: f64,
        factor: f64,
        original: usize,
    ) -> Result<()> {
        let pairs = self.frequencies.len() as f64;
        let pair_with = |turns: f64| pairs * (original as f64 / (turns * TAU)).log(base);
        let mut first = pair_with(scaling.or("beta_fast", 32.0)?);
        let mut last = pair_with(scaling.or("beta_slow", 1.0)?);
        if scaling.or("truncate", true)? {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(2.0 * pairs - 1.0);
        let width = if first == last { 0.001 } else { last - first };
        self.slow_down(factor, |pair, _| (pair - first) / width);

        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let usual = match (scaling.or("mscale", 0.0)?, scaling.or("mscale_all_dim", 0.0)?) {
            (0.0, _) | (_, 0.0) => gain(1.0),
            (above, below) => gain(above) / gain(below),
        };
        self.amplitude = scaling.or("attention_factor", usual)? as f32;
        Ok(())
    }

    fn apply_longrope(&mut self, scaling: &JsonFile, factor: f64, original: usize) -> Result<()> {
        let divided = |key: &str| {
            let divisors = scaling.required::<Vec<f32>>(key)?;
            let pairs = self.frequencies.len();
            if divisors.len() != pairs {
                return Err(scaling.refuse(format_args!("{key} must have {pairs} numbers")));
            }
            Ok(self.frequencies.iter().zip(divisors).map(|(plain, by)| plain / by).collect())
        };
        let short = divided("short_factor")?;
        let long = divided("long_factor")?;
        self.frequencies = short;
        self.stretch = Some((original, Stretch::Fixed(long)));
        let usual = (1.0 + factor.max(1.0).log(original as f64)).sqrt();
        self.amplitude = scaling.or("attention_factor", usual)? as f32;
        Ok(())
    }

    pub(crate) fn max_length(&self) -> usize {
        self.max_length.min(MAX_SIZE)
    }

    /// The length at which a shorter prompt's keys are computed again.
    pub fn recomputed_at(&self) -> Option<usize> {
        self.stretch.as_ref().filter(|_| self.recomputes_keys).map(|(usual, _)| usual + 1)
    }

    /// Whether a sequence of this length has frequencies of its own.
    pub fn is_stretched(&self, length: usize) -> bool {
        self.stretch.as_ref().is_some_and(|(usual, _)| length > *usual)
    }

    /// For a token that is computed while its sequence has this length.
    pub fn frequencies(&self, length: usize) -> Cow<'_, [f32]> {
        match self.stretch.as_ref().filter(|_| self.is_stretched(length)) {
            None => Cow::Borrowed(&self.frequencies),
            Some((_, Stretch::Fixed(long))) => Cow::Borrowed(long),
            Some((usual, Stretch::Dynamic { base, factor })) => {
                let pairs = self.frequencies.len();
                let growth = factor * length as f64 / *usual as f64 - (factor - 1.0);
                plain(base * growth.powf(pairs as f64 / (pairs as f64 - 1.0)), pairs).collect()
            }
        }
    }
}
