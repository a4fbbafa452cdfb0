"""Mixed traffic over every protocol, in which each answer is checked against its own request."""

import asyncio
import collections
import contextlib
import functools
import json
import math
import random
import struct
import threading

import grpc
import media
import numpy as np
import torch
from support import decoders, encoders, models
from support.handlers import write
from support.server import npy
from support.triton_grpc import address_of, messages, stubs
from support.wire import Link

JSON = {"Content-Type": "application/json"}
NPY = "application/x-npy"
NPY_HEAD = npy(np.zeros([1, 2], "f4"))[:-8]
PROMPTS, TOKENS = decoders.STORY.split()[:12], 6
ECHO = """
    def load(folder, device):
        return None

    def handle(model, requests):
        return [{"echo": request.body.decode()} for request in requests]
"""


class Affine(torch.nn.Module):
    def forward(self, x):
        return 2 * x + 1


class Refused(Exception):
    pass


def save_models(folder):
    """Returns what transformers and PEFT answer."""
    models.save(torch.jit.trace(Affine(), torch.zeros(1, 2)), folder / "affine")
    write(folder, {"echo/berth_handler.py": ECHO, "both/berth.toml": "ensemble = ['affine']"})
    adapted = decoders.save_adapter(decoders.save(folder / "writer") / "adapters/support")
    texts = {
        (name, prompt): decoders.greedy(reference, prompt, TOKENS)
        for name, reference in {"writer": decoders.model(), "support": adapted}.items()
        for prompt in PROMPTS
    }
    encoders.save(folder / "mood", mood := encoders.model())
    classify = encoders.pipeline("text-classification", mood)
    return texts, {text: classify(text)[0] for text in PROMPTS}, media.save_models(folder)


def row_of(number):
    """No two requests have the same, and FP32 holds it and its answer exactly."""
    row = list(divmod(number, 1 << 20))
    return row, [2 * value + 1 for value in row]


