"""Notices when the whole machine stands still, as a busy virtual one does.

Such a pause shows up in the slowest requests of any server.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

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
