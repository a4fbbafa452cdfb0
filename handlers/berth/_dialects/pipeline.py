"""A transformers pipeline, for a model or a task that berth has no code for."""

from dataclasses import replace

from berth._dialect import Setup

from .sagemaker import Script


def load(setup: Setup) -> Script:
    return Script(replace(setup, is_hugging_face=True), None)
