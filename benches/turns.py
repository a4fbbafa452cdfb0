"""Rates of berth and its peers on the same inputs, measured in turns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from benches import callers, report

CALLERS = 8
# The end of a peer's name, for each of berth's flags.
PRECISIONS = {"--dtype=fp32": "FP32", "--dtype=bf16": "BF16", "--quantize=w8a8": "int8"}

# From inputs to the seconds that they took, and their answers.
Case = Callable[[Sequence[Any]], tuple[float, list[Any]]]


def one_by_one(call: Callable[[Any], Any], count: int = CALLERS) -> Case:
    return functools.partial(callers.timed, call, callers=count)


def compare(
    cases: dict[str, Case], inputs: Sequence[Any], turn: int, rounds: int, target: float
) -> None:
    """berth's cases are named by their flags. Each is set beside the peers of its precision."""
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        # Short turns, so that a busy neighbour slows all alike.
        seconds = dict.fromkeys(cases, 0.0)
        for start in range(0, len(inputs), turn):
            for name, case in cases.items():
                seconds[name] += case(inputs[start : start + turn])[0]
        for name in cases:
            rates[name].append(len(inputs) / seconds[name])
    for flag, precision in PRECISIONS.items():
        peers = {name: own for name, own in rates.items() if name.endswith(precision)}
        if flag in rates and peers:
            report.against_best(flag.split("=")[1], rates[flag], peers, target)
