from collections.abc import Callable
from typing import Any

from .request_io import RequestOutput, TextGenerationOutput

__all__ = ["RequestOutput", "TextGenerationOutput", "output_formatter"]


def output_formatter(function: Callable[..., Any]) -> Callable[..., Any]:
    vars(function)["is_output_formatter"] = True
    return function
