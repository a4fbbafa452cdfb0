//! Sound files become the samples of one channel, at one rate.

use std::{
    io::{Cursor, ErrorKind},
    ops::RangeInclusive,
    time::Duration,
};

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result},
    memory::Permit,
    units::Limit,
};
use bytes::Bytes;
use rubato::{
    Fft, FixedSync, Resampler, WindowFunction, audioadapter_buffers::direct::InterleavedSlice,
};
use symphonia::core::{
    codecs::audio::{
        AudioDecoder, AudioDecoderOptions,
        well_known::{CODEC_ID_MP3, CODEC_ID_OPUS},
    },
    errors::Error as Failure,
    formats::{FormatReader, Track, TrackType, probe::Hint},
    io::MediaSourceStream,
    packet::Packet,
};

pub const EXTENSIONS: [&str; 13] =
    ["aac", "flac", "m4a", "mka", "mkv", "mov", "mp3", "mp4", "webm", "mpga", "oga", "ogg", "wav"];
const FORMATS: &str = "WAV, FLAC, MP3, Ogg Vorbis or M4A";
const RATES: RangeInclusive<usize> = 4000..=384_000;
/// About the memory that a second takes, as samples at 16 kHz and then as their spectrum.
const BYTES_PER_SECOND: f64 = 128e3;
/// How many samples are resampled at once.
const CHUNK: usize = 2048;

/// The packets of a file's sound.
struct Reader {
    format: Box<dyn FormatReader>,
    track: Track,
    /// Made when it is first needed, and again for each stream of a chained Ogg file.
    decoder: Option<Box<dyn AudioDecoder>>,
}

fn track_of(format: &dyn FormatReader) -> Result<Track> {
    let track = format.default_track(TrackType::Audio).cloned();
    track.ok_or_else(|| bad_input!("this file has no sound"))
}

fn decoder_for(track: &Track) -> Result<Box<dyn AudioDecoder>> {
    let parameters = track.codec_params.as_ref().and_then(|parameters| parameters.audio());
    let parameters =
        parameters.ok_or_else(|| bad_input!("its codec is not known; send {FORMATS}"))?;
    if parameters.codec == CODEC_ID_OPUS {
        bail!("this recording is Opus; send {FORMATS}");
    }
    let options = AudioDecoderOptions::default();
    symphonia::default::get_codecs().make_audio_decoder(parameters, &options).map_err(|failure| {
        bad_input!("its codec cannot be decoded ({failure})")
            .advise(format!("send {FORMATS}; AAC must be AAC-LC, with one channel or two"))
    })
}

fn damaged(failure: Failure) -> Error {
    bad_input!("the recording cannot be decoded: {failure}")
}

impl Reader {
    fn open(file: Bytes) -> Result<Self> {
        if file.is_empty() {
            bail!("the recording is empty");
        }
        let stream = MediaSourceStream::new(Box::new(Cursor::new(file)), Default::default());
        let format = symphonia::default::get_probe().probe(
            &Hint::new(),
            stream,
            Default::default(),
            Default::default(),
        );
        let format = format.map_err(|failure| match failure {
            Failure::Unsupported(cause) if cause.contains("no suitable format") => {
                bad_input!("this is not a recording in {FORMATS}")
            }
            other => damaged(other).advise("its header is damaged, or the file is cut short"),
        })?;
        Ok(Self { track: track_of(&*format)?, format, decoder: None })
    }

    fn is_mp3(&self) -> bool {
        let parameters = self.track.codec_params.as_ref().and_then(|all| all.audio());
        parameters.is_some_and(|parameters| parameters.codec == CODEC_ID_MP3)
    }

    fn next(&mut self) -> Result<Option<Packet>> {
        loop {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track.id => {}
                // The length that it would be trimmed to may be a guess, or only its first part's.
                Ok(Some(mut packet)) if self.is_mp3() => {
                    packet.trim_end = Default::default();
                    return Ok(Some(packet));
                }
                Err(Failure::ResetRequired) => {
                    self.track = track_of(&*self.format)?;
                    self.decoder = None;
                }
                // What was written to a pipe claims to go on for ever.
                Err(Failure::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Ok(None);
                }
                other => return other.map_err(damaged),
            }
        }
    }
}

fn check_length(seconds: f64, longest: &Limit<Duration>) -> Result<()> {
    if seconds > longest.value.as_secs_f64() {
        return Err(Error::new(
            Kind::TooLarge,
            format!("the recording is longer than the limit of {longest}"),
        ));
    }
    Ok(())
}

