//! From one request's texts to sequences that the model can take.

use std::{ops::Range, sync::Arc};

use berth_checkpoint::{
    encoder::{Piece, TaskConfig},
    spec::{Head, Pooling},
    tokenising_cost,
};
use berth_codec::image;
use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result, quoted},
    media::{Source, TowerInput},
    memory::Permit,
    task::{Cut, Item, Truncation},
    tensor::HostTensor,
    units::{Limit, Size},
};
use berth_engine::Sequence;
use tokenizers::Encoding;

use crate::Preprocessor;

/// A tokenizer needs over a hundred times a text's size.
const MAX_TEXT: Size = Size(1 << 20);
/// For a model that takes images of any size.
const MAX_PATCHES: usize = 1 << 14;
/// In all the windows of one text.
const MAX_WINDOW_TOKENS: usize = 1 << 19;

pub struct Reader<'a> {
    pub config: &'a Arc<TaskConfig>,
    pub adapter: u64,
    pub vocabulary: usize,
    pub max_length: usize,
    pub cut: &'a Cut,
    pub memory: &'a Permit,
    /// For a model that takes images.
    pub preprocessor: Option<&'a Preprocessor>,
    pub max_pixels: &'a Limit<usize>,
}

/// What a task does with text that is too long.
#[derive(Clone, Copy)]
pub struct TruncationPolicy {
    /// Whether it truncates without being asked.
    pub truncates: bool,
    pub shortens: Truncation,
    /// What else a caller can set.
    pub advice: &'static str,
}

impl TruncationPolicy {
    pub const STRICT: Self = Self { truncates: false, shortens: Truncation::Longest, advice: "" };
}

