"""Measure berth on a GPU, beside transformers and the card's own bandwidth."""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from benches import callers, gpu_models, report, servers

PROMPT = 64
ANSWER = 256
CALLERS = 128
ADAPTERS = 32
TEXTS = 8192
PATH = "/v1/completions"
GREEDY = {"max_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
seeds = itertools.count()


def seconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.monotonic()
    work()
    torch.cuda.synchronize()
    return time.monotonic() - started


def bandwidth() -> float:
    """Bytes a second: the better of reading 4 GiB and of copying it."""
    source = torch.ones(1 << 30, device="cuda")
    target = torch.empty_like(source)
    reading = min(seconds_of(source.sum) for _ in range(10))
    copying = min(seconds_of(lambda: target.copy_(source)) for _ in range(10))
    return source.nbytes / min(reading, copying / 2)


def serve(folder: Path, body: object, *flags: str) -> contextlib.AbstractContextManager[Any]:
    torch.cuda.empty_cache()
    first = json.dumps(body).encode()
    usual = ["--devices=cuda:0", "--gpu-kernels=on"]
    return servers.berth_from(str(folder), folder.parent, first, *usual, *flags)


def fresh_prompts(count: int) -> torch.Tensor:
    """Never the same twice, so that no cache of prefixes gives anything."""
    generator = torch.Generator().manual_seed(next(seeds))
    return torch.randint(200, 20_000, [count, PROMPT], generator=generator)


def served_rate(server: servers.Server, count: int, adapters: int = 0, **fields: Any) -> float:
    """Tokens a second, prompts included, for callers who each send two requests."""

    def call(numbered: tuple[int, list[int]]) -> None:
        index, prompt = numbered
        adapter = {"model": str(index % adapters)} if adapters else {}
        body = GREEDY | {"prompt": prompt} | adapter | fields
        usage = json.loads(server.post(json.dumps(body).encode(), PATH))["usage"]
        if usage["completion_tokens"] != ANSWER:
            raise RuntimeError(f"the server gave {usage}")

    seconds, replies = callers.timed(call, [*enumerate(fresh_prompts(2 * count).tolist())], count)
    return len(replies) * ANSWER / seconds


def generate_rate(model: Any, count: int, answer: int = ANSWER) -> float:
    ids = fresh_prompts(count).cuda()
    options: dict[str, Any] = {"min_new_tokens": answer, "max_new_tokens": answer}
    options |= {"do_sample": False, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return count * answer / seconds_of(lambda: model.generate(ids, **options))


def repeated(measure: Callable[[], float], rounds: int) -> list[float]:
    """After one round that is not counted."""
    return [measure() for _ in range(rounds + 1)][1:]


def generation(size: str, folder: Path, rounds: int) -> None:
    model = gpu_models.llama(size, folder)
    table = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    limit = bandwidth() / (sum(each.nbytes for each in model.parameters()) - table)
    theirs = {}
    for count in (1, CALLERS):
        generate_rate(model, count, 4)
        theirs[count] = [generate_rate(model, count)]
    is_large = size == "8B"
    if is_large:
        gpu_models.save_adapters(model, folder, ADAPTERS)
    del model

    report.heading(f"Llama {size}, in tokens a second", "transformers")
    with serve(folder, {"inputs": "w1", "parameters": {"max_new_tokens": 1}}) as server:
        one = repeated(lambda: served_rate(server, 1), rounds)
        report.compare("1 caller", one, theirs[1], more_is_better=True)
        shares = [100 * rate / limit for rate in one]
        report.alone("  as % of the bandwidth limit", shares, at_least=70 if is_large else None)
        if not is_large:
            report.alone("  against its target", one, at_least=700)
        many = repeated(lambda: served_rate(server, CALLERS), rounds)
        report.compare(f"{CALLERS} callers", many, theirs[CALLERS], more_is_better=True)
        if is_large:
            report.alone("  against its target", many, at_least=8000)
            adapted = repeated(lambda: served_rate(server, CALLERS, ADAPTERS), rounds)
            report.alone(f"  with {ADAPTERS} adapters", adapted)
            shares = [100 * rate / median(many) for rate in adapted]
            report.alone("  as % of the rate without", shares, at_least=85)
        sampled = repeated(lambda: served_rate(server, CALLERS, temperature=1, top_p=0.9), rounds)
        report.alone("  sampled, with top-p", sampled)


def random_texts() -> list[str]:
    chance = random.Random(0)
    words = [f"w{index}" for index in range(1, 30_000)]
    return [" ".join(chance.choices(words, k=chance.randint(8, 512))) for _ in range(TEXTS)]


def classified_rate(server: servers.Server, texts: list[str]) -> float:
    """Texts a second, for 32 callers who each send 16 at a time, in no order."""
    bodies = [json.dumps({"inputs": texts[at : at + 16]}).encode() for at in range(0, TEXTS, 16)]
    return TEXTS / callers.timed(server.post, bodies, 32)[0]


def encoder(folder: Path, rounds: int) -> None:
    model = gpu_models.bert(folder)
    tokenizer = gpu_models.tokenizer(model.config.vocab_size)
    texts = random_texts()
    ordered = sorted(texts, key=len)

    def tokenised(size: int) -> list[Any]:
        groups = (ordered[at : at + size] for at in range(0, TEXTS, size))
        return [tokenizer(group, padding=True, return_tensors="pt") for group in groups]

    @torch.inference_mode()
    def rate(batches: list[Any]) -> float:
        def run() -> None:
            inputs = ({key: ids.cuda() for key, ids in batch.items()} for batch in batches)
            torch.cat([model(**each).logits for each in inputs]).cpu()

        return TEXTS / seconds_of(run)

    # Its best batch size, with and without the time that tokenising takes.
    rates = {}
    for size in (32, 128):
        started = time.monotonic()
        batches = tokenised(size)
        tokenising = time.monotonic() - started
        rates[tokenising] = repeated(partial(rate, batches), rounds)
    tokenising, alone = max(rates.items(), key=lambda item: median(item[1]))
    whole = [TEXTS / (TEXTS / each + tokenising) for each in alone]

    report.heading("BERT-base in FP16, in texts a second", "transformers")
    with serve(folder, {"inputs": "w1"}) as server:
        ours = repeated(lambda: classified_rate(server, texts), rounds)
    report.compare("8 to 512 tokens", ours, whole, more_is_better=True, target=2)
    report.compare("  if transformers need not tokenise", ours, alone, more_is_better=True)


def main() -> None:
    workloads: dict[str, Callable[[Path, int], None]] = {
        "1.2B": lambda folder, rounds: generation("1.2B", folder, rounds),
        "8B": lambda folder, rounds: generation("8B", folder, rounds),
        "encoder": encoder,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=workloads)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    # As in berth: cuDNN's attention compiles a kernel for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    print(f"{torch.cuda.get_device_name()}, {bandwidth() / 1e9:,.0f} GB a second")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    cores = servers.CORES
    print(f"{cores} cores; median (least-most) of {options.rounds} rounds")
    for name, run in workloads.items():
        if options.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                run(Path(folder, "model"), options.rounds)


if __name__ == "__main__":
    main()
