"""Each newer family with adapters, shards, a small cache, fewer bits and a GPU's path."""

import copy
import re

import peft
import pytest
import torch
import transformers
from support import decoders, encoders
from support.decoders import NEWER_KINDS, assert_agrees, complete, prompt_ids, scored
from support.server import answer

SHARDS = ["--devices=cpu,cpu", "--tensor-parallel=2"]
UNSHARDED = {
    "gemma4 small": "embeddings for each layer",
    "olmo2": "one norm over all its heads",
    "olmo3": "one norm over all its heads",
}


def linear_layers(model):
    layers = model.named_modules()
    names = {name.split(".")[-1] for name, layer in layers if isinstance(layer, torch.nn.Linear)}
    return sorted(names - {"lm_head"})


def stacked_weights(model):
    """The experts' and their routers', which are not in linear layers."""
    endings = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "router.weight"]
    names = [name for name, _ in model.named_parameters()]
    return [ending for ending in endings if any(name.endswith(ending) for name in names)]


def with_adapters(folder, kind):
    """Saves the model and its adapters, and returns the reference for each name."""
    base = decoders.model(kind)
    configs = {"plain": {}, "dora": {"use_dora": True}}
    targets = linear_layers(base)
    if stacked := stacked_weights(base):
        # PEFT would take this model's plain MLPs for its experts.
        targets = ["q_proj", "o_proj"] if kind == "qwen3 some experts" else targets
        patterns = {"rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {stacked[-1]: 5}}
        configs["experts"] = {"target_parameters": stacked, **patterns}
    decoders.save(folder, kind)
    return {"": base} | {
        name: decoders.save_adapter(
            folder / "adapters" / name, base, seed, target_modules=targets, **config
        )
        for seed, (name, config) in enumerate(configs.items(), 1)
    }


def check_together(server, references, count=12, tolerance=decoders.TOLERANCE):
    names = [*references, ""]
    prompts = [prompt_ids(length, length) for length in (45, 3, 20, 33, 27)[: len(names)]]
    choices = complete(server, scored(prompts, count, adapters=names))["choices"]
    for choice, name, prompt in zip(choices, names, prompts, strict=True):
        assert_agrees(choice, references[name], prompt, count, tolerance)


@pytest.mark.parametrize("kind", NEWER_KINDS)
def test_adapters_in_one_batch_on_one_device_and_two(berth, tmp_path, kind):
    references = with_adapters(folder := tmp_path / "m", kind)
    server = berth.serve(folder, "--max-batch-tokens=29")
    check_together(server, references)
    assert not server.warnings()
    if kind in UNSHARDED:
        assert UNSHARDED[kind] in berth.fails(folder, *SHARDS)
    else:
        check_together(berth.serve(folder, *SHARDS), references)


@pytest.mark.emulated
@pytest.mark.parametrize("kind", NEWER_KINDS)
def test_the_path_of_a_gpu(berth, tmp_path, kind):
    references = with_adapters(folder := tmp_path / "m", kind)
    flags = ["--gpu-kernels=emulated", "--max-batch-size=4", "--max-batch-tokens=29"]
    check_together(berth.serve(folder, *flags, env=decoders.COMPILER), references)


@pytest.mark.parametrize("kind", NEWER_KINDS)
def test_sequences_that_give_way_to_one_another(berth, tmp_path, kind):
    folder = decoders.save(tmp_path / "m", kind)
    flags = ["--max-model-len=96", "--max-batch-tokens=24"]
    # Just what one sequence needs. A recurrent model's states take half, and must serve two.
    least = re.search(r"KV cache of (\S+),", berth.fails(folder, *flags, "--kv-cache-size=1KB"))[1]
    is_recurrent = kind.startswith("qwen3.5")
    size = "144KiB" if is_recurrent else least
    server = berth.serve(folder, *flags[is_recurrent:], f"--kv-cache-size={size}")
    prompts = [prompt_ids(10 + seed + 110 * is_recurrent, seed) for seed in range(3)]
    choices = complete(server, scored(prompts, 70))["choices"]
    for choice, prompt in zip(choices, prompts, strict=True):
        assert_agrees(choice, decoders.model(kind), prompt, 70)
    assert server.metric("preemptions_total") > 0


@pytest.mark.parametrize("kind", NEWER_KINDS)
def test_the_same_bits_alone_and_crowded_in_8_bits(berth, tmp_path, kind):
    folder = decoders.save(tmp_path / "m", kind)
    # With so few tokens to choose from, a text repeats itself, and so is drafted.
    few = {"logit_bias": dict.fromkeys(["11", "12"], 100)}
    prompts = [prompt_ids(length, length) for length in (70, 2, 33)]
    alone = berth.serve(folder, "--quantize=int8", "--speculation=off", "--prefix-cache-size=off")
    wanted = [complete(alone, scored(prompt, 30, **few))["choices"][0] for prompt in prompts]
    crowded = berth.serve(folder, "--quantize=int8", "--max-batch-tokens=21")
    choices = complete(crowded, scored(prompts, 30, **few))["choices"]
    assert [choice["logprobs"] for choice in choices] == [each["logprobs"] for each in wanted]
    assert crowded.metric("accepted_draft_tokens_total") > 0
    [choice] = complete(crowded, scored(prompts[0], 1))["choices"]
    exact = decoders.logprobs(decoders.model(kind), prompts[0], [0])[range(69), prompts[0][1:]]
    errors = torch.tensor(choice["logprobs"]["token_logprobs"][1:70]) - exact
    assert errors.abs().median() < 0.1


@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3.5 experts"])
def test_a_recurrent_state_comes_from_the_prefix_cache(berth, tmp_path, kind):
    server = berth.serve(decoders.save(tmp_path / "m", kind))
    start = prompt_ids(40)
    # The second prompt to share a start leaves a state where the two part.
    for seed, cached in [(1, 0), (1, 64), (2, 0), (3, 32)]:
        prompt = start + prompt_ids(30, seed)
        reply = complete(server, scored(prompt, echo=False))
        assert_agrees(reply["choices"][0], decoders.model(kind), prompt)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


def test_a_cache_with_no_room_for_a_recurrent_state(berth, tmp_path):
    error = berth.fails(decoders.save(tmp_path / "m", "qwen3.5"), "--kv-cache-size=40KB")
    assert "recurrent state needs" in error and "--kv-cache-size" in error


@pytest.mark.parametrize("kind", ["mixtral", "qwen3 experts", "granite experts"])
def test_experts_under_the_names_that_transformers_keeps_in_memory(berth, tmp_path, kind):
    folder = decoders.save(tmp_path / "m", kind, save_original_format=False)
    decoders.check(berth.serve(folder), decoders.model(kind), prompt_ids(20))


def test_an_adapter_on_experts_from_an_older_peft_is_refused(berth, tmp_path):
    folder = decoders.save(tmp_path / "m", "mixtral")
    config = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    decoders.save_adapter(folder / "adapters/a", "mixtral", **config)
    decoders.edit_json(folder / "adapters/a/adapter_config.json", peft_version="0.18.1")
    assert "before 0.19" in berth.fails(folder)


SIGHT = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
QWEN_SIGHT = {"hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "depth": 1}
MULTIMODAL = {
    "gemma3": ("gemma3", SIGHT),
    "gemma4": ("gemma4 small", SIGHT | {"num_key_value_heads": 2}),
    "mistral3": ("ministral3", SIGHT | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3.5", QWEN_SIGHT),
    "qwen3_5_moe": ("qwen3.5 experts", QWEN_SIGHT),
}


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_and_its_adapter_are_served_for_text(berth, tmp_path, family):
    kind, sight = MULTIMODAL[family]
    text = copy.deepcopy(decoders.model(kind).config)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=sight, tie_word_embeddings=text.tie_word_embeddings
    )
    config._experts_implementation = "eager"
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    decoders.shake(whole.parameters(), 1)
    whole.save_pretrained(folder := tmp_path / "m")
    decoders.tokenizer().save_pretrained(folder)
    layers = whole.named_modules()
    targets = [name for name, layer in layers if isinstance(layer, torch.nn.Linear)]
    adapted = decoders.save_adapter(folder / "adapters/a", whole, target_modules=targets[:-1])
    server = berth.serve(folder)
    check_together(server, {"": whole, "a": adapted})
    assert server.warnings("text never passes through")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen3.5", "mixtral"])
def test_a_decoder_classifies_by_its_last_token_that_is_not_padding(berth, tmp_path, kind):
    config = copy.deepcopy(decoders.model(kind).config)
    config.update({"num_labels": 3, "pad_token_id": 2})
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    decoders.shake(model.parameters(), 1)
    model.save_pretrained(folder := tmp_path / "m")
    decoders.tokenizer().save_pretrained(folder)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["c_attn", "v_proj"])
    adapted = peft.get_peft_model(copy.deepcopy(model), lora)
    decoders.shake((each for each in adapted.parameters() if each.requires_grad), 2)
    adapted.save_pretrained(folder / "adapters/a", save_embedding_layers=False)

    server = berth.serve(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["How", decoders.STORY, "the lazy dog</s></s>"]
    options = {"top_k": None, "function_to_apply": "none"}
    for name, reference in [(None, model), ("a", adapted.merge_and_unload())]:
        classify = transformers.pipeline("text-classification", reference, tokenizer=words)
        actual = answer(encoders.ask(server, texts, name, **options))
        encoders.assert_same(actual, classify(texts, **options))
