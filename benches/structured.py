"""Answers under a schema, beside free ones and beside llama.cpp."""

import json
import time
from pathlib import Path
from typing import Any

from benches import callers, llama_cpp, report, servers
from benches.checkpoints import convert
from benches.generation import CALLERS, FIRST_REQUEST, MODEL, PLAIN, TOKENS, fresh_prompts

FIRST_TOKENS = 30


def schema(index: int) -> dict[str, Any]:
    """Each caller has its own, and no answer is complete within its tokens."""
    properties = {
        f"name_{index}": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["glad", "sad"]},
    }
    person = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": person | {"additionalProperties": False}, "minItems": 8}


def prose(index: int) -> dict[str, Any]:
    """It forces almost no token, so every step needs a mask."""
    return {"type": "string", "minLength": 1000 + index}


def ask(server: servers.Server, extras: list[dict[str, Any]], tokens: int = TOKENS) -> float:
    """Tokens a second."""
    prompts = fresh_prompts(len(extras))

    def call(index: int) -> int:
        body = {"prompt": prompts[index], "max_tokens": tokens, "temperature": 0} | extras[index]
        reply = json.loads(server.post(json.dumps(body).encode(), "/v1/completions"))
        return int(reply["usage"]["completion_tokens"])

    seconds, counts = callers.timed(call, range(len(extras)), len(extras))
    return sum(counts) / seconds


def first_token_shares(server: servers.Server) -> float:
    """The time with a cached schema, as a percentage of that with none."""
    seconds = [0.0, 0.0]
    for _ in range(FIRST_TOKENS):
        for index, extra in enumerate([{}, {"guided_json": schema(0)}]):
            started = time.monotonic()
            ask(server, [extra], 1)
            seconds[index] += time.monotonic() - started
    return 100 * seconds[1] / seconds[0]


def run(folder: Path, rounds: int) -> None:
    source = convert(MODEL, folder / "files", [])
    with (
        servers.berth_from(source, folder, FIRST_REQUEST, *PLAIN) as berth,
        llama_cpp.serve(folder / "files/f16.gguf", FIRST_REQUEST, CALLERS, []) as peer,
    ):
        report.heading(f"Tokens a second, {CALLERS} schemas", "llama.cpp")
        for title, make in ("Records", schema), ("One long string", prose):
            schemas = [make(index) for index in range(CALLERS)]
            ask(berth, [{"guided_json": own} for own in schemas], 1)
            free, ours, theirs = [], [], []
            for _ in range(rounds):
                free.append(ask(berth, [{"ignore_eos": True}] * CALLERS))
                ours.append(ask(berth, [{"guided_json": own} for own in schemas]))
                theirs.append(ask(peer, [{"json_schema": own} for own in schemas]))
            report.compare(title, ours, theirs, more_is_better=True, target=1)
            report.alone("  % of the free rate", report.percentages(ours, free), at_least=90)
        shares = [first_token_shares(berth) for _ in range(rounds)]
        report.alone("First token, % of that with no schema", shares, at_most=105)
