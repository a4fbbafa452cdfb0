"""Generation: SmolLM2-135M, 64 tokens in and 64 out, with prefill included in the rate."""

import contextlib
import copy
import functools
import http.client
import itertools
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model

from benches import callers, in_process, llama_cpp, machine, report, servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
LONG_PROMPT = 2000
CALLERS = 16
LISTED = 1000
PATH = "/v1/completions"
FIRST_REQUEST = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
GREEDY = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
# By berth's flag: a weight's bytes, the peers' files, and the ratios for 1 and for 16 callers.
PRECISIONS: dict[str, tuple[float, list[str], float | None, float | None]] = {
    "--dtype=fp32": (2, ["f16", "bf16"], 1.2, 1.3),
    "--dtype=bf16": (2, ["f16", "bf16", "BF16"], 1.2, 1.3),
    "--quantize=int8": (1.03, ["q8_0"], None, None),
    "--quantize=w8a8": (1.03, ["q8_0"], None, 1.6),
    "--quantize=int4": (0.71, ["q4_0"], 1.3, None),
}
# The peers have neither. Answers to random prompts repeat themselves, which drafts would gain by.
PLAIN = ["--speculation=off", "--prefix-cache-size=off"]
TOPICS = ["execmodel", "naming", "imaginary", "exceptions", "compound", "calls"]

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


def perplexity(server: servers.Server, texts: Prompts) -> float:
    body = {"prompt": texts, "max_tokens": 1, "echo": True, "logprobs": 0}
    choices = json.loads(server.post(json.dumps(body).encode(), PATH))["choices"]
    scores = [each for choice in choices for each in choice["logprobs"]["token_logprobs"][1:-1]]
    return math.exp(-mean(scores))


