"""Small TorchScript models. Their eager modules are the reference for every expected value."""

import functools

import numpy as np
import torch
from torch import Tensor, nn


class Identity(nn.Module):
    def forward(self, x: Tensor):
        return x


class Slow(nn.Module):
    """Takes as many seconds as its first value, and answers with how often it has run."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x: Tensor):
        end = torch.ops.prim.TimePoint() + int(float(x.flatten()[0]) * 1e9)
        while torch.ops.prim.TimePoint() < end:
            pass
        self.calls += 1
        return torch.zeros_like(x) + self.calls


class Paced(nn.Module):
    """Takes as many seconds for each row as its first value, and doubles its last."""

    def forward(self, x: Tensor):
        end = torch.ops.prim.TimePoint() + int(float(x[:, 0].sum()) * 1e9)
        while torch.ops.prim.TimePoint() < end:
            pass
        return x[:, -1] * 2


class BatchSize(nn.Module):
    def forward(self, x: Tensor):
        return torch.full([x.size(0)], x.size(0))


class Picky(nn.Module):
    def forward(self, x: Tensor):
        if bool((x == 13).any()):
            raise ValueError("thirteen is unlucky")
        return x * 2


class Suppressor(nn.Module):
    """Needs torchvision to have been imported."""

    def forward(self, boxes: Tensor, scores: Tensor):
        return torch.ops.torchvision.nms(boxes, scores, 0.5)


class Hungry(nn.Module):
    """Really runs out of memory on more than three rows, or on a negative value."""

    def forward(self, x: Tensor):
        if x.size(0) > 3 or bool((x < 0).any()):
            return x + torch.empty([1 << 58], device=x.device)[0]
        return x + 1


class Centred(nn.Module):
    def forward(self, x: Tensor):
        return x - x.mean(0, keepdim=True)


class RunningSum(nn.Module):
    def forward(self, x: Tensor):
        return x.cumsum(0)


class ScaledByMaximum(nn.Module):
    def forward(self, x: Tensor):
        return x / x.max()


class ScaledIfLarge(nn.Module):
    def forward(self, x: Tensor):
        return x / 255 if bool(x.max() > 100) else x


class ColumnSums(nn.Module):
    def forward(self, x: Tensor):
        return x.sum(0)


class Transposed(nn.Module):
    def forward(self, x: Tensor):
        return x.t()


class Total(nn.Module):
    def forward(self, x: Tensor):
        return x.sum()


class Squeezed(nn.Module):
    def forward(self, x: Tensor):
        return x.sum(1, keepdim=True).squeeze()


class Log(nn.Module):
    def forward(self, x: Tensor):
        return x.log()


class InPlace(nn.Module):
    def forward(self, x: Tensor):
        return x.mul_(2)


class Noisy(nn.Module):
    def forward(self, x: Tensor):
        return x + torch.rand_like(x)


class Wide(nn.Module):
    def forward(self, x: Tensor):
        return x[:, :1] / torch.arange(1, 769)


class TwoOutputs(nn.Module):
    def forward(self, x: Tensor):
        return {"logits": x * 2, "probs": x.softmax(1)}


class DictToDict(nn.Module):
    def forward(self, batch: dict[str, Tensor]):
        return {"sum": batch["a"] + batch["b"], "product": batch["a"] * batch["b"]}


class DictToTuple(nn.Module):
    def forward(self, batch: dict[str, Tensor]):
        return batch["a"] + batch["b"], batch["a"] * batch["b"]


class DictToList(nn.Module):
    def forward(self, batch: dict[str, Tensor]):
        return [batch["a"] + batch["b"], batch["a"] * batch["b"]]


class ListInput(nn.Module):
    def forward(self, items: list[Tensor]):
        return torch.cat(items, 1)


class TupleInput(nn.Module):
    def forward(self, pair: tuple[Tensor, Tensor]):
        return pair[0] - pair[1]


class Nested(nn.Module):
    def forward(self, x: Tensor):
        return x + 1, {"inner": [x + 2, x + 3]}


class Mixed(nn.Module):
    """Takes integers and floats, with an argument between them that callers cannot send."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 2)
        self.linear = nn.Linear(2, 2)

    def forward(self, ids: Tensor, x: Tensor, scale: float = 3.0, shift: Tensor | None = None):
        y = (self.table(ids).sum(1) + self.linear(x)) * scale
        return y if shift is None else y + shift


class NeedsText(nn.Module):
    def forward(self, x: Tensor, mode: str):
        return x if mode == "same" else -x


class Gather(nn.Module):
    """Indexes with a computed value, which cannot be checked before the model runs."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, ids: Tensor):
        return self.table(ids * 1)


def regularised():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


MODULES = {
    "lin": lambda: nn.Linear(3, 2),
    "one_feature": lambda: nn.Linear(1, 2),
    "emb": lambda: nn.Embedding(10, 4),
    "id": Identity,
    "cube": lambda: nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (2, 2))),
    "regularised": regularised,
    **{kind.__name__: kind for kind in nn.Module.__subclasses__() if kind.__module__ == __name__},
}


@functools.cache
def module(name):
    torch.manual_seed(0)
    return MODULES[name]().eval()


@functools.cache
def scripted(name):
    return torch.jit.script(module(name))


def save(name, folder, settings=None):
    """Makes `folder` a model. `name` may also be a module that is already TorchScript."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.jit.save(scripted(name) if isinstance(name, str) else name, folder / "model.pt")
    if settings is not None:
        (folder / "berth.toml").write_text(settings)
    return folder


def expected(name, rows, dtype=torch.float32):
    with torch.no_grad():
        return module(name)(torch.tensor(np.asarray(rows), dtype=dtype)).numpy()


def rows(count, *shape, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)


def assert_close(actual, wanted, tolerance=1e-5):
    assert np.shape(actual) == np.shape(wanted)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


def tiny_vision_model():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return torch.jit.trace(layers.eval(), torch.zeros(1, 3, 224, 224))
