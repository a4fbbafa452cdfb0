from collections.abc import Callable
from typing import Any


def input_formatter(function: Callable[..., Any]) -> Callable[..., Any]:
    vars(function)["is_input_formatter"] = True
    return function
