"""Tensor parallelism against one shard and against transformers, on any devices."""

from support import decoders
from support.decoders import assert_agrees, complete_together, ids_of, prompt_ids, scored

KINDS = ["eight heads", "qwen3 eight heads", "gpt2"]


def variants(kind):
    table, inner = ("wte", "mlp") if kind == "gpt2" else ("embed_tokens", "self_attn")
    return {
        "plain": {},
        "dora": {"use_dora": True, "bias": "lora_only"},
        "biases": {"lora_bias": True, "bias": "all"},
        "ends": {"target_modules": [table, "lm_head"], "use_dora": True},
        "grown": {"resize": 400, "modules_to_save": [table, "lm_head"]},
        "saved": {"target_modules": [table], "modules_to_save": [inner]},
    }


def assert_shards_agree(berth, folder, kind, layouts, env=None):
    """Each layout is a list of devices, one for each shard."""
    references = {"": decoders.model(kind)}
    decoders.save(folder, kind)
    for seed, (name, config) in enumerate(variants(kind).items(), 1):
        references[name] = decoders.save_adapter(folder / "adapters" / name, kind, seed, **config)
    prompts = [prompt_ids(5 + 7 * seed, seed) for seed in range(len(references))]
    body, texts = scored(prompts, 20, adapters=list(references)), []
    for devices in layouts:
        flags = [f"--devices={','.join(devices)}", f"--tensor-parallel={len(devices)}"]
        server = berth.serve(folder, *flags, "--dtype=fp32", "--max-batch-tokens=33", env=env)
        choices = complete_together(server, body)["choices"]
        for case in zip(choices, references.values(), prompts, strict=True):
            assert_agrees(*case, 20)
        texts.append([ids_of(choice) for choice in choices])
    assert all(own == texts[0] for own in texts)