/// About the memory that decoding it takes. Its packets are counted, since a header may have no length.
pub fn decoded_size(file: Bytes, longest: &Limit<Duration>) -> Result<usize> {
    let mut reader = Reader::open(file)?;
    let tick = reader
        .track
        .time_base
        .map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get()));
    let mut ticks = 0_u64;
    while let Some(packet) = reader.next()? {
        ticks = ticks.saturating_add(packet.dur.get());
        check_length(ticks as f64 * tick, longest)?;
    }
    Ok((ticks as f64 * tick * BYTES_PER_SECOND) as usize)
}

/// The mean of its channels. `memory` grows to what that takes.
pub fn decode(
    file: Bytes,
    rate: usize,
    longest: &Limit<Duration>,
    memory: &Permit,
) -> Result<Vec<f32>> {
    decoded_size(file.clone(), longest)?;
    let mut reader = Reader::open(file)?;
    let is_mp3 = reader.is_mp3();
    let mut converter = None;
    let mut interleaved = Vec::<f32>::new();
    while let Some(packet) = reader.next()? {
        let decoder = match &mut reader.decoder {
            Some(decoder) => decoder,
            None => reader.decoder.insert(decoder_for(&reader.track)?),
        };
        let sound = match decoder.decode(&packet) {
            // Where an MP3 was cut or joined, a frame may need earlier ones that are not there.
            Err(Failure::DecodeError(_)) if is_mp3 => continue,
            other => other.map_err(damaged)?,
        };
        let own_rate = sound.spec().rate() as usize;
        let converter = match &mut converter {
            Some(converter) => converter,
            None => converter.insert(Converter::new(own_rate, rate)?),
        };
        if converter.from != own_rate {
            bail!("the recording changes its rate from {} to {own_rate} Hz", converter.from);
        }
        sound.copy_to_vec_interleaved(&mut interleaved);
        let channels = sound.spec().channels().count().max(1);
        converter.push(
            interleaved
                .chunks_exact(channels)
                .map(|frame| frame.iter().sum::<f32>() / channels as f32),
        )?;
        let seconds = converter.taken as f64 / own_rate as f64;
        check_length(seconds.floor(), longest)?;
        memory.grow_to((seconds * BYTES_PER_SECOND) as usize)?;
    }
    let samples = converter.map(Converter::finish).transpose()?.unwrap_or_default();
    if samples.is_empty() {
        bail!("the recording has no samples");
    }
    // Their squares are added up.
    if !samples.iter().all(|sample| sample.abs() < 1e12) {
        bail!("the recording has samples that are not numbers, or far too large");
    }
    Ok(samples)
}

/// From one rate to another, as the samples come.
struct Converter {
    from: usize,
    to: usize,
    /// `None` where the rates are the same.
    resampler: Option<Fft<f32>>,
    taken: usize,
    waiting: Vec<f32>,
    done: Vec<f32>,
}

fn not_resampled(error: impl std::fmt::Display) -> Error {
    Error::internal(format!("the recording cannot be resampled: {error}"))
}

impl Converter {
    fn new(from: usize, to: usize) -> Result<Self> {
        if !RATES.contains(&from) {
            bail!(
                "the recording's rate is {from} Hz, and must be from {} to {}",
                RATES.start(),
                RATES.end()
            );
        }
        let resampler = (from != to).then(|| {
            Fft::new_custom(from, to, CHUNK, 1, 1, WindowFunction::BlackmanHarris2, FixedSync::Both)
        });
        let resampler = resampler.transpose().map_err(not_resampled)?;
        Ok(Self { from, to, resampler, taken: 0, waiting: Vec::new(), done: Vec::new() })
    }

    fn push(&mut self, samples: impl ExactSizeIterator<Item = f32>) -> Result<()> {
        self.taken += samples.len();
        let Some(resampler) = &mut self.resampler else {
            self.done.extend(samples);
            return Ok(());
        };
        self.waiting.extend(samples);
        let size = resampler.input_frames_next();
        for chunk in self.waiting.chunks_exact(size) {
            let start = self.done.len();
            let count = resampler.output_frames_next();
            self.done.resize(start + count, 0.0);
            let input = InterleavedSlice::new(chunk, 1, size).map_err(not_resampled)?;
            let mut output = InterleavedSlice::new_mut(&mut self.done[start..], 1, count)
                .map_err(not_resampled)?;
            resampler.process_into_buffer(&input, &mut output, None).map_err(not_resampled)?;
        }
        self.waiting.drain(..self.waiting.len() / size * size);
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<f32>> {
        let Some(resampler) = &self.resampler else { return Ok(self.done) };
        let count = (self.taken * self.to).div_ceil(self.from);
        let delay = resampler.output_delay();
        // Silence brings out what the filter still holds.
        self.push(std::iter::repeat_n(0.0, 2 * resampler.input_frames_next()))?;
        self.done.drain(..delay);
        self.done.truncate(count);
        Ok(self.done)
    }
}
