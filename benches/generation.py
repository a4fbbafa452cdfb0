"""Generation: SmolLM2-135M, 64 tokens in and 64 out, with prefill included in the rate."""

import copy
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from benches import report, servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
CALLERS = 16
LISTED = 1000
FIRST_REQUEST = json.dumps({"inputs": "Hi", "parameters": {"max_new_tokens": 1}}).encode()

Prompts = list[list[int]]
seeds = itertools.count()


def fresh_prompts(count: int) -> Prompts:
    """Never the same twice, so that the prefix cache gives nothing."""
    generator = torch.Generator().manual_seed(next(seeds))
    return torch.randint(200, 20_000, [count, TOKENS], generator=generator).tolist()


def ask_berth(
    server: servers.Server, prompts: Prompts, names: list[str]
) -> tuple[float, list[str]]:
    """Each prompt has a caller of its own. Returns tokens a second, and the texts."""

    def call(prompt: list[int], name: str) -> str:
        body = {"model": name, "prompt": prompt, "max_tokens": TOKENS}
        body |= {"temperature": 0, "ignore_eos": True}
        reply = json.loads(server.post(json.dumps(body).encode(), "/v1/completions"))
        if reply["usage"]["completion_tokens"] != TOKENS:
            raise RuntimeError(f"berth gave {reply['usage']}")
        return str(reply["choices"][0]["text"])

    with ThreadPoolExecutor(len(prompts)) as pool:
        started = time.monotonic()
        texts = list(pool.map(call, prompts, itertools.cycle(names)))
    return len(prompts) * TOKENS / (time.monotonic() - started), texts


def ask_transformers(model: Any, words: Any, prompts: Prompts) -> tuple[float, list[str]]:
    """One static batch, in this process."""
    ids, started = torch.tensor(prompts), time.monotonic()
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    with torch.inference_mode():
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    rate = output[:, TOKENS:].numel() / (time.monotonic() - started)
    return rate, words.batch_decode(output[:, TOKENS:], skip_special_tokens=True)


def check_agreement(ours: list[str], theirs: list[str]) -> None:
    # A near-tie may part one text from its twin.
    if sum(a != b for a, b in zip(ours, theirs, strict=True)) > len(ours) // 8:
        raise RuntimeError(f"the answers differ:\n{ours}\n{theirs}")


def save_adapters(model: Any, folder: Path) -> Any:
    """Returns the model under the last of them."""
    config = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(copy.deepcopy(model), config)
    for number in range(CALLERS):
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        adapted.save_pretrained(str(folder / str(number)), save_embedding_layers=False)
    return adapted.eval()


def run(folder: Path, rounds: int) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    words = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    adapted, names = save_adapters(model, folder / "adapters"), [str(n) for n in range(CALLERS)]
    source, flag = f"hf://{MODEL}", f"--adapters={folder}/adapters"

    report.heading("SmolLM2-135M, output tokens a second", "transformers")
    with servers.berth_from(source, folder, FIRST_REQUEST, flag) as server:
        ask_transformers(model, words, fresh_prompts(1))
        prompts = fresh_prompts(CALLERS)
        texts = ask_berth(server, prompts, names)[1]
        check_agreement(texts[-1:], ask_transformers(adapted, words, prompts[-1:])[1])
        for callers in (1, CALLERS):
            ours, theirs, with_adapters = [], [], []
            for _ in range(rounds):
                prompts = fresh_prompts(callers)
                ours.append(ask_berth(server, prompts, ["model"]))
                with_adapters.append(ask_berth(server, fresh_prompts(callers), names)[0])
                theirs.append(ask_transformers(model, words, prompts))
                check_agreement(ours[-1][1], theirs[-1][1])
            base, peer = ([rate for rate, _ in side] for side in (ours, theirs))
            report.compare(f"{callers} callers", base, peer, more_is_better=True, target=1)
            report.alone(f"{callers} callers, an adapter each", with_adapters)
            kept = [100 * own / median(base) for own in with_adapters]
            report.alone("  as % of the base rate", kept, at_least=80 if callers > 1 else None)
        report.alone("memory (PSS) with 16 adapters, MB", [server.megabytes()])

    for number in range(CALLERS, LISTED):
        (folder / f"adapters/{number}").symlink_to(names[number % CALLERS])
    added = []
    for _ in range(rounds):
        with servers.berth_from(source, folder, FIRST_REQUEST) as bare:
            without = bare.megabytes()
        with servers.berth_from(source, folder, FIRST_REQUEST, flag) as listing:
            added.append(listing.megabytes() - without)
    report.alone(f"memory added by {LISTED} listed adapters, MB", added, at_most=50)
