"""Speech from espeak-ng, in the forms that people send."""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

RATE = 16000
SENTENCE = "Thank you for listening, and have a very good day."
ESSAY = (
    "Good morning, and welcome to the weather report. Today will be sunny in the north, with "
    "light winds from the west. In the south, we expect heavy rain for most of the afternoon. "
    "Tomorrow the temperature will fall to five degrees, so please remember to take a warm coat. "
    "The roads near the river may be closed because of the water. Trains will run as usual. "
    "On Sunday there will be a market in the old town, and the children can visit the museum. "
    "That is all for now. Thank you for listening, and have a very good day."
)


def convert(file, suffix, *options):
    """Through a file, since ffmpeg can write neither a length nor an M4A to a pipe."""
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "given"), Path(folder, f"made.{suffix}")
        given.write_bytes(file)
        subprocess.run(["ffmpeg", "-v", "error", "-i", given, *options, made], check=True)
        return made.read_bytes()


@functools.cache
def piped(text=SENTENCE, voice="en-us"):
    """At 22,050 Hz, and with a header that claims over a day."""
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return subprocess.check_output(command)


@functools.cache
def spoken(text=SENTENCE, voice="en-us"):
    """A WAV file that needs no resampling."""
    return convert(piped(text, voice), "wav", "-ar", str(RATE))


def samples(file):
    raw = convert(file, "raw", "-ac", "1", "-ar", str(RATE), "-f", "f32le")
    return np.frombuffer(raw, np.float32).copy()


def every_form():
    file = piped()
    # With no header, the rate of its first frames suggests a shorter file.
    varying = convert(file, "mp3", "-ar", "44100", "-q:a", "2", "-write_xing", "0")
    return {
        "varying.mp3": varying,
        "piped.wav": file,
        "stereo.wav": convert(file, "wav", "-ac", "2", "-ar", "48000", "-c:a", "pcm_s24le"),
        "floats.wav": convert(file, "wav", "-ar", "44100", "-c:a", "pcm_f32le"),
        "telephone.wav": convert(file, "wav", "-ar", "8000", "-c:a", "pcm_mulaw"),
        "a.flac": convert(file, "flac"),
        "a.mp3": convert(file, "mp3", "-ar", "44100", "-ac", "2", "-metadata", "title=Fox"),
        "a.ogg": convert(file, "ogg", "-c:a", "libvorbis"),
        "a.m4a": convert(file, "m4a", "-ar", "44100"),
        "lossless.m4a": convert(file, "m4a", "-c:a", "alac"),
    }