class Caller:
    """Each method sends one request, and says whether its answer is right."""

    def __init__(self, server, stub, expected):
        self.link, self.stub = Link(server), stub
        self.texts, self.moods, self.media = expected

    async def post(self, number, path, body, headers=JSON):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        reply = await self.link.send(path, body, headers | {"X-Request-Id": number})
        assert reply.headers["x-request-id"] == str(number)
        if reply.status != 200:
            raise Refused(reply.status)
        return reply.body

    async def json(self, number):
        row, wanted = row_of(number)
        return json.loads(await self.post(number, "/invocations", [row])) == [wanted]

    async def csv(self, number):
        row, wanted = row_of(number)
        headers = {"Content-Type": "text/csv", "Accept": "text/csv"}
        reply = await self.post(number, "/invocations", b"%d,%d" % tuple(row), headers)
        return list(map(float, reply.split(b","))) == wanted

    async def json_lines(self, number):
        (row, wanted), headers = row_of(number), {"Content-Type": "application/jsonlines"}
        reply = await self.post(number, "/invocations", f"{row}\n{row[::-1]}".encode(), headers)
        return list(map(json.loads, reply.splitlines())) == [wanted, wanted[::-1]]

    async def npy(self, number):
        (row, wanted), headers = row_of(number), {"Content-Type": NPY, "Accept": NPY}
        body = NPY_HEAD + struct.pack("<2f", *row)
        reply = await self.post(number, "/predictions/affine", body, headers)
        return reply.endswith(struct.pack("<2d", *wanted))

    async def v1(self, number):
        row, wanted = row_of(number)
        reply = await self.post(number, "/v1/models/affine:predict", {"instances": [row]})
        return json.loads(reply) == {"predictions": [wanted]}

    async def v2(self, number):
        row, wanted = row_of(number)
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": row}]}
        reply = await self.post(number, "/v2/models/affine/infer", body)
        return json.loads(reply)["outputs"][0]["data"] == wanted

    async def grpc(self, number):
        (row, wanted), inputs = row_of(number), [{"name": "x", "datatype": "FP32", "shape": [1, 2]}]
        raw = [struct.pack("<2f", *row)]
        request = messages.ModelInferRequest(
            model_name="affine", inputs=inputs, raw_input_contents=raw
        )
        try:
            reply = await self.stub.ModelInfer(request, timeout=120)
        except grpc.RpcError as error:
            statuses = {grpc.StatusCode.INTERNAL: 500, grpc.StatusCode.UNAVAILABLE: 503}
            raise Refused(statuses.get(error.code(), error.code().name)) from None
        return reply.raw_output_contents == [struct.pack("<2f", *wanted)]

    async def ensemble(self, number):
        row, wanted = row_of(number)
        return json.loads(await self.post(number, "/predictions/both", [row])) == {
            "affine": [wanted]
        }

    async def python(self, number):
        reply = await self.post(number, "/predictions/echo", b"%d" % number)
        return json.loads(reply) == {"echo": str(number)}

    async def classify(self, number):
        text = PROMPTS[number % len(PROMPTS)]
        [got] = json.loads(await self.post(number, "/predictions/mood", {"inputs": text}))
        wanted = self.moods[text]
        is_close = math.isclose(got["score"], wanted["score"], abs_tol=encoders.TOLERANCE)
        return is_close and got["label"] == wanted["label"]

    async def generate(self, number, stream=False):
        (model, prompt), wanted = list(self.texts.items())[number % len(self.texts)]
        body = {"model": model, "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
        reply = await self.post(number, "/v1/completions", body | {"stream": stream})
        events = [event[6:] for event in reply.split(b"\n\n")[:-1]] if stream else [reply]
        events = [json.loads(event) for event in events if event != b"[DONE]"]
        if "error" in events[-1]:
            raise Refused(500)
        return "".join(event["choices"][0]["text"] for event in events) == wanted

    stream = functools.partialmethod(generate, stream=True)

    async def ask(self, name, number):
        cases = self.media[name]
        path, body, content_type, is_right = cases[number % len(cases)]
        return is_right(
            json.loads(await self.post(number, path, body, {"Content-Type": content_type}))
        )

    rewrite = functools.partialmethod(ask, "rewriter")
    view = functools.partialmethod(ask, "viewer")
    describe = functools.partialmethod(ask, "describer")
    listen = functools.partialmethod(ask, "listener")


# How often each kind comes, in a thousand requests.
TENSORS = {"json": 240, "csv": 150, "json_lines": 100, "npy": 100, "v1": 130, "v2": 150}
MIX = TENSORS | {
    "grpc": 50,
    "ensemble": 30,
    "python": 20,
    "classify": 12,
    "generate": 4,
    "stream": 4,
    "rewrite": 3,
    "view": 3,
    "describe": 2,
    "listen": 2,
}


class Traffic:
    """Runs on a thread of its own. `outcomes` counts by kind and by what became of the request."""

    def __init__(self, server, expected, callers=32, mix=MIX):
        self.server, self.expected, self.callers = server, expected, callers
        self.kinds = random.Random(0).choices(list(mix), mix.values(), k=10_007)
        self.outcomes, self.sent, self.is_over = collections.Counter(), 0, False
        self.thread = threading.Thread(target=asyncio.run, args=[self.run()])

    async def run(self):
        async with grpc.aio.insecure_channel(address_of(self.server)) as channel:
            stub = stubs.GRPCInferenceServiceStub(channel)
            callers = [Caller(self.server, stub, self.expected) for _ in range(self.callers)]
            await asyncio.gather(*map(self.call, callers))

    async def call(self, caller):
        with contextlib.closing(caller.link):
            while not self.is_over:
                number, self.sent = self.sent, self.sent + 1
                kind = self.kinds[number % len(self.kinds)]
                try:
                    outcome = "right" if await getattr(caller, kind)(number) else "wrong"
                except Refused as refusal:
                    [outcome] = refusal.args
                except ConnectionRefusedError:
                    self.outcomes[kind, "port closed"] += 1
                    return
                except (OSError, EOFError):
                    outcome = "lost"
                except Exception:
                    outcome = "wrong"
                self.outcomes[kind, outcome] += 1

    def failures(self):
        return {key: count for key, count in self.outcomes.items() if key[1] != "right"}

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.is_over = True
        self.thread.join()
        print(f"\n  {self.sent:,} requests; not right: {self.failures() or 'none'}")
        assert self.outcomes.total() == self.sent
