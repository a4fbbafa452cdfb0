"""What the kernels must do, on a GPU or on a CPU that stands in. `serve` starts a server on one."""

import functools

from support import decoders, encoders
from support.decoders import assert_agrees, complete, ids_of, prompt_ids, scored
from support.server import answer, together

TOLERANCES = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.5}


def check_generation(serve, folder, kind, dtype, *flags):
    table, inner = ("wte", "mlp") if kind == "gpt2" else ("embed_tokens", "self_attn")
    variants = {
        "plain": {"r": 19},
        "dora": {"use_dora": True, "bias": "lora_only"},
        "ends": {"target_modules": [table, "lm_head"]},
        "grown": {"resize": 401, "modules_to_save": [table, "lm_head"]},
        # The kernels cannot apply this one, so its steps take the plain pass.
        "saved": {"target_modules": [table], "modules_to_save": [inner]},
    }
    references = {"": decoders.model(kind)}
    decoders.save(folder, kind)
    for seed, (name, config) in enumerate(variants.items(), 1):
        references[name] = decoders.save_adapter(folder / "adapters" / name, kind, seed, **config)
    server = serve(folder, f"--dtype={dtype}", "--max-batch-tokens=33", *flags)
    assert not server.warnings("serving without")

    for seed, names in enumerate(
        [[""], ["", "plain", "dora", "plain", "ends", "grown"], ["saved", "dora"]]
    ):
        # Phi's sequences would start again if they crossed 32 tokens.
        lengths = [3, 40, 33, 9, 70, 1][: len(names)]
        prompts = [prompt_ids(length, 10 * seed + at) for at, length in enumerate(lengths)]
        choices = complete(server, scored(prompts, 14, adapters=names))["choices"]
        for choice, name, prompt in zip(choices, names, prompts, strict=True):
            assert_agrees(choice, references[name], prompt, 14, TOLERANCES[dtype])


def check_sampling(berth, serve, folder, *flags):
    """A seed gives the same tokens on every device. Other tests hold the CPU's to PyTorch."""
    settings = [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 9},
        {"temperature": 0.8, "top_p": 0.7, "min_p": 0.02},
        {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {"7": 4.0}},
        {"temperature": 0.3, "presence_penalty": 1.0, "frequency_penalty": 0.5},
        {"temperature": 0, "ignore_eos": False, "min_tokens": 5, "logit_bias": {"2": 100}},
    ]
    bodies = [
        scored(prompt_ids(6, seed), 24, seed=seed, **own) for seed, own in enumerate(settings)
    ]

    def tokens(server):
        replies = together([functools.partial(complete, server, body) for body in bodies])
        return [ids_of(reply["choices"][0]) for reply in replies]

    decoders.save(folder)
    server = serve(folder, *flags)
    assert not server.warnings("serving without")
    assert tokens(server) == tokens(berth.serve(folder))


def check_preemption(serve, folder):
    """Each sequence also passes the length at which its rope changes."""
    server = serve(decoders.save(folder, "dynamic"), "--kv-cache-size=32KiB", "--max-model-len=96")
    prompts = [prompt_ids(10 + seed, seed) for seed in range(5)]
    choices = complete(server, scored(prompts, 40))["choices"]
    for choice, prompt in zip(choices, prompts, strict=True):
        assert_agrees(choice, decoders.model("dynamic"), prompt, 40)
    assert server.metric("preemptions_total") > 0 and not server.warnings("serving without")


def check_windows(serve, folder):
    """If all three layers kept every token, this cache would hold 208."""
    server = serve(
        decoders.save(folder, "gemma3"), "--kv-cache-size=120KiB", "--max-batch-tokens=16"
    )
    prompts = [prompt_ids(length, length) for length in (40, 200, 400)]
    choices = complete(server, scored(prompts, 40))["choices"]
    for choice, prompt in zip(choices, prompts, strict=True):
        assert_agrees(choice, decoders.model("gemma3"), prompt, 40)
    for cached in 0, 384:
        reply = complete(server, scored(prompt := prompt_ids(390, 1), 3, echo=False))
        assert_agrees(reply["choices"][0], decoders.model("gemma3"), prompt, 3)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    assert not server.warnings()


def check_encoder(serve, folder, family, *flags, copies=80, tolerance=encoders.TOLERANCE):
    """That many copies make a pass that the next one overlaps."""
    base = encoders.model(family)
    encoders.save(folder, base)
    merged = encoders.save_adapter(folder / "adapters/a", base, "text-classification")
    server = serve(folder, *flags)
    assert not server.warnings("serving without")
    for adapter, reference in [(None, base), ("a", merged)]:
        wanted = encoders.pipeline("text-classification", reference)(encoders.TEXTS)
        actual = answer(encoders.ask(server, encoders.TEXTS * copies, adapter))
        encoders.assert_same(actual, wanted * copies, tolerance)
