"""Several callers' inputs in one call of a transformers pipeline."""

import json
from collections import defaultdict
from typing import Any

# Padding changes no answer of these. Each says whether one answer by itself comes in a list.
PADDED = {
    "text-classification": True,
    "sentiment-analysis": True,
    "text2text-generation": True,
    "zero-shot-classification": False,
    "token-classification": False,
    "ner": False,
    "fill-mask": False,
    "image-classification": False,
    "image-feature-extraction": False,
    "zero-shot-image-classification": False,
}
# These join only images of one size.
BY_SIZE = ("object-detection", "image-segmentation", "depth-estimation")

# A caller's inputs and parameters.
Call = tuple[Any, dict[str, Any]]


def can_batch(pipeline: Any) -> bool:
    tokenizer = getattr(pipeline, "tokenizer", None)
    can_pad = tokenizer is None or tokenizer.pad_token is not None
    return can_pad and getattr(pipeline, "task", None) in (*PADDED, *BY_SIZE)


def answer_together(pipeline: Any, calls: dict[int, Call]) -> dict[int, Any]:
    """The answers to the calls that could be joined. The others must run by themselves."""
    groups = defaultdict(list)
    for index, (inputs, parameters) in calls.items():
        is_single = isinstance(inputs, str) or hasattr(inputs, "getbands")
        if is_single and isinstance(parameters, dict) and "batch_size" not in parameters:
            size = getattr(inputs, "size", None) if pipeline.task in BY_SIZE else None
            groups[json.dumps(parameters, default=id), size].append(index)

    answers = {}
    for group in (group for group in groups.values() if len(group) > 1):
        _, parameters = calls[group[0]]
        try:
            found = pipeline([calls[at][0] for at in group], batch_size=len(group), **parameters)
        except Exception:
            # By itself, each shows whether it was the cause.
            continue
        for index, own in zip(group, found, strict=True):
            is_wrapped = PADDED.get(pipeline.task) and isinstance(own, dict)
            answers[index] = [own] if is_wrapped else own
    return answers
