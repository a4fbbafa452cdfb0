"""ResNet-50 as an ONNX file: berth over HTTP, and ONNX Runtime in this process."""

import io
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
import timm
import torch

from benches import report, servers

NPY = {"Content-Type": "application/x-npy", "Accept": "application/x-npy"}
REPEATS = 10


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.monotonic()
        call()
        times.append(time.monotonic() - started)
    return 1e3 * median(times)


def as_npy(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def run(folder: Path, rounds: int) -> None:
    file = folder / "model.onnx"
    example = torch.zeros(1, 3, 224, 224)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            timm.create_model("resnet50").eval(),
            (example,),
            file,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "rows"}, "y": {0: "rows"}},
            dynamo=False,
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = servers.CORES
    session = onnxruntime.InferenceSession(file, options)
    report.heading("ResNet-50 in ONNX", "ONNX Runtime in process")
    with servers.berth_from(str(file), folder, as_npy(example.numpy()), headers=NPY) as server:
        for rows in 1, 8:
            pixels = np.random.default_rng(0).random((rows, 3, 224, 224), np.float32)
            ours = partial(server.post, as_npy(pixels), headers=NPY)
            theirs = partial(session.run, None, {"x": pixels})
            np.testing.assert_allclose(np.load(io.BytesIO(ours())), theirs()[0], atol=1e-5)
            turns = [(milliseconds(ours), milliseconds(theirs)) for _ in range(rounds)]
            mine, other = (list(times) for times in zip(*turns, strict=True))
            report.compare(f"a call of {rows}, ms", mine, other, target=1 / 1.1)
