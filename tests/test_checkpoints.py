"""Hugging Face checkpoints as they are published, against transformers."""

import copy
import json
import os
import re
import subprocess

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from support import decoders
from support.decoders import assert_agrees, check, complete, generate, greedy, prompt_ids, scored
from support.decoders import text_of as text
from support.server import answer, assert_refused
from tokenizers import normalizers


@pytest.mark.parametrize("kind", [kind for kind in decoders.KINDS if kind != "slow"])
def test_each_family_alone_and_in_a_chunked_batch(berth, tmp_path, kind):
    server = berth.serve(decoders.save(tmp_path / "m", kind), "--max-batch-tokens=19")
    reference = decoders.model(kind)
    check(server, reference, prompt_ids(18))
    # They share a start, so the later ones come from the prefix cache.
    prompts = [prompt_ids(length) for length in (1, 17, 20, 40, 41, 70)]
    choices = complete(server, scored(prompts, echo=False))["choices"]
    for choice, prompt in zip(choices, prompts, strict=True):
        assert_agrees(choice, reference, prompt)
    assert server.metric("batch_requests_sum") > 2 * server.forward_calls()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_in_shards_are_summed_in_fp32(berth, tmp_path, dtype):
    folder = decoders.save(tmp_path / "m")
    (folder / "model.safetensors").unlink()
    half = copy.deepcopy(decoders.model()).to(dtype)
    half.save_pretrained(folder, max_shard_size="30KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    check(berth.serve(folder), reference, prompt_ids(20))


def test_a_half_type_that_is_asked_for(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m"), "--dtype=fp16")
    assert check(server, decoders.model(), prompt_ids(20), tolerance=0.05) > 1e-4


def test_an_older_checkpoint(berth, tmp_path):
    folder = decoders.save(tmp_path / "m", "linear")
    (folder / "model.safetensors").unlink()
    (folder / "generation_config.json").unlink()
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    weights = decoders.model("linear").state_dict()
    weights.update(buffer)
    weights["lm_head.weight"] = weights["lm_head.weight"].T.contiguous().T
    torch.save(weights, folder / "pytorch_model.bin")
    torch.save({}, folder / "optimizer.pt")
    old = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    decoders.edit_json(folder / "config.json", rope_parameters=None, head_dim=None, **old)
    server = berth.serve(folder)
    check(server, decoders.model("linear"), prompt_ids(30))
    assert not server.warnings()


@pytest.mark.parametrize(("kind", "reader"), [("gpt2", "GPT2"), ("qwen2", "Qwen2")])
def test_a_tokenizer_of_vocabulary_and_merges(berth, tmp_path, kind, reader):
    folder = tmp_path / "m"
    decoders.model(kind).save_pretrained(folder)
    decoders.tokenizer().backend_tokenizer.model.save(str(folder))
    added = {"2": {"content": "</s>", "special": True}}
    config = {"added_tokens_decoder": added, "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    words = getattr(transformers, f"{reader}Tokenizer").from_pretrained(folder)
    prompt = "The  quick fox's 2024 cafe\u0301</s>\n\nHow is"
    [choice] = complete(berth.serve(folder), scored(prompt, 1))["choices"]
    assert decoders.ids_of(choice)[:-1] == words.encode(prompt)


def test_padding_and_truncation_in_the_tokenizer_are_not_applied(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    decoders.edit_json(folder / "tokenizer.json", truncation=cut)
    wanted = greedy(decoders.model(), decoders.STORY, 8)
    assert text(generate(berth.serve(folder), decoders.STORY)) == wanted


RICH_TEMPLATE = """
{%- set seen = namespace(count=0) %}
{{- strftime_now('%Y') }}{{ {'b': ['<é>', 1], 'a': none} | tojson }}{{ [1, {}] | tojson(indent=2) }}
{%- for message in messages[::-1] %}
    {%- if message.content.startswith('skip') %}{% continue %}{% endif %}
    {%- set seen.count = seen.count + 1 %}
    {% generation %}
{{ message.content.split('|')[-1].strip().title() }}
    {% endgeneration %}
{%- endfor %}
{{- seen.count }}{% if tools is none and enable_thinking is false %}!{% endif %}
"""


@pytest.mark.parametrize("place", ["own file", "config", "named"])
def test_chat_templates_render_as_in_transformers(berth, tmp_path, place):
    folder = decoders.save(tmp_path / "m")
    (folder / "chat_template.jinja").write_text(RICH_TEMPLATE)
    if place != "own file":
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "tools", "template": ""}, {"name": "default", "template": RICH_TEMPLATE}]
        template = named if place == "named" else RICH_TEMPLATE
        decoders.edit_json(folder / "tokenizer_config.json", chat_template=template)
    messages = [{"role": "user", "content": said} for said in ("a| the fox ", "skip", "dog")]
    options = {"chat_template": RICH_TEMPLATE, "enable_thinking": False, "return_dict": False}
    ids = decoders.tokenizer().apply_chat_template(messages, **options)
    body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    reply = answer(berth.serve(folder).invoke(body | {"temperature": 0, "max_tokens": 8}))
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert reply["choices"][0]["message"]["content"] == greedy(decoders.model(), ids, 8)


def test_a_model_without_a_chat_template(berth, tmp_path):
    (decoders.save(tmp_path / "m") / "chat_template.jinja").unlink()
    reply = berth.serve(tmp_path / "m").invoke({"messages": [{"role": "user", "content": "Hi"}]})
    assert_refused(reply, 400, "no chat template")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["FalconForCausalLM"]}, ["FalconForCausalLM", "Qwen3ForCausalLM"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["weights of score"]),
        ({"quantization_config": {"quant_method": "aqlm"}}, ["aqlm", "made from"]),
        ({"hidden_act": "xielu"}, ["hidden_act", "xielu", "silu"]),
        (decoders.rope("spiral"), ["spiral", "yarn"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"hidden_size": 96}, ["embed_tokens.weight is [384, 48], expected [384, 96]"]),
        ({"num_hidden_layers": 3}, ["layers.2", "missing"]),
        ({"num_key_value_heads": 0}, ["num_key_value_heads"]),
        ({"vocab_size": "many"}, ["config.json", "vocab_size"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(berth, tmp_path, changes, words):
    decoders.edit_json(decoders.save(tmp_path / "m") / "config.json", **changes)
    message = berth.fails(tmp_path / "m")
    assert all(word in message for word in words), message


def test_damaged_and_missing_files(berth, tmp_path):
    weights = decoders.save(tmp_path / "m") / "model.safetensors"
    (tmp_path / "m/tokenizer.json").rename(tmp_path / "tokenizer.json")
    assert "tokenizer.json" in berth.fails(tmp_path / "m")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors: it is damaged" in berth.fails(tmp_path / "m")
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in berth.fails(tmp_path / "m")


def test_weights_that_are_not_numbers_never_become_ready(berth, tmp_path):
    path = decoders.save(tmp_path / "m") / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    weights["model.norm.weight"][0] = torch.nan
    safetensors.torch.save_file(weights, path)
    assert "not finite" in berth.fails(tmp_path / "m")


def save_with(folder, name, tensor):
    path = decoders.save(folder) / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes()) | {name: tensor}
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("model.layers.0.self_attn.q_proj.bias", 48),
        ("model.layers.1.self_attn.q_norm.weight", 8),
        ("model.mystery.weight", 3),
        ("lm_head.bias", decoders.VOCABULARY),
    ],
)
def test_an_unused_tensor_in_the_body_is_refused_by_name(berth, tmp_path, name, size):
    """The model was trained with it, so every answer without it would be wrong."""
    message = berth.fails(save_with(tmp_path / "m", name, torch.ones(size)))
    assert name.removeprefix("model.") in message, message


