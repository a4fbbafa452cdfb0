"""Embeddings: all-MiniLM-L6-v2 on texts of 8 to 128 tokens, one text a request."""

import contextlib
import functools
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model

from benches import callers, in_process, machine, report, servers
from benches.servers import CORES
from benches.torchserve_encoder import MODEL

TEXTS = 320
CALLERS = 32
ADAPTERS = 32
FIRST_REQUEST = b'{"inputs": "Hi"}'
# By berth's flag: the least cosine to FP32, and the ratio to the best peer.
TARGETS = {
    "--dtype=fp32": (0.99999, 1.2),
    "--dtype=bf16": (0.999, 1.2),
    "--quantize=w8a8": (0.995, 1.2),
    "--quantize=int8": (0.999, None),
}

Measured = tuple[float, list[Any]]


def make_texts(words: Any) -> list[str]:
    """Each word is one token, and two more go around them."""
    chooser, known = random.Random(0), words.convert_ids_to_tokens(range(2000, 9000))
    known = [word for word in known if word.isalpha()]
    return [" ".join(chooser.choices(known, k=chooser.randint(6, 126))) for _ in range(TEXTS)]


def ask(server: servers.Server, texts: list[str], adapters: int = 0) -> Measured:
    def call(index: int) -> Any:
        named = {"adapters": str(index % adapters)} if adapters else {}
        return json.loads(server.post(json.dumps({"inputs": texts[index]} | named).encode()))[0]

    seconds, vectors = callers.timed(call, range(len(texts)), CALLERS)
    return len(texts) / seconds, vectors


def ask_onnx(session: Any, words: Any, texts: list[str]) -> Measured:
    """One text at a time, in this process, which on a CPU is as fast as sorted batches."""
    started, vectors = time.monotonic(), []
    for text in texts:
        vector = session.run(None, dict(words(text, return_tensors="np")))[0][0].sum(0)
        vectors.append(vector / np.linalg.norm(vector))
    return len(texts) / (time.monotonic() - started), vectors


def ask_encoder(encoder: in_process.Encoder, words: Any, texts: list[str]) -> Measured:
    """One text at a time, from enough threads to keep every stream busy."""

    def call(text: str) -> Any:
        vector = encoder(words.encode(text)).sum(0)
        return vector / np.linalg.norm(vector)

    seconds, vectors = callers.timed(call, texts, 2 * CORES)
    return len(texts) / seconds, vectors


def save_adapters(folder: Path) -> None:
    config = LoraConfig(r=8, target_modules="all-linear", task_type="FEATURE_EXTRACTION")
    model = get_peft_model(transformers.AutoModel.from_pretrained(MODEL), config)
    for index in range(ADAPTERS):
        for parameter in model.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.02)
        model.save_pretrained(str(folder / str(index)))


def run(folder: Path, rounds: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    words = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts, options = make_texts(words), onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    onnx_file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(onnx_file, options, ["CPUExecutionProvider"])
    save_adapters(folder / "adapters")
    (placeholder := folder / "unused.txt").touch()

    encoders = {
        "OpenVINO": in_process.openvino_encoder(onnx_file, "f32"),
        "CTranslate2 int8": in_process.ctranslate2_encoder(MODEL, folder / "ct2"),
    }
    if in_process.has_bf16():
        encoders["OpenVINO BF16"] = in_process.openvino_encoder(onnx_file, "bf16")
    cases: dict[str, Callable[..., Measured]] = {
        name: functools.partial(ask_encoder, encoder, words) for name, encoder in encoders.items()
    }
    cases["ONNX Runtime"] = functools.partial(ask_onnx, session, words)

    with contextlib.ExitStack() as stack:
        for flag in TARGETS:
            flags = flag, f"--adapters={folder}/adapters"
            ours = servers.berth_from(f"hf://{MODEL}", folder, FIRST_REQUEST, *flags)
            cases[flag] = functools.partial(ask, stack.enter_context(ours))
            cases[f"{flag} adapters"] = functools.partial(cases[flag], adapters=ADAPTERS)
        # Padding makes its batches slower than single texts, so the choice is one of workers.
        for workers in sorted({1, CORES}):
            handler = "torchserve_encoder.py"
            peer = servers.torchserve(placeholder, FIRST_REQUEST, 1, handler, workers)
            cases[f"TorchServe, {workers}"] = functools.partial(ask, stack.enter_context(peer))
        _, wanted = ask_onnx(session, words, texts[:CALLERS])
        cosines = {
            name: (np.array(case(texts[:CALLERS])[1]) * wanted).sum(1).min()
            for name, case in cases.items()
        }
        for name, cosine in cosines.items():
            if cosine > 0.997 if name.endswith("adapters") else cosine < 0.98:
                raise RuntimeError(f"{name} has a cosine of {cosine} with ONNX Runtime")
        rates: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(rounds):
            for name, case in cases.items():
                rates[name].append(case(texts)[0])

    report.heading(f"MiniLM, texts a second, {CALLERS} callers", "peer")
    for flag, (least, target) in TARGETS.items():
        # A peer counts at its own precision and at every lower one.
        unfair = {"--dtype=fp32": ("BF16", "int8"), "--dtype=bf16": ("int8",)}.get(flag, ())
        peers = {
            name: rates[name] for name in cases if name[0] != "-" and not name.endswith(unfair)
        }
        report.against_best(flag.split("=")[1], rates[flag], peers, target)
        report.alone("  least cosine, per 10,000", [1e4 * cosines[flag]], at_least=1e4 * least)
        shares = report.percentages(rates[f"{flag} adapters"], rates[flag])
        report.alone(f"  with {ADAPTERS} adapters, %", shares, at_least=80)
    report.alone("CTranslate2's least cosine, per 10,000", [1e4 * cosines["CTranslate2 int8"]])
    layers = transformers.AutoModel.from_pretrained(MODEL).encoder.parameters()
    work = (
        2 * sum(each.numel() for each in layers) * mean(len(words.encode(text)) for text in texts)
    )
    limit = machine.limits()[0] / work
    report.alone("FP32, % of the limit", [100 * rate / limit for rate in rates["--dtype=fp32"]])
