"""What SageMaker's PyTorch container does for a hook that a script lacks."""

import io
import logging
from pathlib import Path
from typing import Any

from berth import Error, Request
from berth._dialect import Setup
from berth._values import CSV, JSON, NPY, as_json, as_npy, choose, from_npy

# Callers choose the shapes, so what is known about them needs a bound.
MAX_SIGNATURES = 4096


class Defaults:
    def __init__(self, setup: Setup) -> None:
        self.device, self.batching = setup.device, setup.batching
        self.trusted: set[Any] = set()
        self.prepared: Any = None

    def load(self, folder: str) -> Any:
        import torch

        files = [path for path in Path(folder).iterdir() if path.suffix in (".pt", ".pth")]
        files = [path for path in files if path.name == "model.pt"] or files
        if len(files) != 1:
            raise Error(f"with no model_fn, {folder} needs model.pt, or only one .pt or .pth file")
        try:
            return torch.jit.load(files[0], map_location=self.device)
        except RuntimeError:
            raise Error(f"{files[0]} is not TorchScript, so the script needs a model_fn") from None

    def decode(self, request: Request) -> Any:
        import numpy
        import torch

        try:
            if request.content_type == NPY:
                return torch.from_numpy(from_npy(request.body)).to(self.device)
            if request.content_type == CSV:
                text = io.StringIO(request.text())
                array = numpy.loadtxt(
                    text, "float32", delimiter=",", ndmin=2 if request.is_record else 0
                )
            elif request.content_type == JSON or request.is_record:
                # The toolkit would fail on an object, which only a script's own predict_fn can use.
                if isinstance(value := request.json(), dict):
                    return value
                array = numpy.array(value, "float32")
            else:
                raise Error(f"the script has no input_fn, so it takes {JSON}, {CSV} or {NPY}", 415)
            return torch.from_numpy(array).to(self.device)
        except (ValueError, TypeError) as error:
            raise Error(f"the body is not an array of numbers: {error}") from None

    def encode(self, prediction: Any, accept: str) -> tuple[bytes, str]:
        import numpy
        import torch

        if isinstance(prediction, torch.Tensor):
            prediction = prediction.tolist()
        if (chosen := choose(accept, [JSON, CSV, NPY])) != CSV:
            return (as_npy if chosen == NPY else as_json)(prediction), chosen
        numpy.savetxt(buffer := io.BytesIO(), prediction, "%s", ",")
        return buffer.getvalue(), chosen

    def predict(self, inputs: list[Any], model: Any) -> list[Any]:
        """Tensors whose rows are alike share a call. An exception among the inputs stays."""
        import torch

        outputs, groups = list(inputs), dict[Any, list[int]]()
        for index, data in enumerate(inputs):
            if isinstance(data, torch.Tensor) and data.dim() > 1 and self.batching != "off":
                groups.setdefault((data.dtype, data.device, data.shape[1:]), []).append(index)
            elif not isinstance(data, Exception):
                outputs[index] = self.alone(data, model)
        for signature, members in groups.items():
            answers = self.together([inputs[index] for index in members], signature, model)
            for index, answer in zip(members, answers, strict=True):
                outputs[index] = answer
        return outputs

    def alone(self, data: Any, model: Any) -> Any:
        import torch

        try:
            if self.prepared is None:
                self.prepared = model.to(self.device).eval()
            if isinstance(data, dict):
                raise Error("the script has no predict_fn, so it takes a bare array")
            with torch.no_grad():
                return self.prepared(data.to(self.device))
        except Exception as error:
            return error

    def together(self, parts: list[Any], signature: Any, model: Any) -> list[Any]:
        import torch

        if len(parts) == 1 or self.batching == "off":
            return [self.alone(part, model) for part in parts]
        # The copy that cat makes leaves the parts as they were, whatever the model does to it.
        whole = self.alone(torch.cat(parts), model)
        answers = (
            None if isinstance(whole, Exception) else split(whole, [len(part) for part in parts])
        )
        if answers is not None and (self.batching == "on" or signature in self.trusted):
            return answers
        # Equal parts would agree even if rows affected one another.
        differ = any(not torch.equal(part, parts[0]) for part in parts)
        apart = [self.alone(part, model) for part in parts]
        if isinstance(whole, Exception) or any(isinstance(each, Exception) for each in apart):
            return apart
        if answers is None or not agree(answers, apart):
            self.batching = "off"
            reason = "its answer to a row depends on the other rows, or has no batch axis"
            logging.getLogger("berth").warning("the model is served unbatched, because %s", reason)
        elif differ and len(self.trusted) < MAX_SIGNATURES:
            self.trusted.add(signature)
        return apart


def split(output: Any, counts: list[int]) -> list[Any] | None:
    """None unless every tensor in it has a row for each of the input's."""
    import torch
    from torch.utils import _pytree

    leaves, structure = _pytree.tree_flatten(output)
    if not leaves or not all(
        isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (sum(counts),) for leaf in leaves
    ):
        return None
    pieces = zip(*(leaf.split(counts) for leaf in leaves), strict=True)
    return [_pytree.tree_unflatten(own, structure) for own in pieces]


def agree(first: Any, second: Any) -> bool:
    import torch

    try:
        torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)
    except AssertionError:
        return False
    return True
