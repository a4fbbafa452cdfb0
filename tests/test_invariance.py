"""On a CPU, an answer has the same bits whatever shares its batch, and with or without drafts."""

import pytest
from support import decoders, encoders
from support.decoders import complete, prompt_ids, scored
from support.encoders import TEXTS, ask
from support.server import answer

PRECISIONS = [f"--dtype={kind}" for kind in ("fp32", "bf16", "fp16")] + [
    f"--quantize={kind}" for kind in ("int8", "w8a8", "int4")
]
ADAPTERS = {
    "plain": {"r": 40},
    "dora": {"use_dora": True},
    "tables": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "grown": {"resize": 400},
}
ALONE = ["--speculation=off", "--prefix-cache-size=off", "--threads=1"]
DRAFTED, ACCEPTED = "draft_tokens_total", "accepted_draft_tokens_total"
# With so few to choose from, a text repeats itself, though not always in the same way.
FEW_TOKENS = dict.fromkeys(["11", "12", "13"], 100)


def told(choice):
    return choice["text"], choice["logprobs"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_generator(berth, tmp_path, precision):
    folder = decoders.save(tmp_path / "m", "slow")
    for name, config in ADAPTERS.items():
        decoders.save_adapter(folder / "adapters" / name, "slow", **config)
    names = ["", *ADAPTERS, ""]
    prompts = [prompt_ids(length, length) for length in (1, 70, 17, 33, 5, 290)]
    alone = berth.serve(folder, precision, *ALONE)
    wanted = [
        told(complete(alone, scored([prompt], adapters=[name]))["choices"][0])
        for prompt, name in zip(prompts, names, strict=True)
    ]
    # The prompts are cut into chunks, and give way to one another in a small cache.
    crowded = berth.serve(folder, precision, "--max-batch-tokens=61", "--kv-cache-size=1MB")
    reply = complete(crowded, scored(prompts, adapters=names))
    assert list(map(told, reply["choices"])) == wanted
    reply = complete(crowded, scored(prompts[-1], echo=False))
    assert (
        reply["choices"][0]["logprobs"]["token_logprobs"] == wanted[-1][1]["token_logprobs"][-12:]
    )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("family", "task"), [("bert", "text-classification"), ("modernbert", "feature-extraction")]
)
def test_an_encoder(berth, tmp_path, precision, family, task):
    base = encoders.model(family, task)
    folder = encoders.save(tmp_path / "m", base)
    encoders.save_adapter(folder / "adapters/a", base, task, use_dora=True)
    server = berth.serve(folder, precision)
    for adapter in None, "a":
        alone = [answer(ask(server, [text], adapter))[0] for text in TEXTS]
        assert answer(ask(server, TEXTS * 9, adapter)) == alone * 9


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3", "dynamic", "phi3 longrope"])
def test_speculation_changes_no_answer(berth, tmp_path, kind):
    folder = decoders.save(tmp_path / "m", kind)
    decoders.save_adapter(folder / "adapters/a", kind, fan_in_fan_out=kind == "gpt2")
    plain, guessing = berth.serve(folder, *ALONE), berth.serve(folder)
    for seed, fields in enumerate(
        [
            {},
            {"model": "a"},
            {"temperature": 0.7},
            {"temperature": 1, "n": 3, "top_k": 2},
            {"temperature": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1.001},
            {"temperature": 1, "stop_token_ids": [13], "min_tokens": 37},
        ]
    ):
        body = scored([11, 12, 13] * 5, 70 + seed, logit_bias=FEW_TOKENS, seed=seed, **fields)
        reply, wanted = (complete(server, body) for server in (guessing, plain))
        assert (reply["choices"], reply["usage"]) == (wanted["choices"], wanted["usage"])
    assert guessing.metric(DRAFTED) > guessing.metric(ACCEPTED) > 20
    assert plain.metric(DRAFTED) == 0


def test_the_prefix_cache_holds_no_wrong_guess(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m"))
    body = scored([11, 12, 13] * 5, 90, logit_bias=FEW_TOKENS, temperature=1, seed=0)
    text = decoders.ids_of(complete(server, body)["choices"][0])
    reply = complete(server, scored(text, echo=False))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    decoders.assert_agrees(reply["choices"][0], decoders.model(), text)
