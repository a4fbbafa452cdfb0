"""Photographs in the forms that people send."""

import base64
import functools
import io

from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

EXIF_ORIENTATION = 0x0112


@functools.cache
def photos():
    """A temple and a flower, each 640 by 427."""
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def as_file(image, kind="JPEG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def as_text(file):
    return base64.b64encode(file).decode()


def opened(file):
    """As transformers opens it."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def every_form():
    temple, flower = photos()
    see_through = flower.convert("RGBA")
    see_through.putalpha(temple.convert("L"))
    files = {
        "jpeg": as_file(temple),
        "progressive": as_file(flower, progressive=True, subsampling=0),
        "large": as_file(flower.resize((1369, 1824))),
        "small": as_file(temple.resize((90, 61)), "PNG"),
        "webp": as_file(temple, "WEBP"),
        "lossless": as_file(see_through, "WEBP", lossless=True, method=0, exact=True),
        "grey": as_file(temple.convert("L")),
        "grey with alpha": as_file(see_through.convert("LA"), "PNG"),
        "palette": as_file(flower.convert("P"), "PNG"),
        "alpha": as_file(see_through, "PNG"),
        "bmp": as_file(flower, "BMP"),
        "tiff": as_file(temple, "TIFF", compression="tiff_lzw"),
        "gif": as_file(flower, "GIF", interlace=True),
        "gif with a clear colour": as_file(flower.convert("P"), "GIF", transparency=100),
        "gif that moves": as_file(temple, "GIF", save_all=True, append_images=[flower]),
        "cmyk": as_file(flower.convert("CMYK")),
    }
    for orientation, kind in zip(range(2, 9), ["JPEG"] * 5 + ["PNG", "WEBP"], strict=True):
        (exif := Image.Exif())[EXIF_ORIENTATION] = orientation
        files[f"turned {orientation}"] = as_file(temple, kind, exif=exif)
    return files
