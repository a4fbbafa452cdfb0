"""Eight JPEGs of 1369 by 1824 pixels, sent together to ResNet-18."""

import contextlib
import io
import json
from pathlib import Path
from statistics import median

import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.flop_counter import FlopCounterMode

from benches import callers, machine, report, servers

COUNT = 8
REPEATS = 5
JPEG = {"Content-Type": "image/jpeg"}


def make_files() -> list[bytes]:
    files = []
    for index, pixels in enumerate(load_sample_images().images * (COUNT // 2)):
        photo = Image.fromarray(pixels[:, 20 * index :]).resize((1369, 1824))
        photo.save(buffer := io.BytesIO(), "JPEG", quality=90)
        files.append(buffer.getvalue())
    return files


def ask(server: servers.Server, files: list[bytes]) -> tuple[float, list[dict[str, float]]]:
    return callers.timed(lambda file: json.loads(server.post(file, headers=JPEG)), files, COUNT)


def run(folder: Path, rounds: int) -> None:
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.jit.save(
        torch.jit.trace(resnet, torch.zeros(1, 3, 224, 224)), model := folder / "model.pt"
    )
    files, cores = make_files(), servers.CORES
    flags = ["--task=image-classification", "--invocations-format=pytorch"]

    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(
            servers.berth_from(str(model), folder, files[0], *flags, headers=JPEG)
        )
        theirs = [
            stack.enter_context(
                servers.torchserve(model, files[0], batch, "image_classifier", workers, JPEG)
            )
            for batch, workers in ((COUNT, 1), (1, cores))
        ]
        for server in theirs:
            for own, other in zip(ask(ours, files)[1], ask(server, files)[1], strict=True):
                best = next(iter(other))
                if next(iter(own)) != best or abs(own[best] - other[best]) > 0.02:
                    raise RuntimeError(f"berth gave {own}, and TorchServe {other}")
        turns = [
            [
                1e3 * median(ask(server, files)[0] for _ in range(REPEATS))
                for server in (ours, *theirs)
            ]
            for _ in range(rounds)
        ]
    mine, *others = (list(times) for times in zip(*turns, strict=True))
    report.heading("ResNet-18, eight large JPEGs")
    report.compare("until the last reply, ms", mine, min(others, key=median), target=1.5)
    with FlopCounterMode(display=False) as counter:
        resnet(torch.zeros(COUNT, 3, 224, 224))
    least = 1e3 * counter.get_total_flops() / machine.limits()[0]
    report.alone("% of the limit, leaving out decoding", [100 * least / each for each in mine])
