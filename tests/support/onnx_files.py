"""ONNX files, and what ONNX Runtime makes of them in this process."""

import warnings

import onnxruntime
import torch


def export(module, examples, path, inputs, outputs, is_dynamic=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    axes = {name: {0: "rows"} for name in inputs + outputs} if is_dynamic else None
    names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, examples, path, dynamo=False, **names)
    return path


def run(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)
