"""Generation: SmolLM2-135M, 64 tokens in and 64 out, with prefill included in the rate."""

import contextlib
import copy
import http.client
import itertools
import json
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model

from benches import callers, llama_cpp, machine, report, servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
LONG_PROMPT = 2000
CALLERS = 16
LISTED = 1000
PATH = "/v1/completions"
FIRST_REQUEST = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
GREEDY = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}

Prompts = list[list[int]]
seeds = itertools.count()


def fresh_prompts(count: int, length: int = TOKENS) -> Prompts:
    """Never the same twice, so that no cache of prefixes gives anything."""
    generator = torch.Generator().manual_seed(next(seeds))
    return torch.randint(200, 20_000, [count, length], generator=generator).tolist()


def ask(
    server: servers.Server, prompts: Prompts, adapter_key: str = "", **fields: Any
) -> tuple[float, list[str]]:
    """Tokens a second, and the texts. Each prompt has its own caller, and maybe adapter."""

    def call(index: int) -> str:
        adapters = {"model": str(index), "lora": [{"id": index, "scale": 1}]}
        body = (
            GREEDY
            | fields
            | {"prompt": prompts[index]}
            | ({adapter_key: adapters[adapter_key]} if adapter_key else {})
        )
        reply = json.loads(server.post(json.dumps(body).encode(), PATH))
        if reply["usage"]["completion_tokens"] != body["max_tokens"]:
            raise RuntimeError(f"the server gave {reply['usage']}")
        return str(reply["choices"][0]["text"])

    seconds, texts = callers.timed(call, range(len(prompts)), len(prompts))
    return len(prompts) * TOKENS / seconds, texts


def ask_at_length(server: servers.Server) -> tuple[float, float]:
    """The seconds to a long prompt's first token, and the tokens a second after it."""
    body = json.dumps(GREEDY | {"prompt": fresh_prompts(1, LONG_PROMPT)[0], "stream": True})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
        started = time.monotonic()
        link.request("POST", PATH, body, servers.JSON)
        times = [time.monotonic() for line in link.getresponse() if b'"choices"' in line]
    return times[0] - started, (TOKENS - 1) / (times[-1] - times[0])


def resident_megabytes(server: servers.Server) -> float:
    """Not PSS, which would halve the weights that two of these servers map from one file."""
    return float(server.process.memory_info().rss) / 2**20


def perplexity(server: servers.Server, ids: list[int]) -> float:
    body = {"prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 0}
    [choice] = json.loads(server.post(json.dumps(body).encode(), PATH))["choices"]
    return math.exp(-mean(choice["logprobs"]["token_logprobs"][1:-1]))


def check_agreement(server: servers.Server, models: Any, words: Any, adapter_key: str = "") -> None:
    """Each answer's first token, against transformers. Rounding may change a few."""
    text, wanted = words.encode(topics["execmodel"]), []
    prompts = [text[start : start + 24] for start in range(0, 24 * CALLERS, 24)]
    for index, prompt in enumerate(prompts):
        models.set_adapter(str(index))
        with (
            torch.inference_mode(),
            contextlib.nullcontext() if adapter_key else models.disable_adapter(),
        ):
            wanted.append(words.decode(models(torch.tensor([prompt])).logits[0, -1].argmax()))
    texts = ask(server, prompts, adapter_key, max_tokens=1)[1]
    if sum(a != b for a, b in zip(texts, wanted, strict=True)) > CALLERS // 4:
        raise RuntimeError(f"the answers differ:\n{texts}\n{wanted}")


def save_adapters(model: Any, folder: Path) -> Any:
    """Returns the model with all of them."""
    config = LoraConfig(
        r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM"
    )
    adapted = get_peft_model(model, config, "0")
    for number in range(1, CALLERS):
        adapted.add_adapter(str(number), copy.deepcopy(config))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.03)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return adapted.eval()


def report_limits(model: Any, rates: dict[str, list[float]]) -> None:
    """A step reads every weight once, and each token takes two operations for each."""
    operations, bandwidth = machine.limits()
    weights = sum(each.numel() for name, each in model.named_parameters() if "lora_" not in name)
    prefill = 2 * (weights - model.get_input_embeddings().weight.numel()) / operations
    print(f"The machine does {operations / 1e9:.0f} GFLOP/s, and reads {bandwidth / 1e9:.1f} GB/s.")
    for (name, size), count in itertools.product([("berth", 2), ("int8", 1)], [1, CALLERS]):
        limit = 1 / (prefill + max(size * weights / bandwidth / count, 2 * weights / operations))
        report.alone(
            f"{name} {count}, % of the FP32 limit",
            [100 * rate / limit for rate in rates[f"{name} {count}"]],
        )