impl Reader<'_> {
    pub fn encode(&self, text: &str, needs_offsets: bool) -> Result<Encoding> {
        let size = Size(text.len() as u64);
        if size.0 > MAX_TEXT.0 {
            let message = format!("the text has {size}, and the limit is {MAX_TEXT}");
            return Err(Error::new(Kind::TooLarge, message));
        }
        self.memory.with_scratch(tokenising_cost(text), || {
            self.config.tokenizer.encode(text, needs_offsets)
        })
    }

    /// Where text is truncated, or cut into windows.
    pub fn usual_length(&self) -> usize {
        let default = self.config.sentence.max_length.unwrap_or(self.config.tokenizer.max_length);
        self.cut.max_length.unwrap_or(default).min(self.max_length)
    }

    fn cuts_start(&self) -> bool {
        self.cut.from_start.unwrap_or(self.config.tokenizer.truncates_start)
    }

    /// The special tokens around this many texts.
    pub fn added_tokens(&self, texts: usize) -> usize {
        self.config.tokenizer.templates[texts - 1].len() - texts
    }

    /// A text or a pair, whole or truncated.
    pub fn sequence(&self, item: Item, head: Head, policy: TruncationPolicy) -> Result<Sequence> {
        let texts = match item {
            Item::Media(media) => {
                let Some(preprocessor) = self.preprocessor else {
                    bail!("this model takes text, not images")
                };
                let decoded = image::decode(&media.into_file()?, self.max_pixels)?;
                return self.image(preprocessor.apply(decoded, None)?, head);
            }
            _ if !self.config.spec.takes_text() => bail!("this model takes images, not text"),
            Item::Text(text) => vec![text.into()],
            Item::Pair(first, second) => vec![first, second],
            Item::Tokens(ids) if ids.len() > self.max_length => {
                bail!("it has {} tokens, and the limit is {}", ids.len(), self.max_length);
            }
            Item::Tokens(ids) => return self.checked(vec![0; ids.len()], ids, head),
        };
        let encodings =
            texts.iter().map(|text| self.encode(text, false)).collect::<Result<Vec<_>>>()?;
        self.fitted(&encodings.iter().map(Encoding::get_ids).collect::<Vec<_>>(), head, policy)
    }

    pub fn image(&self, pixels: HostTensor, head: Head) -> Result<Sequence> {
        let spec = &self.config.spec;
        let Some((tower, patches)) =
            spec.tower.as_ref().and_then(|tower| Some((tower, tower.patches()?)))
        else {
            bail!("this model takes text, not images");
        };
        let &[_, channels, height, width] = pixels.shape() else { return Err(Error::dropped()) };
        let grid = tower.grid([height, width]);
        let is_free =
            patches.interpolation.is_some() && (1..=MAX_PATCHES).contains(&(grid[0] * grid[1]));
        if channels != patches.channels || (grid != [patches.side; 2] && !is_free) {
            let side = patches.side * patches.size;
            bail!(
                "its processor makes {width}×{height} pixels of {channels} channels, and the model was made for {side}×{side} of {}",
                patches.channels
            );
        }
        let input = TowerInput::Values(pixels);
        let length = tower.length_of(&input);
        let read = (0..if spec.pooling(head) == [Pooling::Cls] { 1 } else { length }).collect();
        let image = Some(Source { input, length });
        Ok(Sequence {
            ids: Vec::new(),
            types: Vec::new(),
            image,
            adapter: self.adapter,
            head,
            read,
        })
    }

    /// `None` unless the model takes its texts as a chat. Truncation keeps the template's end.
    pub fn chat_ids(&self, prompt: &str, texts: &[&str]) -> Result<Option<Vec<u32>>> {
        let Some(chat) = &self.config.sentence.chat else { return Ok(None) };
        let ids_of = |texts: &[&str]| -> Result<Vec<u32>> {
            let rendered = chat.render(prompt, texts, &self.config.tokenizer)?;
            Ok(self.encode(&rendered, false)?.get_ids().to_vec())
        };
        let mut ids = ids_of(texts)?;
        let limit = self.usual_length();
        if ids.len() > limit && self.cut.truncation != Some(Truncation::Never) {
            if self.cuts_start() {
                return Ok(Some(ids.split_off(ids.len() - limit)));
            }
            let first = ids_of(&["0"; 2][..texts.len()])?;
            let second = ids_of(&["1 2 3 4"; 2][..texts.len()])?;
            let shared = first.iter().rev().zip(second.iter().rev()).take_while(|(a, b)| a == b);
            let end = shared.count().min(limit);
            ids.truncate(limit - end);
            ids.extend(&first[first.len() - end..]);
        }
        Ok(Some(ids))
    }

    pub fn fitted(
        &self,
        texts: &[&[u32]],
        head: Head,
        policy: TruncationPolicy,
    ) -> Result<Sequence> {
        let kept = self.keep(&texts.iter().map(|ids| ids.len()).collect::<Vec<_>>(), policy)?;
        let texts: Vec<&[u32]> = texts.iter().zip(kept).map(|(ids, kept)| &ids[kept]).collect();
        Ok(self.join(&texts, head)?.0)
    }

    /// Which tokens stay, of texts with these lengths.
    pub fn keep(&self, lengths: &[usize], policy: TruncationPolicy) -> Result<Vec<Range<usize>>> {
        let truncates = policy.truncates || self.cut.max_length.is_some();
        let truncation = match self.cut.truncation {
            None if !truncates => Truncation::Never,
            None | Some(Truncation::Usual) => policy.shortens,
            Some(asked) => asked,
        };
        let is_whole = truncation == Truncation::Never && !policy.truncates;
        let limit = if is_whole { self.max_length } else { self.usual_length() };
        let added = self.added_tokens(lengths.len());
        let room = limit.saturating_sub(added);
        let total = added + lengths.iter().sum::<usize>();
        let kept = match (truncation, lengths) {
            _ if total <= limit => Some(lengths.to_vec()),
            (Truncation::Never, _) => None,
            _ if room == 0 => None,
            (Truncation::First, &[_, second]) => {
                (second < room).then(|| vec![room - second, second])
            }
            (Truncation::Second, &[first, _]) => (first < room).then(|| vec![first, room - first]),
            (Truncation::Second, _) => None,
            (_, &[first, second]) => {
                let shorter = first.min(second).min(room / 2);
                let longer = room - shorter;
                Some(if first > second { vec![longer, shorter] } else { vec![shorter, longer] })
            }
            _ => Some(vec![room]),
        };
        let kept = kept.ok_or_else(|| {
            let advice = match truncation {
                Truncation::Never => {
                    format!("shorten it, or set the parameter truncation{}", policy.advice)
                }
                _ => "this truncation cannot shorten it enough".to_owned(),
            };
            bad_input!("the text has {total} tokens, and the limit is {limit}; {advice}")
        })?;
        let from_start = self.cuts_start();
        let range = |(&length, kept): (&usize, usize)| {
            if from_start { length - kept..length } else { 0..kept }
        };
        Ok(lengths.iter().zip(kept).map(range).collect())
    }

    /// Adds the special tokens. Also returns where the last text starts.
    pub fn join(&self, texts: &[&[u32]], head: Head) -> Result<(Sequence, usize)> {
        let mut ids = Vec::new();
        let mut types = Vec::new();
        let mut start = 0;
        for &(piece, kind) in &self.config.tokenizer.templates[texts.len() - 1] {
            match piece {
                Piece::Token(id) => ids.push(id),
                Piece::Text(index) => {
                    start = if index + 1 == texts.len() { ids.len() } else { start };
                    ids.extend(texts[index]);
                }
            }
            types.resize(ids.len(), kind);
        }
        Ok((self.checked(types, ids, head)?, start))
    }

    fn checked(&self, mut types: Vec<u32>, mut ids: Vec<u32>, head: Head) -> Result<Sequence> {
        let spec = &self.config.spec;
        if spec.contrast.is_some_and(|contrast| contrast.pads_texts) {
            let padding = self.config.tokenizer.special("pad_token").map_or(0, |(_, id)| id);
            ids.resize(spec.max_length, padding);
            types.resize(spec.max_length, 0);
        }
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            let id = quoted(&id.to_string());
            let count = self.vocabulary;
            bail!("token {id} is not among the {count} of this model's vocabulary");
        }
        if ids.is_empty() {
            bail!("it has no tokens");
        }
        let read = (0..spec.tokens_read(head, &ids)).collect();
        Ok(Sequence { ids, types, image: None, adapter: self.adapter, head, read })
    }
}

/// Windows of `room` tokens over `length`, each of which repeats `stride` of the one before.
pub fn windows(
    length: usize,
    room: usize,
    stride: usize,
    parameter: &str,
) -> Result<Vec<Range<usize>>> {
    if length > room && stride >= room {
        bail!(
            "{parameter} is {stride}, and must be less than the {room} tokens that a window has room for"
        );
    }
    let step = room.saturating_sub(stride).max(1);
    let count = 1 + length.saturating_sub(room).div_ceil(step);
    if count * room > MAX_WINDOW_TOKENS {
        bail!(
            "its {count} windows have more than {MAX_WINDOW_TOKENS} tokens; lower {parameter}, or split the text"
        );
    }
    Ok((0..count).map(|index| index * step..length.min(index * step + room)).collect())
}
