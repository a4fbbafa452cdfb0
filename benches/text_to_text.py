"""flan-t5-small beside CTranslate2: texts of 8 to 128 tokens, and 32 tokens for each."""

import contextlib
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import transformers

from benches import callers, encoder, in_process, report, servers, turns
from benches.generation import PLAIN
from benches.servers import CORES

MODEL = "google/flan-t5-small"
NEW_TOKENS = 32
TARGET = 1.2


def ask(server: servers.Server, beams: int, text: str) -> str:
    parameters = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "num_beams": beams}
    body = json.dumps({"inputs": text, "parameters": parameters}).encode()
    return str(json.loads(server.post(body))[0]["generated_text"])


def peer(converted: str, words: Any, workers: int, beams: int) -> turns.Case:
    """It is handed its callers' texts as ready batches."""
    model = ctranslate2.Translator(converted, inter_threads=workers, intra_threads=CORES // workers)
    size = turns.CALLERS // workers

    def translate(texts: Sequence[str]) -> list[str]:
        sources = [words.convert_ids_to_tokens(words.encode(text)) for text in texts]
        lengths = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}
        results = model.translate_batch(sources, beam_size=beams, **lengths)
        ids = [words.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return list(words.batch_decode(ids, skip_special_tokens=True))

    def case(texts: Sequence[str]) -> tuple[float, list[str]]:
        batches = [texts[start : start + size] for start in range(0, len(texts), size)]
        seconds, answers = callers.timed(translate, batches, workers)
        return seconds, [text for batch in answers for text in batch]

    return case


def run(folder: Path, rounds: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    words = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [f"Summarize: {text}" for text in encoder.make_texts(words)[:64]]
    kinds = {"FP32": "float32", "int8": "int8"}
    converted = {
        name: in_process.to_ctranslate2(MODEL, folder / name, own) for name, own in kinds.items()
    }
    with contextlib.ExitStack() as stack:
        ours = {
            flag: stack.enter_context(
                servers.berth_from(f"hf://{MODEL}", folder, encoder.FIRST_REQUEST, flag, *PLAIN)
            )
            for flag in ("--dtype=fp32", "--quantize=w8a8")
        }
        for beams in (1, 4):
            cases = {
                flag: turns.one_by_one(functools.partial(ask, server, beams))
                for flag, server in ours.items()
            }
            for name, path in converted.items():
                for workers in {1, CORES}:
                    cases[f"CTranslate2, {workers} at once, {name}"] = peer(
                        path, words, workers, beams
                    )
            answers = {name: case(texts[:16])[1] for name, case in cases.items()}
            pairs = zip(
                answers["--dtype=fp32"], answers["CTranslate2, 1 at once, FP32"], strict=True
            )
            # Its beams end by another rule.
            if beams == 1 and sum(own == other for own, other in pairs) < 14:
                raise RuntimeError(f"berth and CTranslate2 disagree: {answers}")
            report.heading(f"Flan-T5, texts a second, {beams} beams", "peer")
            turns.compare(cases, texts, len(texts) // 2, rounds, TARGET)
