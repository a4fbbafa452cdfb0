"""Small, legal requests with counts and lengths at their limits, beside a polite caller."""

import asyncio
import collections
import contextlib
import gzip
import json
import multiprocessing
import random
import re
import time
from typing import NamedTuple

import grpc
import numpy as np
import torch

from support import decoders, encoders, models
from support.handlers import write
from support.server import npy
from support.triton_grpc import messages, stubs
from support.wire import Link

FLAGS = ["--default-model=table", "--request-timeout=5s"]
JSON, LINES, CSV, NPY = "application/json", "application/jsonlines", "text/csv", "application/x-npy"
# How often a count or a length is at its limit, and how often a caller waits out a slow answer.
AT_LIMIT, PATIENT = 0.2, 0.01
HANGS_UP_AFTER = 0.1
# Far past the server's own timeout, so that a stall fails the test and is named.
GIVES_UP_AFTER = 120
WIDTH, ROOM = 512, 512
REFUSALS = {413, 503, 504}
CHAT = [{"role": "user", "content": "dog"}]


class Case(NamedTuple):
    path: str
    body: object
    # The reply has this pattern so many times, and its group is this text or number each time.
    pattern: bytes
    count: int
    wanted: object = None
    content_type: str = JSON


def save_models(folder):
    """Returns what PyTorch, transformers and PEFT answer."""
    table = torch.nn.Embedding.from_pretrained(torch.full([1000, WIDTH], 0.5))
    models.save(
        torch.jit.trace(table, torch.zeros(1, 1, dtype=torch.long)),
        folder / "table",
        "sample = [[1]]",
    )
    write(folder, {"both/berth.toml": "ensemble = ['table']"})
    adapted = decoders.save_adapter(decoders.save(folder / "writer") / "adapters/support")
    encoders.save(folder / "mood", mood := encoders.model())
    encoders.save(folder / "ranker", ranker := encoders.model(labels=["score"]))
    encoders.save(folder / "states", states := encoders.model(task="feature-extraction"))
    words = encoders.tokenizer("bert")
    with torch.no_grad():
        tokens = states(**words("no", return_tensors="pt"))[0][0]
        relevance = ranker(**words(["no"], ["no"], return_tensors="pt")).logits.sigmoid().item()
    wanted = {
        "mood": encoders.pipeline("text-classification", mood)("no")[0],
        "relevance": relevance,
    }
    wanted |= {"state": tokens[0, 0].item(), "vector": tokens.mean(0)[0].item()}
    for name, model in {"writer": decoders.model(), "support": adapted}.items():
        for length in 1, ROOM // 2:
            ids = [7] * length
            wanted[name, length] = decoders.logprobs(model, ids, [])[-1].argmax().item()
    return wanted | {"text": decoders.greedy(decoders.model(), "The dog", 8)}


