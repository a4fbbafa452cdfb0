"""PEFT's arithmetic, against PEFT."""

import json
import os
import pickle
import zipfile
from functools import partial

import pytest
import safetensors.torch
import torch
from support import decoders, models
from support.decoders import (
    assert_agrees,
    check,
    edit_json,
    generate,
    greedy,
    prompt_ids,
    save_adapter,
    scored,
)
from support.decoders import text_of as text
from support.server import answer, assert_refused, together

PROMPT = "How is the weather"
ENDS = ["embed_tokens", "lm_head"]
WITH_TABLES = {"saving": {"save_embedding_layers": True}}

LLAMA = {
    "plain": {},
    "few": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
    "rslora": {"use_rslora": True, "r": 6, "lora_alpha": 3},
    "patterns": {
        "rank_pattern": {"layers.1.self_attn.q_proj": 2, "q_proj": 7, r"layers\.0\..*_proj": 3},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1, "v_proj": 20, "proj": 99},
    },
    "dora": {"use_dora": True},
    "lora_bias": {"lora_bias": True},
    "ends": {"target_modules": ENDS},
    "ends and tables": {"target_modules": ENDS, **WITH_TABLES},
    "dora ends": {"target_modules": ENDS, "use_dora": True},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved both": {"modules_to_save": ENDS, **WITH_TABLES},
    "saved layers": {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm", "mlp"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": prompt_ids(3)},
    "grown": {"resize": 400},
    "grown and saved": {"resize": 400, "modules_to_save": ENDS},
    "grown tokens": {"resize": 400, "trainable_token_indices": [390, *prompt_ids(2)]},
    "shrunk": {"resize": 378},
    "pickled": {"saving": {"safe_serialization": False}},
}
VARIANTS = {
    "llama": LLAMA,
    "tied": LLAMA
    | {
        "tied lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        "tied copy": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    },
    "biased": {
        "all": {"bias": "all", "target_modules": ["q_proj"]},
        "own": {"bias": "lora_only"},
        "dora": {"bias": "lora_only", "use_dora": True},
        "both": {"bias": "lora_only", "lora_bias": True},
    },
    "mistral": {"plain": {}},
    "qwen2": {"plain": {}, "dora": {"use_dora": True}},
    "qwen3": {"plain": {}, "norms": {"modules_to_save": ["q_norm", "k_norm"]}},
    "gpt2": {
        "plain": {},
        "dora": {"use_dora": True},
        "biases": {"bias": "all", "target_modules": ["c_attn"]},
        "tables": {"target_modules": ["wte", "wpe", "lm_head"]},
        "saved": {"target_modules": ["c_attn"], "modules_to_save": ["ln_1", "c_fc", "wpe"]},
    },
}


@pytest.mark.parametrize("kind", VARIANTS)
def test_every_variant_alone_and_in_one_batch(berth, tmp_path, kind):
    folder, references = decoders.save(tmp_path / "m", kind), {"": decoders.model(kind)}
    for seed, (name, config) in enumerate(VARIANTS[kind].items(), 1):
        references[name] = save_adapter(folder / "adapters" / name, kind, seed, **config)
    server, prompt = berth.serve(folder), prompt_ids(9)
    base = decoders.logprobs(references[""], prompt, [0])[:, :300]
    for name, reference in references.items():
        print(name)
        check(server, reference, prompt, model=name)
        own = decoders.logprobs(reference, prompt, [0])[:, :300]
        assert not name or (own - base).abs().max() > 0.1

    before = server.metric("batch_adapters_sum") - server.metric("batch_adapters_count")
    assert before == 0
    body = scored([prompt] * len(references), 40, adapters=list(references))
    choices = decoders.complete_together(server, body)["choices"]
    for choice, (name, reference) in zip(choices, references.items(), strict=True):
        print("together", name)
        assert_agrees(choice, reference, prompt, 40)


def test_an_adapter_brings_its_own_tokens_and_chat_template(berth, tmp_path):
    adapted = save_adapter(tmp_path / "a", resize=400, modules_to_save=ENDS)
    words = decoders.tokenizer.__wrapped__()
    words.add_tokens([f"<new{number}>" for number in range(400 - len(words))])
    words.chat_template = "{% for message in messages %}<new20>{{ message.content }}{% endfor %}"
    words.save_pretrained(tmp_path / "a")
    server = berth.serve(decoders.save(tmp_path / "m"), f"--adapter=a={tmp_path}/a")

    messages = [{"role": "user", "content": "the fox"}]
    ids = words.apply_chat_template(messages, return_dict=False)
    assert ids[0] >= decoders.VOCABULARY
    reply = server.invoke({"messages": messages, "model": "a", "temperature": 0, "max_tokens": 30})
    assert answer(reply)["choices"][0]["message"]["content"] == greedy(adapted, ids, 30, words)
    assert_refused(server.post("/v1/completions", json={"prompt": ids}), 400, "384 tokens")


def rewrite(folder, change):
    path = folder / "adapter_model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(path.read_bytes())), path)


def test_tensors_decide_and_not_the_recorded_base(berth, tmp_path):
    adapted = save_adapter(tmp_path / "a")
    rewrite(
        tmp_path / "a",
        lambda all: {key.replace(".model.model.", ".model."): all[key] for key in all},
    )
    config = tmp_path / "a/adapter_config.json"
    edit_json(config, base_model_name_or_path="unsloth/llama-bnb-4bit", a_new_field=3)
    server = berth.serve(decoders.save(tmp_path / "m"), f"--adapter=a={tmp_path}/a")
    check(server, adapted, prompt_ids(9), model="a")


LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda all: {key.replace("self_attn", "attn"): all[key] for key in all}, "attn.k_proj"),
        (lambda all: all | {"base_model.model.score.weight": torch.ones(2, 48)}, "score.weight"),
        (lambda all: all | {f"{LAYER}.lora_E": torch.ones(4)}, "q_proj.lora_E"),
        (lambda all: all | {f"{LAYER}.lora_magnitude_vector": torch.ones(48)}, "magnitude"),
        (
            lambda all: all | {f"{LAYER}.lora_A.weight": torch.ones(4, 4096)},
            "q_proj.lora_A.weight is [4, 4096], expected [4, 48]",
        ),
        (lambda all: {key: all[key] for key in all if "lora_B" not in key}, "only one of"),
        (lambda all: {}, "no tensors"),
        (lambda all: {key: all[key] * torch.nan for key in all}, "not finite"),
    ],
)
def test_every_tensor_is_applied_or_the_adapter_is_refused(berth, tmp_path, change, words):
    save_adapter(tmp_path / "a")
    rewrite(tmp_path / "a", change)
    message = berth.fails(decoders.save(tmp_path / "m"), f"--adapter=support={tmp_path}/a")
    assert 'adapter "support"' in message and words in message, message


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 1], [0, 2]]},
        {"alora_invocation_tokens": [5]},
        {"rank_pattern": {"(": 2}},
        {"modules_to_save": ["lm_head"]},
    ],
)
def test_other_arithmetic_is_refused_by_name(berth, tmp_path, changes):
    save_adapter(decoders.save(tmp_path / "m") / "adapters/a")
    edit_json(tmp_path / "m/adapters/a/adapter_config.json", **changes)
    assert next(iter(changes)) in berth.fails(tmp_path / "m")


