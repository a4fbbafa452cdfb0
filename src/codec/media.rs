//! Content-Type and Accept.

use berth_core::{
    error::{Error, Kind, Result, listed, quoted},
    format::Format,
};
use mime::Mime;

/// What clients send when nobody has chosen a type.
const UNSPECIFIC: [&str; 4] = [
    "application/octet-stream",
    "application/x-www-form-urlencoded",
    "application/gzip",
    "application/x-gzip",
];

#[derive(Default)]
pub struct ContentType {
    /// `None` when the body itself must tell.
    pub format: Option<Format>,
    /// RFC 4180's `header=present`.
    pub has_header: bool,
}

pub fn content_type(header: Option<&str>) -> Result<ContentType> {
    let Some(header) = header else { return Ok(ContentType::default()) };
    if header.starts_with("image/") || header.starts_with("application/x-image") {
        return Err(unsupported(
            "for images, this model needs image_resize in its berth.toml, or a preprocessor_config.json",
        ));
    }
    let unsupported = || unsupported(&format!("Content-Type {} is not supported", quoted(header)));
    let media: Mime = header.parse().map_err(|_| unsupported())?;
    let format = Format::from_media_type(media.essence_str());
    if format.is_none() && !UNSPECIFIC.contains(&media.essence_str()) {
        return Err(unsupported());
    }
    let has_header = media.get_param("header").is_some_and(|value| value == "present");
    Ok(ContentType { format, has_header })
}

pub fn unsupported(problem: &str) -> Error {
    Error::new(
        Kind::UnsupportedMedia,
        format!("{problem}; use {}", listed(Format::ALL.map(Format::media_type))),
    )
}

/// The media types that a caller takes.
pub struct Accept {
    /// Each with its quality, in the caller's order. Empty if any type will do.
    ranges: Vec<(String, f32)>,
}

impl Accept {
    /// Fails if it allows no format of tensors.
    pub fn parse(header: Option<&str>) -> Result<Self> {
        let accept = Self::unchecked(header);
        accept.choose(Format::Json, |_| true).map(|_| accept)
    }

    pub fn unchecked(header: Option<&str>) -> Self {
        let range = |text: &str| {
            let mut parts = text.split(';').map(str::trim);
            let essence = parts.next().unwrap_or_default().to_lowercase();
            let quality = parts.find_map(|parameter| parameter.strip_prefix("q=")?.parse().ok());
            (essence, quality.unwrap_or(1.0))
        };
        let header = header.filter(|&header| header != "*/*");
        Self { ranges: header.iter().flat_map(|header| header.split(',')).map(range).collect() }
    }

    /// Whether it asks for one of these types by name.
    pub fn names(&self, types: &[&str]) -> bool {
        self.ranges.iter().any(|(range, quality)| *quality > 0.0 && types.contains(&range.as_str()))
    }

    /// The best format that `is_possible`, and the name by which the caller knows it.
    pub fn choose(
        &self,
        default: Format,
        is_possible: impl Fn(Format) -> bool,
    ) -> Result<(Format, &'static str)> {
        let formats =
            || std::iter::once(default).chain(Format::ALL).filter(|&format| is_possible(format));
        if self.ranges.is_empty()
            && let Some(format) = formats().next()
        {
            return Ok((format, format.media_type()));
        }
        let rated = formats().filter_map(|format| Some((self.rate(format)?, format)));
        // The first of the best, so that the default wins a tie.
        let best = rated
            .min_by(|(a, _), (b, _)| b.quality.total_cmp(&a.quality).then(a.rank.cmp(&b.rank)));
        best.map(|(rating, format)| (format, rating.name)).ok_or_else(|| {
            let choices =
                listed(formats().skip(usize::from(is_possible(default))).map(Format::media_type));
            Error::new(
                Kind::NotAcceptable,
                format!("Accept allows no type that this answer can have; use {choices}"),
            )
        })
    }

    /// The most specific range that covers a format decides its quality.
    fn rate(&self, format: Format) -> Option<Rating> {
        let usual = format.media_type();
        let matches = self.ranges.iter().enumerate().filter_map(|(position, (range, quality))| {
            let exact = format.media_types().iter().find(|name| *name == range);
            let vagueness = match range.strip_suffix('*') {
                _ if exact.is_some() => 0,
                Some("*/" | "") => 2,
                Some(family) if usual.starts_with(family) => 1,
                _ => return None,
            };
            let name = exact.copied().unwrap_or(usual);
            Some(Rating { quality: *quality, rank: (vagueness, position), name })
        });
        matches.min_by_key(|rating| rating.rank).filter(|rating| rating.quality > 0.0)
    }
}

struct Rating {
    quality: f32,
    /// Lower is better: how vague the range is, then where it stands.
    rank: (u8, usize),
    name: &'static str,
}
