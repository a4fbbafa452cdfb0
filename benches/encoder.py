"""Embeddings: all-MiniLM-L6-v2 on texts of 8 to 128 tokens, one text a request."""

import contextlib
import json
import os
import random
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model

from benches import callers, machine, report, servers
from benches.torchserve_encoder import MODEL

TEXTS = 320
CALLERS = 32
ADAPTERS = 32
FIRST_REQUEST = b'{"inputs": "Hi"}'
CORES = len(os.sched_getaffinity(0))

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

    with contextlib.ExitStack() as stack:
        flag = f"--adapters={folder}/adapters"
        ours = stack.enter_context(servers.berth_from(f"hf://{MODEL}", folder, FIRST_REQUEST, flag))
        small = stack.enter_context(
            servers.berth_from(f"hf://{MODEL}", folder, FIRST_REQUEST, "--quantize=int8")
        )
        # Padding makes its batches slower than single texts, so the choice is one of workers.
        peers = [
            servers.torchserve(placeholder, FIRST_REQUEST, 1, "torchserve_encoder.py", workers)
            for workers in sorted({1, CORES})
        ]
        theirs = [stack.enter_context(peer) for peer in peers]
        _, wanted = ask_onnx(session, words, texts[:CALLERS])
        for server in (ours, *theirs):
            np.testing.assert_allclose(ask(server, texts[:CALLERS])[1], wanted, atol=1e-4)
        if np.allclose(ask(ours, texts[:CALLERS], ADAPTERS)[1], wanted, atol=1e-2):
            raise RuntimeError("the adapters changed nothing")
        cosines = (np.array(ask(small, texts[:CALLERS])[1]) * wanted).sum(1)
        turns = [
            [
                ask(ours, texts)[0],
                ask(ours, texts, ADAPTERS)[0],
                ask(small, texts)[0],
                ask_onnx(session, words, texts)[0],
                *(ask(server, texts)[0] for server in theirs),
            ]
            for _ in range(rounds)
        ]
    base, adapted, quantised, onnx, *torchserve = (
        list(rates) for rates in zip(*turns, strict=True)
    )

    report.heading("MiniLM, texts a second")
    best = max(torchserve, key=median)
    report.compare(f"{CALLERS} callers", base, best, more_is_better=True, target=1.25)
    report.alone(f"with {ADAPTERS} adapters", adapted)
    shares = [100 * own / whole for own, whole in zip(adapted, base, strict=True)]
    report.alone("as a share of the base rate, %", shares, at_least=80)
    report.heading("The same", "ONNX Runtime, in process")
    report.compare(f"{CALLERS} callers", base, onnx, more_is_better=True, target=1.05)
    report.compare("in int8", quantised, onnx, more_is_better=True, target=1.5)
    report.alone("int8's least cosine, %", [100 * cosines.min()], at_least=99)
    layers = transformers.AutoModel.from_pretrained(MODEL).encoder.parameters()
    work = (
        2 * sum(each.numel() for each in layers) * mean(len(words.encode(text)) for text in texts)
    )
    limit = machine.limits()[0] / work
    for name, rates in [("FP32", base), ("int8", quantised)]:
        report.alone(f"{name}, % of the FP32 limit", [100 * rate / limit for rate in rates])