def test_a_pickle_runs_no_code(berth, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save_adapter(folder := decoders.save(tmp_path / "m") / "adapters/a")
    (folder / "adapter_model.safetensors").unlink()
    with zipfile.ZipFile(folder / "adapter_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"x": MakesAFolder()}, protocol=2))
    assert "posix.mkdir" in berth.fails(tmp_path / "m")
    assert not (tmp_path / "made").exists()


def test_an_adapter_as_the_model_is_served_on_its_base(berth, tmp_path):
    wanted = greedy(save_adapter(tmp_path / "a"), PROMPT, 8)
    base, config = decoders.save(tmp_path / "base"), tmp_path / "a/adapter_config.json"
    for recorded in (str(base), "base"):
        edit_json(config, base_model_name_or_path=recorded)
        assert text(generate(berth.serve(tmp_path / "a"))) == wanted
    edit_json(config, base_model_name_or_path="/gone/path")
    message = berth.fails(tmp_path / "a")
    assert "/gone/path" in message and "--adapter" in message
    server = berth.serve(tmp_path / "a", env={"HF_MODEL_ID": base})
    assert text(generate(server)) == wanted
    assert text(generate(server, adapter="")) == greedy(decoders.model(), PROMPT, 8)


def test_every_way_of_naming_an_adapter(berth, tmp_path):
    wanted = greedy(save_adapter(tmp_path / "m/adapters/a"), PROMPT, 30)
    save_adapter(tmp_path / "m/adapters/b", seed=2)
    server, body = berth.serve(decoders.save(tmp_path / "m")), {"inputs": PROMPT}
    header = {"X-Amzn-SageMaker-Adapter-Identifier": "a"}
    v2 = {"text_input": PROMPT, "parameters": {"max_tokens": 30}}
    calls = [
        partial(server.invoke, body, headers=header),
        partial(server.invoke, body, params={"adapter": "a"}),
        partial(server.invoke, body | {"adapters": "a"}, headers=header),
        partial(server.invoke, body | {"adapters": ["a"]}),
        partial(server.invoke, body | {"model": "a"}),
        partial(server.invoke, body, headers={"X-Amzn-SageMaker-Target-Model": "a"}),
        partial(server.post, "/predictions/a", json=body),
        partial(server.post, "/v2/models/a/generate", json=v2),
        partial(server.post, "/v2/models/model/generate", json=v2 | {"adapter": "a"}),
    ]
    for reply in together(calls):
        assert reply.headers["Berth-Adapter"] == "a" and wanted in answer(reply).values()
    base = server.invoke(body | {"adapters": ""})
    assert "Berth-Adapter" not in base.headers and text(base) != wanted

    assert_refused(server.invoke(body | {"adapters": "b"}, headers=header), 400, '"a"', '"b"')
    assert_refused(server.invoke(body | {"adapters": ["a", "b"]}), 400, "2 names for 1")
    mixed = {"inputs": [PROMPT] * 2, "adapters": ["a", ""]}
    assert_refused(server.invoke(mixed, headers=header), 400, '"a"')
    for mistyped in ({"adapters": "aa"}, {"model": "aa"}, {"adapters": "../adapters/a"}):
        assert_refused(server.invoke(body | mistyped), 404, json.dumps(*mistyped.values()))


def test_a_torchscript_model_takes_no_adapter(berth, tmp_path):
    save_adapter(tmp_path / "a")
    message = berth.fails(models.save("lin", tmp_path / "m"), f"--adapter=a={tmp_path}/a")
    assert "TorchScript" in message


def test_adapters_that_are_stacked_as_on_a_gpu(berth, tmp_path):
    folder, references = decoders.save(tmp_path / "m"), {"": decoders.model()}
    for seed, name in enumerate(["plain", "few", "patterns", "dora", "ends", "grown"], 1):
        references[name] = save_adapter(folder / "adapters" / name, seed=seed, **LLAMA[name])
    server, prompt = berth.serve(folder, "--dtype=fp16"), prompt_ids(9)
    body = scored([prompt] * len(references), 40, adapters=list(references))
    choices = decoders.complete_together(server, body, more_than=3)["choices"]
    for choice, model in zip(choices, references.values(), strict=True):
        # FP16 has three digits, and any two of these adapters differ by whole units.
        assert_agrees(choice, model, prompt, 40, tolerance=0.1)
