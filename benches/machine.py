"""The machine's limits, and when it stands still, as a busy virtual one does.

Such a pause shows up in the slowest requests of any server.
"""

import contextlib
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy
import torch

# Its own process, so that neither a lock of this one nor the servers can be what holds it up.
WATCHER = """
import time
print(flush=True)
while True:
    before = time.monotonic()
    time.sleep(0.02)
    if (after := time.monotonic()) - before > 0.09:
        print(before, after, flush=True)
"""


class Span(NamedTuple):
    start: float
    end: float

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


def longest_ms(spans: list[Span]) -> float:
    return 1e3 * max((span.end - span.start for span in spans), default=0)


@contextlib.contextmanager
def pauses() -> Iterator[list[Span]]:
    """The list is filled when the block ends."""
    found: list[Span] = []
    with subprocess.Popen([sys.executable, "-c", WATCHER], stdout=subprocess.PIPE) as watcher:
        assert watcher.stdout
        watcher.stdout.readline()
        try:
            yield found
        finally:
            watcher.kill()
        found.extend(Span(*map(float, line.split())) for line in watcher.stdout)


def best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=8))


def limits() -> tuple[float, float]:
    """FP32 operations a second in NumPy's large product, and bytes a second that PyTorch reads."""
    side, memory = numpy.ones((2048, 2048), "float32"), torch.ones(1 << 27)
    operations = 2 * len(side) ** 3 / best_seconds(lambda: side @ side)
    # NumPy's threads spin for a while.
    time.sleep(0.5)
    return operations, memory.nbytes / best_seconds(memory.sum)
