"""A program from torch.export.save. The server batches for it, as for TorchScript."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree

from berth import Error
from berth._dialect import Dialect, Setup
from berth._frames import Frame
from berth._tensors import DATATYPES, NAMES


class Exported(Dialect):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.program = torch.export.load(setup.entry)
        if setup.has_gpu:
            from torch.export.passes import move_to_device_pass

            self.program = move_to_device_pass(self.program, setup.device)
        self.module = self.program.module()
        examples = {node.name: node.meta.get("val") for node in self.program.graph.nodes}
        # An argument that is no tensor was fixed by the export, and stands here as its value.
        self.arguments = [
            (
                spec.arg.name,
                examples[spec.arg.name] if not hasattr(spec.arg, "value") else spec.arg.value,
            )
            for spec in self.program.graph_signature.input_specs
            if spec.kind.name == "USER_INPUT"
        ]

    def facts(self) -> dict[str, Any]:
        inputs, limits = [], []
        for name, example in self.arguments:
            if isinstance(example, torch.Tensor):
                shape = [size if isinstance(size, int) else -1 for size in example.shape]
                inputs.append({"name": name, "datatype": datatype_of(example), "shape": shape})
                rows: Any = example.shape[0] if shape[:1] == [-1] else None
                bounds = (
                    None if rows is None else self.program.range_constraints.get(rows.node.expr)
                )
                if bounds is not None and bounds.upper < 1 << 32:
                    limits.append(int(bounds.upper))
        return {"inputs": inputs, "max_rows": min(limits, default=None)}

    def forward(
        self, specs: list[dict[str, Any]], frame: Frame
    ) -> tuple[list[dict[str, Any]], list[bytes], Any]:
        """The outputs' descriptions, their bytes, and how they were nested."""
        given = iter([read(spec, frame).to(self.setup.device) for spec in specs])
        flat = [
            next(given) if isinstance(value, torch.Tensor) else value for _, value in self.arguments
        ]
        arguments, named = _pytree.tree_unflatten(flat, self.program.call_spec.in_spec)
        try:
            with torch.inference_mode():
                output = self.module(*arguments, **named)
        except (RuntimeError, AssertionError, IndexError) as error:
            raise Error(
                str(error).partition("\n")[0], 507 if "out of memory" in str(error) else 400
            ) from None
        tensors: list[torch.Tensor] = []
        layout = lay_out(output, tensors)
        parts = [each.reshape(-1).view(torch.uint8).numpy().tobytes() for each in tensors]
        described = [
            {"name": "", "datatype": datatype_of(each), "shape": each.shape, "size": len(part)}
            for each, part in zip(tensors, parts, strict=True)
        ]
        return described, parts, layout


def datatype_of(tensor: torch.Tensor) -> str:
    return NAMES[str(tensor.dtype).removeprefix("torch.")]


def read(spec: dict[str, Any], frame: Frame) -> torch.Tensor:
    data, dtype = bytearray(frame.take(spec["size"])), getattr(torch, DATATYPES[spec["datatype"]])
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(
        spec["shape"]
    )


def lay_out(value: Any, tensors: list[torch.Tensor]) -> Any:
    """The same nesting, with each tensor's index in its place."""
    if isinstance(value, Mapping):
        return {str(key): lay_out(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [lay_out(item, tensors) for item in value]
    if value is None:
        return None
    tensors.append(torch.as_tensor(value).cpu().contiguous())
    return len(tensors) - 1


load = Exported
