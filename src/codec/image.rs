//! Image files, as they come in a body and as pixels.

use std::io::Cursor;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result, shortened},
    media::Media,
    units::Limit,
};
use bytes::Bytes;
use image::{
    DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, metadata::Orientation,
};

const FORMATS: [ImageFormat; 6] = [
    ImageFormat::Jpeg,
    ImageFormat::Png,
    ImageFormat::WebP,
    ImageFormat::Bmp,
    ImageFormat::Tiff,
    ImageFormat::Gif,
];

pub fn is_image(bytes: &[u8]) -> bool {
    image::guess_format(bytes).is_ok_and(|format| FORMATS.contains(&format))
}

/// By its first bytes.
pub fn media_type_of(file: &[u8]) -> &'static str {
    image::guess_format(file).map_or("application/octet-stream", |format| format.to_mime_type())
}

pub fn has_image_extension(extension: &str) -> bool {
    ImageFormat::from_extension(extension).is_some_and(|format| FORMATS.contains(&format))
}

/// A link, or else a file's base64.
pub fn from_text(text: &[u8]) -> Result<Media> {
    if ["http://", "https://", "s3://"].iter().any(|scheme| text.starts_with(scheme.as_bytes())) {
        return Ok(Media::Link(String::from_utf8_lossy(text.trim_ascii_end()).into_owned()));
    }
    from_base64(text).map(Media::File)
}

/// A file that is written as base64, by itself or in a `data:` URL.
fn from_base64(text: &[u8]) -> Result<Bytes> {
    const ENGINE: GeneralPurpose = GeneralPurpose::new(
        &alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );
    let comma = if text.starts_with(b"data:") { memchr::memchr(b',', text) } else { None };
    let start = comma.map_or(0, |comma| comma + 1);
    let standard = |&letter: &u8| match letter {
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => (!letter.is_ascii_whitespace()).then_some(letter),
    };
    let letters: Vec<u8> = text[start..].iter().filter_map(standard).collect();
    let file = ENGINE.decode(letters).map(Bytes::from);
    file.map_err(|_| bad_input!("a file is expected, and this text is not base64"))
}

fn damaged(error: ImageError) -> Error {
    bad_input!("the image cannot be decoded: {}", shortened(&error.to_string(), 200))
}

/// Reads only its header.
fn open(file: &[u8], max_pixels: &Limit<usize>) -> Result<(ImageFormat, impl ImageDecoder)> {
    let format = match image::guess_format(file) {
        Ok(format) if FORMATS.contains(&format) => format,
        Ok(other) => {
            let name = format!("{other:?}").to_uppercase();
            bail!("this image is {name}; send JPEG, PNG, WebP, BMP, TIFF or GIF");
        }
        Err(_) => bail!("this is not a JPEG, PNG, WebP, BMP, TIFF or GIF image"),
    };
    let decoder =
        ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > max_pixels.value as u64 {
        return Err(Error::new(
            Kind::TooLarge,
            format!("the image has {width}×{height} pixels, and the limit is {max_pixels}"),
        ));
    }
    Ok((format, decoder))
}

/// The bytes of its pixels.
pub fn decoded_size(file: &[u8], max_pixels: &Limit<usize>) -> Result<usize> {
    Ok(open(file, max_pixels)?.1.total_bytes() as usize)
}

/// The height and the width that [`decode`] gives it.
pub fn upright_size(file: &[u8], max_pixels: &Limit<usize>) -> Result<[usize; 2]> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (_, mut decoder) = open(file, max_pixels)?;
    let (width, height) = decoder.dimensions();
    if width == 0 || height == 0 {
        bail!("the image is cut short");
    }
    let is_turned =
        matches!(decoder.orientation(), Ok(Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH));
    Ok(if is_turned { [width, height] } else { [height, width] }.map(|side| side as usize))
}

/// Turned upright, as its EXIF data asks.
pub fn decode(file: &[u8], max_pixels: &Limit<usize>) -> Result<DynamicImage> {
    let (format, mut decoder) = open(file, max_pixels)?;
    let (width, height) = decoder.dimensions();
    // The decoder would paint the rest grey.
    if width == 0 || height == 0 || (format == ImageFormat::Jpeg && !is_whole_jpeg(file)) {
        bail!("the image is cut short");
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// Whether an end marker follows the first scan. A thumbnail in the segments before it has its own.
fn is_whole_jpeg(file: &[u8]) -> bool {
    const SCAN: u8 = 0xDA;
    let mut rest = file.get(2..).unwrap_or_default();
    while let &[0xFF, marker @ ..=0xFE, high, low, ..] = rest
        && marker != SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    memchr::memmem::find(rest, &[0xFF, 0xD9]).is_some()
}
