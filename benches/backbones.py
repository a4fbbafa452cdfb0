"""all-mpnet-base-v2 and ViT-Base beside OpenVINO and ONNX Runtime, one input a request."""

import contextlib
import functools
import io
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from benches import encoder, in_process, report, servers, turns
from benches.images import JPEG
from benches.in_process import Feed
from benches.servers import CORES

MPNET = "sentence-transformers/all-mpnet-base-v2"
VIT = "google/vit-base-patch16-224"
TARGET = 1.15


@dataclass
class Workload:
    name: str
    built: Any
    inputs: Sequence[Any]
    # How a peer prepares an input, and makes numbers of its output.
    feed: Callable[[Any], Feed]
    finish: Callable[[Any], Any]
    # The same numbers from berth.
    ask: Callable[[servers.Server, Any], Any]
    first_request: tuple[bytes, dict[str, str]]


def texts() -> Workload:
    words = transformers.AutoTokenizer.from_pretrained(MPNET)

    def ask(server: servers.Server, text: str) -> Any:
        return json.loads(server.post(json.dumps({"inputs": text}).encode()))[0]

    built = transformers.AutoModel.from_pretrained(MPNET)
    built.pooler = None
    return Workload(
        MPNET,
        built,
        encoder.make_texts(words)[:96],
        lambda text: {"input_ids": np.array([words.encode(text)])},
        lambda states: states[0].sum(0) / np.linalg.norm(states[0].sum(0)),
        ask,
        (encoder.FIRST_REQUEST, servers.JSON),
    )


def images() -> Workload:
    processor, files = transformers.ViTImageProcessorPil.from_pretrained(VIT), []
    for index, pixels in enumerate(load_sample_images().images * 16):
        Image.fromarray(pixels[:, 4 * index :]).save(buffer := io.BytesIO(), "JPEG", quality=90)
        files.append(buffer.getvalue())

    def ask(server: servers.Server, file: bytes) -> Any:
        return [each["score"] for each in json.loads(server.post(file, headers=JPEG))]

    return Workload(
        VIT,
        transformers.AutoModelForImageClassification.from_pretrained(VIT),
        files,
        lambda file: dict(processor(Image.open(io.BytesIO(file)), return_tensors="np")),
        lambda logits: np.sort(np.exp(logits[0]) / np.exp(logits[0]).sum())[:-6:-1],
        ask,
        (files[0], JPEG),
    )


def peers(work: Workload, file: Path) -> dict[str, turns.Case]:
    example = work.feed(work.inputs[0])
    [(name, array)] = example.items()
    axes = {name: {1: "tokens"}} if array.ndim == 2 else None
    arguments = (torch.from_numpy(array),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            work.built, arguments, file, input_names=[name], dynamic_axes=axes, dynamo=False
        )

    def case(infer: Callable[[Feed], Any], callers: int) -> turns.Case:
        return turns.one_by_one(lambda each: work.finish(infer(work.feed(each))), callers)

    def onnx_runtime(threads: int) -> turns.Case:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return case(lambda feed: session.run(None, feed)[0], CORES // threads)

    cases = {
        f"ONNX Runtime, {threads} a call, FP32": onnx_runtime(threads) for threads in {1, CORES}
    }
    for precision, own in [("FP32", "f32"), ("BF16", "bf16")][: 1 + in_process.has_bf16()]:
        infer = in_process.openvino_model(str(file), own, example)
        cases[f"OpenVINO {precision}"] = case(infer, turns.CALLERS)
    return cases


def run(folder: Path, rounds: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    for title, work in ("MPNet, texts", texts()), ("ViT, images", images()):
        cases = peers(work, folder / "model.onnx")
        body, headers = work.first_request
        with contextlib.ExitStack() as stack:
            for flag in ("--dtype=fp32", "--dtype=bf16"):
                ours = servers.berth_from(f"hf://{work.name}", folder, body, flag, headers=headers)
                cases[flag] = turns.one_by_one(
                    functools.partial(work.ask, stack.enter_context(ours))
                )
            few = work.inputs[: turns.CALLERS]
            _, wanted = cases["ONNX Runtime, 1 a call, FP32"](few)
            for name, case in cases.items():
                # A peer's first concurrent answers have been wrong.
                case(few)
                np.testing.assert_allclose(case(few)[1], wanted, atol=0.03, err_msg=name)
            report.heading(f"{title} a second, {turns.CALLERS} callers", "peer")
            turns.compare(cases, work.inputs, len(work.inputs) // 2, rounds, TARGET)
