"""Callers that each send their next request as soon as the last is answered."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Request = TypeVar("Request")
Reply = TypeVar("Reply")


def timed(
    call: Callable[[Request], Reply], requests: Sequence[Request], callers: int
) -> tuple[float, list[Reply]]:
    """The seconds until the last reply, and the replies."""
    with ThreadPoolExecutor(callers) as pool:
        started = time.monotonic()
        replies = list(pool.map(call, requests))
    return time.monotonic() - started, replies