class Generator:
    """Each method whose name is in KINDS makes one case."""

    def __init__(self, seed, wanted):
        self.chance, self.wanted = random.Random(seed), wanted

    def either(self, least, most):
        return most if self.chance.random() < AT_LIMIT else least

    def options(self):
        stops = [f"{index:02}".ljust(1024, "~") for index in range(64)]
        biases = dict.fromkeys(range(decoders.VOCABULARY), 0)
        return {
            "n": self.either(1, 128),
            "max_tokens": self.either(1, ROOM // 2),
            "stop": self.either(None, stops),
            "logit_bias": self.either(None, biases),
            "ignore_eos": True,
            "temperature": 0,
        }

    def completion(self):
        options, length = self.options(), self.either(1, ROOM // 2)
        count = self.either(1, min(4096 // options["n"], 16384 // length))
        model = self.chance.choice(["writer", "support"])
        body = options | {
            "model": model,
            "prompt": [[7] * length] * count,
            "logprobs": self.either(0, 20),
        }
        body |= {"echo": self.either(False, True), "stream": self.either(False, True)}
        if body["echo"] or body["stream"]:
            return Case("/v1/completions", body, rb'"length"', count * body["n"])
        body["return_tokens_as_token_ids"] = True
        pattern = rb'"tokens":\["token_id:(\d+)'
        return Case("/v1/completions", body, pattern, count * body["n"], self.wanted[model, length])

    def chat(self):
        body = self.options() | {"model": "writer", "messages": CHAT * self.either(1, 20)}
        body |= {"top_logprobs": self.either(0, 20), "stream": self.either(False, True)}
        return Case("/v1/chat/completions", body, rb'"length"', body["n"])

    def lmi(self):
        options, count = self.options(), self.either(1, 32)
        options |= {"details": True, "top_n_tokens": self.either(0, 20), "return_full_text": True}
        options |= {
            "decoder_input_details": self.either(False, True),
            "stream": self.either(False, True),
        }
        options["repetition_penalty"] = self.either(1, 100)
        body = {"inputs": ["~" * self.either(1, 250)] * count, "parameters": options}
        return Case("/predictions/writer", body, rb'"length"', count * options["n"])

    def lines(self):
        options, count = self.options() | {"stop": None, "logit_bias": None}, self.either(1, 1000)
        body = (json.dumps({"inputs": "a", "parameters": options}) + "\n").encode() * count
        return Case(
            "/predictions/writer", body, rb'"generated_text"', count * options["n"], None, LINES
        )

    def kserve_text(self):
        options = self.options()
        count = self.either(1, 4096 // options["n"])
        if self.chance.random() < 0.5:
            body = {"text_input": "a", "parameters": options | {"n": 1, "details": True}}
            route = self.chance.choice(["generate", "generate_stream"])
            last = rb'"length"'
            return Case(f"/v2/models/writer/{route}", body, last, 1)
        tensor = {
            "name": "text_input",
            "datatype": "BYTES",
            "shape": [count],
            "data": ["a"] * count,
        }
        if self.chance.random() < 0.5:
            body = {"inputs": [tensor], "parameters": {"sampling_parameters": json.dumps(options)}}
            return Case("/v2/models/writer/infer", body, rb'"shape":\[(\d+)', 1, count)
        body = {"instances": tensor["data"], "parameters": options}
        return Case("/v1/models/writer:predict", body, rb'^{"predictions":.*}$', 1)

    def embeddings(self):
        count, prompt = self.either(1, 100_000), self.either("", "no " * 300_000)
        body = {"model": "states", "input": ["no"] * count, "prompt": prompt, "truncation": True}
        return Case(
            "/v1/embeddings",
            body,
            rb'"embedding":\[([^,]+)',
            count,
            None if prompt else self.wanted["vector"],
        )

    def features(self):
        count, text = self.either(1, 6000), self.either("no", encoders.LONG)
        body = (
            json.dumps({"inputs": text, "parameters": {"truncation": True}}) + "\n"
        ).encode() * count
        wanted = self.wanted["state"] if text == "no" else None
        return Case(
            "/predictions/states", gzip.compress(body, 1), rb"\[\[\[([^,]+)", count, wanted, LINES
        )

    def rerank(self):
        count, query = self.either(1, 10_000), self.either("no", "no " * 4000)
        body = {"model": "ranker", "query": query, "documents": ["no"] * count, "truncation": True}
        wanted = self.wanted["relevance"] if query == "no" else None
        return Case("/v1/rerank", body, rb'"relevance_score":([^,}]+)', count, wanted)

    def classify(self):
        count = self.either(1, 100_000)
        path, key = self.chance.choice(
            [("/predictions/mood", "inputs"), ("/v1/models/mood:predict", "instances")]
        )
        return Case(
            path, {key: ["no"] * count}, rb'"score":([^,}]+)', count, self.wanted["mood"]["score"]
        )

    def tensor(self):
        shape = [self.either(1, 256), self.either(1, 1000)]
        rows, count = np.ones(shape, "i8"), shape[0] * shape[1] * WIDTH
        text = ("[" + ",".join(["[" + ",".join("1" * shape[1]) + "]"] * shape[0]) + "]").encode()
        tensor = b'{"name":"input","datatype":"INT64","shape":%a,"data":%s}' % (shape, text)
        path, body, content_type = self.chance.choice(
            [
                ("/invocations", text, JSON),
                ("/invocations", text[2:-2].replace(b"],[", b"\n"), CSV),
                ("/invocations", text[1:-1].replace(b"],[", b"]\n["), LINES),
                ("/invocations", npy(rows), NPY),
                ("/predictions/both", text, JSON),
                ("/v1/models/table:predict", b'{"instances":%s}' % text, JSON),
                ("/v2/models/table/infer", b'{"inputs":[%s]}' % tensor, JSON),
                ("grpc", rows, None),
            ]
        )
        return Case(
            path,
            body,
            b"0.5" if content_type else np.float32(0.5).tobytes(),
            count,
            None,
            content_type,
        )


KINDS = [
    "completion",
    "chat",
    "lmi",
    "lines",
    "kserve_text",
    "embeddings",
    "features",
    "rerank",
    "classify",
    "tensor",
    "tensor",
]


def is_right(case, body):
    if case.path == "grpc" or case.pattern == b"0.5":
        return body.count(case.pattern) == case.count
    found = re.findall(case.pattern, body)
    values = set() if case.wanted is None else set(found)
    return len(found) == case.count and all(
        abs(float(each) - case.wanted) < 1e-3 for each in values
    )


async def send(case, link, stub):
    """What has become of it."""
    if case.path == "grpc":
        inputs = [{"name": "input", "datatype": "INT64", "shape": case.body.shape}]
        request = messages.ModelInferRequest(
            model_name="table", inputs=inputs, raw_input_contents=[case.body.tobytes()]
        )
        try:
            status, body = 200, (await stub.ModelInfer(request)).raw_output_contents[0]
        except grpc.RpcError as error:
            statuses = {"RESOURCE_EXHAUSTED": 413, "UNAVAILABLE": 503, "DEADLINE_EXCEEDED": 504}
            return statuses.get(error.code().name, error.details())
    else:
        body = case.body if isinstance(case.body, bytes) else json.dumps(case.body).encode()
        accept = "*/*" if case.content_type != NPY else JSON
        status, _, body = await link.send(
            case.path, body, {"Content-Type": case.content_type, "Accept": accept}
        )
    if status != 200:
        return status if status in REFUSALS else f"{status}: {body[:200]}"
    if re.search(rb'"error":.*(--request-timeout|--request-memory)', body[-600:]):
        return "refused in its stream"
    return "right" if is_right(case, body) else f"wrong: {body[:200]}"


ACCEPTABLE = {"right", "hung up", "refused in its stream", *REFUSALS}


async def flood(server, grpc_address, wanted, total, callers=8):
    """Counts what became of the requests, by kind."""
    outcomes, numbers = collections.Counter(), iter(range(total))

    async def call(stub):
        with contextlib.closing(Link(server)) as link:
            for number in numbers:
                generator = Generator(number, wanted)
                case = getattr(generator, kind := generator.chance.choice(KINDS))()
                is_patient = generator.chance.random() < PATIENT
                patience = GIVES_UP_AFTER if is_patient else HANGS_UP_AFTER
                try:
                    outcome = await asyncio.wait_for(send(case, link, stub), patience)
                except TimeoutError:
                    assert not is_patient, f"request {number}, to {case.path}, has no answer"
                    outcome = "hung up"
                except (OSError, EOFError) as error:
                    outcome = f"lost: {error!r:.80}"
                outcomes[kind, outcome] += 1

    options = [("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(grpc_address, options) as channel:
        await asyncio.gather(
            *(call(stubs.GRPCInferenceServiceStub(channel)) for _ in range(callers))
        )
    return outcomes


async def be_polite(server, wanted, goes_on):
    """The seconds that each small request has taken, and the replies that were not right."""
    text = re.escape(json.dumps(wanted["text"], ensure_ascii=False).encode())
    cases = [
        Case(
            "/v1/completions",
            {"model": "writer", "prompt": "The dog", "max_tokens": 8, "temperature": 0},
            text,
            1,
        ),
        Case(
            "/predictions/mood", {"inputs": "no"}, rb'"score":([^,}]+)', 1, wanted["mood"]["score"]
        ),
        Case("/invocations", [[1]], b"0.5", WIDTH),
    ]
    times, failures = [], []
    with contextlib.closing(Link(server)) as link:
        while goes_on(len(times)):
            started = time.perf_counter()
            async with asyncio.timeout(GIVES_UP_AFTER):
                outcome = await send(cases[len(times) % len(cases)], link, None)
            times.append(time.perf_counter() - started)
            failures += [outcome] if outcome != "right" else []
            await asyncio.sleep(0.01)
    return times, failures


def run(server, grpc_address, wanted, total):
    """Returns the polite caller's times. In a process of its own, it waits only for berth."""
    context = multiprocessing.get_context("fork")
    is_over, (results, theirs) = context.Event(), context.Pipe()
    polite = context.Process(
        target=lambda: theirs.send(
            asyncio.run(be_polite(server, wanted, lambda _: not is_over.is_set()))
        ),
        daemon=True,
    )
    polite.start()
    theirs.close()
    try:
        outcomes = asyncio.run(flood(server, grpc_address, wanted, total))
    finally:
        is_over.set()
    times, failures = results.recv()
    polite.join()
    totals = collections.Counter()
    for (_, outcome), count in outcomes.items():
        totals[outcome] += count
    print(f"\n  {dict(totals)}")
    assert {key: count for key, count in outcomes.items() if key[1] not in ACCEPTABLE} == {}
    assert {kind for kind, outcome in outcomes if outcome == "right"} == set(KINDS)
    assert times and not failures
    return times