@torch.inference_mode()
def perplexity_of_file(file: Path, texts: Prompts) -> float:
    """Its weights alone. llama.cpp also rounds the activations, and so does no better."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype="float32"
    )
    rows = [torch.tensor([text]) for text in texts]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return math.exp(total / sum(len(text) - 1 for text in texts))


def first_tokens(models: Any, words: Any, has_adapters: bool) -> tuple[Prompts, list[str]]:
    """Some prompts, and the token that transformers gives after each."""
    text, wanted = words.encode(topics["execmodel"]), []
    prompts = [text[start : start + 24] for start in range(0, 24 * CALLERS, 24)]
    for index, prompt in enumerate(prompts):
        models.set_adapter(str(index))
        with (
            torch.inference_mode(),
            contextlib.nullcontext() if has_adapters else models.disable_adapter(),
        ):
            wanted.append(words.decode(models(torch.tensor([prompt])).logits[0, -1].argmax()))
    return prompts, wanted


def check_agreement(name: str, texts: list[str], wanted: list[str]) -> None:
    """Rounding may change a few, and more of them in 4 bits, or with one scale for a whole row."""
    is_coarse = any(word in name for word in ("int4", "q4", "CTranslate2"))
    most = CALLERS // 2 if is_coarse else CALLERS // 4
    if sum(a != b for a, b in zip(texts, wanted, strict=True)) > most:
        raise RuntimeError(f"the answers of {name} differ:\n{texts}\n{wanted}")


def ask_generator(
    generator: in_process.Generator, words: Any, prompts: Prompts, max_tokens: int = TOKENS
) -> tuple[float, list[str]]:
    seconds, answers = generator(prompts, max_tokens)
    if {len(answer) for answer in answers} != {max_tokens}:
        raise RuntimeError(f"a peer gave {answers}")
    return len(prompts) * TOKENS / seconds, [words.decode(answer) for answer in answers]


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


def report_limits(model: Any, rates: dict[tuple[str, int], list[float]]) -> None:
    """A step reads every weight once, and each token takes two operations for each."""
    operations, bandwidth = machine.limits()
    weights = sum(each.numel() for name, each in model.named_parameters() if "lora_" not in name)
    prefill = 2 * (weights - model.get_input_embeddings().weight.numel()) / operations
    print(f"The machine does {operations / 1e9:.0f} GFLOP/s, and reads {bandwidth / 1e9:.1f} GB/s.")
    for (flag, (size, *_)), count in itertools.product(PRECISIONS.items(), [1, CALLERS]):
        limit = 1 / (prefill + max(size * weights / bandwidth / count, 2 * weights / operations))
        shares = [100 * rate / limit for rate in rates[flag, count]]
        report.alone(f"{flag} {count}, % of the FP32 limit", shares)


def report_speculation(
    guessing: servers.Server, plain: servers.Server, words: Any, rounds: int
) -> None:
    passage = words.decode(words.encode(topics["execmodel"])[30:130])
    tasks = {
        "copying": (f"Original:\n{passage}\n\nExact copy:\n{passage[:40]}", 90, 2.0),
        "other text": ("The old lighthouse keeper had one secret, and", 90, 0.97),
    }
    report.heading("Speculation, tokens a second", "without")
    for name, (prompt, count, target) in tasks.items():
        body = json.dumps(GREEDY | {"prompt": prompt, "max_tokens": count}).encode()
        seconds: tuple[list[float], list[float]] = ([], [])
        texts = set()
        for _, (own, server) in itertools.product(
            range(rounds), zip(seconds, (guessing, plain), strict=True)
        ):
            started = time.monotonic()
            texts.add(json.loads(server.post(body, PATH))["choices"][0]["text"])
            own.append(time.monotonic() - started)
        if len(texts) > 1:
            raise RuntimeError(f"speculation changed an answer: {texts}")
        rates = ([count / each for each in own] for own in seconds)
        report.compare(name, *rates, more_is_better=True, target=target)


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

        ours = {each: berth(each, flag, *PLAIN) for each in PRECISIONS}
        kinds = itertools.product(["f16", "bf16", "q8_0", "q4_0"], [1, CALLERS])
        llamas = {(kind, count): llama(kind, count, []) for kind, count in kinds}
        generators = {
            "OpenVINO f16": in_process.openvino_generator(folder / "f16.gguf", "f32"),
            "OpenVINO q8_0": in_process.openvino_generator(folder / "q8_0.gguf"),
            "CTranslate2 int8": in_process.ctranslate2_generator(source, folder / "ct2", words),
        }
        if in_process.has_bf16():
            generators["OpenVINO in BF16"] = in_process.openvino_generator(folder / "f16.gguf")
        # By name and number of callers.
        cases: dict[tuple[str, int], Callable[..., tuple[float, list[str]]]] = {}
        for count in 1, CALLERS:
            for name, server in ours.items():
                cases[name, count] = functools.partial(ask, server)
            for name, generator in generators.items():
                cases[name, count] = functools.partial(ask_generator, generator, words)
        for (kind, count), server in llamas.items():
            cases[f"llama.cpp {kind}", count] = functools.partial(ask, server)
        for (name, count), case in cases.items():
            if count == CALLERS:
                prompts, wanted = first_tokens(models, words, False)
                check_agreement(name, case(prompts, max_tokens=1)[1], wanted)
                case(fresh_prompts(count))
        memory = {name: resident_megabytes(server) for name, server in ours.items()}
        adapted = {name: (server, "model") for name, server in ours.items()}
        adapted["llama.cpp q8_0"] = llama("q8_0", CALLERS, adapters), "lora"
        for name, (server, key) in adapted.items():
            case = cases[f"{name} adapters", CALLERS] = functools.partial(
                ask, server, adapter_key=key
            )
            prompts, wanted = first_tokens(models, words, True)
            check_agreement(name, case(prompts, max_tokens=1)[1], wanted)
        rates: dict[tuple[str, int], list[float]] = {key: [] for key in sorted(cases)}
        for _, (name, count) in itertools.product(range(rounds), rates):
            rates[name, count].append(cases[name, count](fresh_prompts(count))[0])

        report.heading("SmolLM2-135M, output tokens a second", "peer")
        texts = [words.encode(topics[topic])[:1024] for topic in TOPICS]
        perplexities = {name: perplexity(server, texts) for name, server in ours.items()}
        perplexities["llama.cpp q4_0"] = perplexity_of_file(folder / "q4_0.gguf", texts)
        rise = {
            name: 100 * (each / perplexities["--dtype=fp32"] - 1)
            for name, each in perplexities.items()
        }
        for name, (_, files, *targets) in PRECISIONS.items():
            endings = (*files, "int8") if "q8_0" in files else tuple(files)
            for count, target in zip((1, CALLERS), targets, strict=True):
                peers = {
                    peer: each
                    for (peer, callers_), each in rates.items()
                    if callers_ == count and peer[0] != "-" and peer.endswith(endings)
                }
                title = f"{name.split('=')[1]}, {count}"
                report.against_best(title, rates[name, count], peers, target)
            kept = report.percentages(rates[f"{name} adapters", CALLERS], rates[name, CALLERS])
            report.alone(f"  with {CALLERS} adapters, %", kept, at_least=92)
            report.alone("  memory (RSS), MB", [memory[name]])
            most = rise["llama.cpp q4_0"] if "int4" in name else 2
            report.alone("  rise in perplexity, %", [rise[name]], at_most=most)
        report.compare(
            "w8a8 with adapters: llama.cpp q8_0",
            rates["--quantize=w8a8 adapters", CALLERS],
            rates["llama.cpp q8_0 adapters", CALLERS],
            more_is_better=True,
        )
        report.compare(
            "bf16's memory, MB: llama.cpp f16",
            [memory["--dtype=bf16"]],
            [resident_megabytes(llamas["f16", CALLERS])],
            target=1 / 1.25,
        )
        exact = ours["--dtype=fp32"]
        turns = [
            [ask_at_length(server) for server in (exact, llamas["f16", 1])] for _ in range(rounds)
        ]
        first, rest = (
            [[turn[side][field] for turn in turns] for side in (0, 1)] for field in (0, 1)
        )
        report.compare(f"{LONG_PROMPT}-token prompt: first token, s", first[0], first[1], target=1)
        report.compare("  then tokens a second", rest[0], rest[1], more_is_better=True, target=1)
        report_speculation(berth("--prefix-cache-size=off"), exact, words, rounds)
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