def run(folder: Path, rounds: int) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    words = transformers.AutoTokenizer.from_pretrained(source)
    models = save_adapters(
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32"),
        folder / "adapters",
    )
    adapters, flag = (
        [folder / f"adapters/{number}" for number in range(CALLERS)],
        f"--adapters={folder}/adapters",
    )
    llama_cpp.convert(source, folder, adapters)

    with contextlib.ExitStack() as stack:

        def berth(*flags: str) -> servers.Server:
            return stack.enter_context(servers.berth_from(source, folder, FIRST_REQUEST, *flags))

        def llama(kind: str, slots: int, own: list[Path]) -> servers.Server:
            return stack.enter_context(
                llama_cpp.serve(folder / f"{kind}.gguf", FIRST_REQUEST, slots, own)
            )

        ours, small = berth(), berth("--quantize=int8")
        # A server, its callers, and the key by which it is told of an adapter.
        cases = {
            "berth 1": (ours, 1, ""),
            "f16 1": (llama("f16", 1, []), 1, ""),
            "int8 1": (small, 1, ""),
            "q8_0 1": (llama("q8_0", 1, []), 1, ""),
            "f16 16": (llama("f16", CALLERS, []), CALLERS, ""),
            "berth 16": (ours, CALLERS, ""),
            "berth adapters": (berth(flag), CALLERS, "model"),
            "q8_0 adapters": (llama("q8_0", CALLERS, adapters), CALLERS, "lora"),
            "int8 16": (small, CALLERS, ""),
            "q8_0 16": (llama("q8_0", CALLERS, []), CALLERS, ""),
        }
        for server, _, key in cases.values():
            check_agreement(server, models, words, key)
        rates: dict[str, list[float]] = {name: [] for name in cases}
        for _, (name, (server, count, key)) in itertools.product(range(rounds), cases.items()):
            rates[name].append(ask(server, fresh_prompts(count), key)[0])

        report.heading("SmolLM2-135M, output tokens a second", "llama.cpp")
        for own, other, target in [
            ("berth 1", "f16 1", 1.5),
            ("berth 16", "f16 16", 2),
            ("int8 1", "q8_0 1", 1.5),
            ("int8 16", "q8_0 16", 2),
            ("berth adapters", "q8_0 adapters", 2.5),
        ]:
            report.compare(
                f"{own}, against {other}",
                rates[own],
                rates[other],
                more_is_better=True,
                target=target,
            )
        kept = [
            100 * own / base
            for own, base in zip(rates["berth adapters"], rates["berth 16"], strict=True)
        ]
        report.alone("adapters, as % of the base rate", kept, at_least=90)
        report.compare(
            "memory (RSS), 16 callers, MB",
            [resident_megabytes(ours)],
            [resident_megabytes(cases["f16 16"][0])],
            target=1 / 1.5,
        )
        report.alone("the same in int8", [resident_megabytes(small)])
        turns = [
            [ask_at_length(server) for server in (ours, cases["f16 1"][0])] for _ in range(rounds)
        ]
        first, rest = (
            [[turn[side][field] for turn in turns] for side in (0, 1)] for field in (0, 1)
        )
        report.compare(f"{LONG_PROMPT}-token prompt: first token, s", first[0], first[1], target=1)
        report.compare("  then tokens a second", rest[0], rest[1], more_is_better=True, target=1)
        text = words.encode(topics["execmodel"])[:1024]
        report.alone(
            "int8's rise in perplexity, %",
            [100 * (perplexity(small, text) / perplexity(ours, text) - 1)],
            at_most=2,
        )
    report_limits(models, rates)

    for number in range(CALLERS, LISTED):
        (folder / f"adapters/{number}").symlink_to(str(number % CALLERS))
    added = []
    for _ in range(rounds):
        with servers.berth_from(source, folder, FIRST_REQUEST) as bare:
            without = bare.megabytes()
        with servers.berth_from(source, folder, FIRST_REQUEST, flag) as listing:
            added.append(listing.megabytes() - without)
    report.alone(f"memory added by {LISTED} listed adapters, MB", added, at_most=50)
