"""TorchServe's context.metrics. What a handler measures goes to the server with its next reply."""

import socket
from typing import Any

# A handler that measures more between two replies loses the rest.
MAX_PENDING = 4096
# Each is a name, whether it is a counter, its labels and a value.
pending: list[tuple[str, bool, list[tuple[str, str]], float]] = []


def is_counter(kind: Any) -> bool:
    return str(getattr(kind, "value", kind)).lower() == "counter"


class Metric:
    def __init__(self, name: str, dimension_names: Any, kind: Any) -> None:
        self.metric_name, self.metric_type = name, kind
        self.dimension_names = list(dimension_names or ())

    def add_or_update(self, value: float, dimension_values: Any = (), request_id: str = "") -> None:
        labels = zip(self.dimension_names, dimension_values, strict=False)
        record(self.metric_name, self.metric_type, [(str(k), str(v)) for k, v in labels], value)

    def update(self, value: float, request_id: str = "", dimensions: Any = ()) -> None:
        self.add_or_update(value, [each.value for each in dimensions])


def record(name: str, kind: Any, labels: list[tuple[str, str]], value: Any) -> None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return
    if len(pending) < MAX_PENDING and abs(number) < float("inf"):
        pending.append((str(name), is_counter(kind), labels, number))


class Metrics:
    def __init__(self, model: str) -> None:
        self._usual = [("ModelName", model), ("Level", "Model"), ("Hostname", socket.gethostname())]
        self._cache: dict[str, Metric] = {}

    def add_metric(
        self,
        name: str,
        value: float,
        unit: str = "",
        idx: Any = None,
        dimensions: Any = (),
        metric_type: Any = "counter",
    ) -> None:
        own = [(str(each.name), str(each.value)) for each in dimensions or ()]
        record(name, metric_type, own + self._usual, value)

    def add_counter(self, name: str, value: float, idx: Any = None, dimensions: Any = ()) -> None:
        self.add_metric(name, value, dimensions=dimensions)

    def add_error(self, name: str, value: float, dimensions: Any = ()) -> None:
        self.add_metric(name, value, dimensions=dimensions)

    def add_time(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "",
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    add_size = add_time

    def add_percent(
        self,
        name: str,
        value: float,
        idx: Any = None,
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, "", idx, dimensions, metric_type)

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str = "",
        dimension_names: Any = (),
        metric_type: Any = "counter",
    ) -> Metric:
        self._cache[metric_name] = Metric(metric_name, dimension_names, metric_type)
        return self._cache[metric_name]

    def get_metric(self, metric_name: str, metric_type: Any = "counter") -> Metric:
        """One from metrics.yaml, which is not read, is taken to have the usual dimensions."""
        return self._cache.get(metric_name) or Metric(
            metric_name, ("ModelName", "Level"), metric_type
        )

    def __getattr__(self, name: str) -> Any:
        """Any other call is taken, and keeps nothing."""
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> "Metrics":
        return self
