"""Whether a script's hooks may hand something from a request to its response behind our back.

SageMaker's toolkit ends one request before it begins the next, so an input_fn can leave an id in a
global for output_fn. In a batch, every input_fn runs first, and that id would be another caller's.
"""

import dis
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

CONSTANTS = (str, bytes, int, float, type(None), range, frozenset, re.Pattern, logging.Logger, Path)
# Stands for state that cannot be followed, and so may be any.
UNKNOWN = "unknown"


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def is_own(value: Any, folder: str) -> bool:
    try:
        return inspect.getfile(value).startswith(folder)
    except (TypeError, OSError):
        return False


def reach(value: Any, folder: str, seen: set[int]) -> set[int | str]:
    """What can change, among all that this leads to."""
    if isinstance(value, CONSTANTS) or id(value) in seen:
        return set()
    seen.add(id(value))
    if isinstance(value, tuple):
        return {each for item in value for each in reach(item, folder, seen)}
    if inspect.isfunction(value) and (is_own(value, folder) or value.__closure__):
        used = list(instructions(value.__code__)) if is_own(value, folder) else []
        found: set[int | str] = set()
        if any(each.opname in ("STORE_GLOBAL", "STORE_ATTR") for each in used):
            found.add(UNKNOWN)
        inner = [
            value.__globals__.get(each.argval) for each in used if each.opname == "LOAD_GLOBAL"
        ]
        # A library's decorator holds the script's own function.
        cells = inspect.getclosurevars(value).nonlocals.values()
        inner += [each for each in cells if used or inspect.isfunction(each)]
        return found | {each for item in inner for each in reach(item, folder, seen)}
    if is_own(value, folder) or is_own(type(value), folder) or hasattr(value, "state_dict"):
        return set() if inspect.isclass(value) and not is_own(value, folder) else {UNKNOWN}
    is_library = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return set() if is_library else {id(value)}


def may_share_state(
    decode: Callable[..., Any] | None, encode: Callable[..., Any] | None, folder: str
) -> bool:
    """A wrong yes costs only speed."""
    before, after = (reach(hook, folder, set()) for hook in (decode, encode))
    return UNKNOWN in before | after or bool(before & after)
