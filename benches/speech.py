"""whisper-tiny beside faster-whisper: recordings of about ten seconds, greedy, in English."""

import contextlib
import difflib
import functools
import gc
import io
import json
import subprocess
from pathlib import Path

import faster_whisper
import transformers

from benches import in_process, report, servers, turns
from benches.generation import PLAIN
from benches.servers import CORES

MODEL = "openai/whisper-tiny"
WAV = {"Content-Type": "audio/wav"}
TARGET = 1.2


def make_files(folder: Path) -> list[bytes]:
    files = []
    for number in range(2, 26):
        text = f"Good morning. Today there will be {number} hours of sun in the north, and heavy "
        text += "rain in the south. Thank you for listening, and have a very good day."
        command = ["espeak-ng", "-v", "en-us", "-s", "140", "-w", f"{folder}/said.wav", text]
        subprocess.run(command, check=True)
        files.append((folder / "said.wav").read_bytes())
    return files


def ask(server: servers.Server, file: bytes) -> str:
    return str(json.loads(server.post(file, "/invocations?language=en", WAV))["text"])


def peer(converted: str, workers: int) -> turns.Case:
    model = faster_whisper.WhisperModel(
        converted, "cpu", cpu_threads=CORES // workers, num_workers=workers
    )

    def transcribe(file: bytes) -> str:
        segments, _ = model.transcribe(
            io.BytesIO(file), "en", beam_size=1, temperature=0, without_timestamps=True
        )
        return "".join(segment.text for segment in segments)

    return turns.one_by_one(transcribe)


def run(folder: Path, rounds: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    files, cases = make_files(folder), {}
    for name, own in {"FP32": "float32", "int8": "int8"}.items():
        converted = in_process.to_ctranslate2(MODEL, folder / name, own)
        for workers in {1, CORES}:
            cases[f"faster-whisper, {workers} at once, {name}"] = peer(converted, workers)
    # faster-whisper collects garbage after each file, and would walk through all of torch.
    gc.freeze()
    with contextlib.ExitStack() as stack:
        for flag in ("--dtype=fp32", "--quantize=w8a8"):
            ours = servers.berth_from(f"hf://{MODEL}", folder, files[0], flag, *PLAIN, headers=WAV)
            cases[flag] = turns.one_by_one(functools.partial(ask, stack.enter_context(ours)))
        heard = {name: "".join(case(files[: turns.CALLERS])[1]) for name, case in cases.items()}
        for name, text in heard.items():
            if (
                difflib.SequenceMatcher(
                    None, text.split(), heard["--dtype=fp32"].split(), False
                ).ratio()
                < 0.8
            ):
                raise RuntimeError(f"{name} heard {text}, and berth {heard['--dtype=fp32']}")
        report.heading(f"Whisper, recordings a second, {turns.CALLERS} callers", "peer")
        turns.compare(cases, files, turns.CALLERS, rounds, TARGET)
