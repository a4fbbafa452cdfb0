"""Models that were made for libraries other than the image's."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torchvision  # noqa: F401
import transformers
from support import encoders, models
from support.handlers import PYTHON, write
from support.server import ROOT, answer, v2_outputs

SCRIPT = """
    from transformers import AutoTokenizer

    def model_fn(folder):
        return None

    def predict_fn(text, tokenizer):
        return tokenizer.encode_plus(text)
"""
PROBE = """
import sys, transformers
words = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
for name in sys.argv[2:]:
    assert hasattr(words, name) or name in dir(transformers), name
"""


def test_a_detector_finds_torchvision_beside_libtorch(berth, tmp_path):
    folder = models.save(torch.jit.script(models.Suppressor()), tmp_path / "m")
    error = berth.fails(folder, env={"LD_LIBRARY_PATH": ""})
    assert "torchvision::nms" in error and "berth-python image" in error
    # As in that image, where the binary uses the libraries of the installed torch.
    server = berth.serve(folder, env={"LD_LIBRARY_PATH": Path(torch.__file__).with_name("lib")})
    boxes = np.array([[0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 12, 12]], np.float32)
    scores = np.array([0.5, 0.9, 0.1], np.float32)
    wanted = models.Suppressor()(torch.tensor(boxes), torch.tensor(scores)).tolist()
    assert (
        v2_outputs(server.infer({"boxes": boxes, "scores": scores}))["output_0"].tolist() == wanted
    )


def test_a_name_that_transformers_has_removed_gets_one_warning(berth, tmp_path):
    folder = write(tmp_path / "m", {"code/inference.py": SCRIPT})
    server = berth.serve(folder, "--python-workers=2", env=PYTHON)
    [warning] = server.wait_for_log("has removed")
    assert "inference.py:8 uses encode_plus" in warning["message"]
    assert "call the tokenizer itself" in warning["message"]
    older = PYTHON | {"PYTHONPATH": Path(sys.prefix, "container")}
    assert not berth.serve(folder, "--python-workers=1", env=older).events("has removed")


def test_each_such_name_was_in_the_last_release_and_is_gone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "handlers")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    from berth._removed import NAMES, TASKS

    words = encoders.tokenizer("bert")
    assert not [name for name in NAMES if hasattr(words, name) or name in dir(transformers)]
    assert not [*filter(TASKS.fullmatch, transformers.pipelines.get_supported_tasks())]
    (tmp_path / "vocab.txt").write_text("[UNK]\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    env = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "container"))}
    subprocess.run([sys.executable, "-c", PROBE, tmp_path, *NAMES], env=env, check=True)


def test_djls_lists_of_arrays(berth, tmp_path):
    script = """
        from djl_python import Output

        def handle(inputs):
            if not inputs.is_empty():
                return Output().add_as_numpy([2 * each for each in inputs.get_as_numpy()])
    """
    server = berth.serve(write(tmp_path / "m", {"model.py": script}), env=PYTHON)

    def encoded(*values):
        start = b"\0\0\0\1\0\4NDAR\0\0\0\3\0\0\7default\0\5INT32"
        return (
            start + struct.pack(">iqi", 1, 2, 1) + b"\0?<\0\0\0\x08" + struct.pack("<2i", *values)
        )

    assert server.invoke(encoded(1, 2), "tensor/ndlist").content == encoded(2, 4)


def test_the_word_bytes_does_not_make_numbers_text(berth, tmp_path):
    script = "def handle(model, requests): return [each.body for each in requests]"
    server = berth.serve(write(tmp_path / "m", {"berth_handler.py": script}), env=PYTHON)
    reply = server.infer({"x": np.array([1, 2])}, id="BYTES")
    assert answer(reply)["outputs"][0]["data"] == [1, 2]