@pytest.mark.parametrize(
    ("name", "tensor", "is_named"),
    [
        ("model.rotary_emb.inv_freq", torch.ones(4), False),
        ("model.layers.1.self_attn.rotary_emb.inv_freq", torch.ones(4), False),
        ("v_head.summary.weight", torch.ones(1, 48), True),
        ("score.weight", torch.ones(2, 48), True),
    ],
)
def test_old_buffers_and_other_heads_change_no_answer(berth, tmp_path, name, tensor, is_named):
    server = berth.serve(folder := save_with(tmp_path / "m", name, tensor))
    check(server, transformers.AutoModelForCausalLM.from_pretrained(folder), prompt_ids(20))
    assert [name in each["message"] for each in server.warnings()] == [True] * is_named


def test_an_unused_bias_of_zeros_changes_no_answer(berth, tmp_path):
    folder = save_with(tmp_path / "m", "model.layers.0.self_attn.q_proj.bias", torch.zeros(48))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    check(berth.serve(folder), reference, prompt_ids(20))


def test_layers_past_the_last_are_left_out_with_a_warning(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    decoders.edit_json(folder / "config.json", num_hidden_layers=1)
    server = berth.serve(folder)
    check(server, transformers.AutoModelForCausalLM.from_pretrained(folder), prompt_ids(20))
    [warning] = server.warnings()
    assert "layers.1." in warning["message"]


def test_a_model_that_will_not_fit(berth, tmp_path):
    message = berth.fails(decoders.save(tmp_path / "m"), "--memory-limit=100MB")
    assert re.search(r"cpu has 100MB.*needs 160\.\dMB", message), message
    assert "--dtype bf16" in message and "--memory-limit" in message
    message = berth.fails(tmp_path / "m", "--kv-cache-size=16KB", "--max-model-len=500")
    assert "500 tokens need a KV cache of 128KB, and it has 16KB" in message


def test_the_advice_for_a_small_cache_works(berth, tmp_path):
    flags = decoders.save(tmp_path / "m", "gemma3 defaults"), "--max-model-len=490"
    message = berth.fails(*flags, "--kv-cache-size=4MB")
    assert "lower --max-batch-tokens" in message
    berth.serve(*flags, "--kv-cache-size=" + re.search(r"cache of ([\d.]+MB)", message)[1])
    message = berth.fails(*flags, "--kv-cache-size=1KB")
    assert "raise --kv-cache-size" in message and "lower" not in message


def test_a_prompt_that_is_too_long_names_the_flag_that_limits_it(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    for flag, value in ("--kv-cache-size", "16KB"), ("--max-model-len", "64"):
        server = berth.serve(folder, f"{flag}={value}")
        reply = server.post("/v1/completions", json={"prompt": prompt_ids(70)})
        assert_refused(reply, 400, "holds 64", flag)


def test_check_prints_a_line_that_works(berth, tmp_path):
    decoders.save_adapter(decoders.save(tmp_path / "m") / "adapters/support")
    server = berth.serve(tmp_path / "m")
    report = berth.check(tmp_path / "m", f"--http-port={server.address.split(':')[1]}")
    for fact in ("LlamaForCausalLM", "adapters  support", "KV cache", "lmi format", "15m"):
        assert fact in report
    [command] = re.findall(r"^ +(curl .*/v1/chat/completions.*)$", report, re.M)
    reply = subprocess.run(command, shell=True, capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["content"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.release),
    ],
)
def test_a_real_model_from_the_hub(berth, tmp_path, name):
    words = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapted = decoders.save_adapter(tmp_path / "a", reference, r=8, lora_alpha=2)
    network = {key: value for key, value in os.environ.items() if re.search("SSL|PROXY|^HF_", key)}
    server = berth.serve(f"hf://{name}", f"--adapter=a={tmp_path}/a", env=network)
    prompts = ["How is the weather", "def fibonacci(n):", "日本の首都は", decoders.STORY * 4]

    replies = server.invoke({"inputs": prompts * 2, "adapters": [""] * 4 + ["a"] * 4})
    models = [reference] * 4 + [adapted] * 4
    for reply, prompt, model in zip(answer(replies), prompts * 2, models, strict=True):
        assert reply["generated_text"] == greedy(model, prompt, 30, words)
    assert answer(replies)[:4] != answer(replies)[4:]
    for model, fields in ((reference, {"model": name}), (adapted, {"model": "a"})):
        print("largest error", check(server, model, words.encode(prompts[3]), **fields))
    if words.chat_template:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        ids = words.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        [choice] = answer(server.invoke({"messages": messages, "temperature": 0}))["choices"]
        assert choice["message"]["content"] == greedy(reference, ids, 200, words)
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_llama_2_tokenizer_marks_spaces_as_transformers_does(berth, tmp_path, options):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    raw.normalizer = normalizers.Sequence(steps)
    raw.add_special_tokens(pieces[:3])
    decoders.model().save_pretrained(folder := tmp_path / "m")
    raw.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", **options}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    words, server = transformers.AutoTokenizer.from_pretrained(folder), berth.serve(folder)
    for prompt in ("a b</s>a é", " a<s> b"):
        [choice] = complete(server, scored(prompt, 1))["choices"]
        assert decoders.ids_of(choice)[:-1] == words.encode(prompt)
