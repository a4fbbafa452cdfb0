"""A quantised checkpoint answers as the floats that it stands for do in transformers and PEFT."""

import copy
import json
import re

import pytest
import safetensors.torch
import torch
import transformers
from support import decoders, quantised
from support.decoders import assert_agrees, check, complete, prompt_ids, scored
from support.quantised import FORMATS

EMULATED = ["--gpu-kernels=emulated", "--max-batch-size=4"]


def with_adapters(folder, base):
    targets = sorted({name.split(".")[-1] for name in quantised.layers(base)})
    return {"": base} | {
        name: decoders.save_adapter(
            folder / "adapters" / name, base, lora_alpha=2, target_modules=targets, use_dora=is_dora
        )
        for name, is_dora in [("plain", False), ("dora", True)]
    }


def check_together(server, references):
    prompts = [prompt_ids(length, length) for length in (30, 2, 11)]
    choices = complete(server, scored(prompts, adapters=list(references)))["choices"]
    for choice, reference, prompt in zip(choices, references.values(), prompts, strict=True):
        assert_agrees(choice, reference, prompt)
    return choices


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_with_adapters_on_one_device_and_two(berth, tmp_path, name):
    references = with_adapters(folder := tmp_path / "m", FORMATS[name](folder))
    server = berth.serve(folder)
    crowded = check_together(server, references)
    [alone] = complete(server, scored(prompt_ids(30, 30)))["choices"]
    assert alone["logprobs"] == crowded[0]["logprobs"]
    assert not server.warnings()
    check_together(berth.serve(folder, "--devices=cpu,cpu", "--tensor-parallel=2"), references)


@pytest.mark.emulated
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_on_the_path_of_a_gpu(berth, tmp_path, name):
    references = with_adapters(folder := tmp_path / "m", FORMATS[name](folder))
    shards = ["--devices=cpu,cpu", "--tensor-parallel=2"]
    check_together(berth.serve(folder, *EMULATED, *shards, env=decoders.COMPILER), references)


@pytest.mark.emulated
@pytest.mark.parametrize("name", quantised.NARROW)
def test_the_narrow_products_of_a_gpu(berth, tmp_path, name):
    references = with_adapters(folder := tmp_path / "m", FORMATS[name](folder))
    server = berth.serve(folder, *EMULATED, "--dtype=bf16", env=decoders.COMPILER)
    quantised.check_narrow(server, references, quantised.NARROW[name])


def test_a_config_that_only_names_a_quantisation(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    decoders.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    server = berth.serve(folder)
    check(server, decoders.model(), prompt_ids(9))
    assert server.warnings("every weight is a float")


@pytest.mark.parametrize("name", ["awq", "fp8 by block", "compressed w8a8", "mxfp4", "nf4"])
def test_weights_stay_at_about_their_own_size(berth, tmp_path, name):
    FORMATS[name](folder := tmp_path / "m")
    kept = 1000 * float(re.search(r"([\d.]+)KB for weights", berth.check(folder))[1])
    assert kept < 1.1 * (folder / "model.safetensors").stat().st_size


def test_nf4_at_load_is_what_bitsandbytes_makes(berth, tmp_path):
    references = with_adapters(folder := tmp_path / "m", quantised.nf4(tmp_path / "q", False))
    quantised.model(intermediate_size=160).save_pretrained(folder)
    decoders.tokenizer().save_pretrained(folder)
    check_together(berth.serve(folder, "--quantize=nf4"), references)
    error = berth.fails(decoders.save(tmp_path / "narrow"), "--quantize=nf4")
    assert "48 inputs, and not a multiple of 32" in error


@pytest.mark.parametrize("kind", ["mixtral", "granite experts"])
def test_nf4_at_load_leaves_what_bitsandbytes_leaves(berth, tmp_path, kind):
    quantised.model(kind).save_pretrained(folder := tmp_path / "m")
    decoders.tokenizer().save_pretrained(folder)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": settings, "experts_implementation": "eager"}
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)
    check(berth.serve(folder, "--quantize=nf4"), base.dequantize(), prompt_ids(20))


@pytest.mark.emulated
@pytest.mark.parametrize(("kind", "bits", "span"), [("int8", 8, 128), ("int4", 4, 64)])
def test_rounding_at_load_on_the_path_of_a_gpu(berth, tmp_path, kind, bits, span):
    """The weights already lie on the levels, so rounding must change nothing."""
    base = copy.deepcopy(quantised.model())
    torch.manual_seed(0)
    for name, layer in base.named_modules():
        if isinstance(layer, torch.nn.Linear):
            most = 15 if bits == 4 and name != "lm_head" else 254
            levels = torch.randint(most + 1, layer.weight.shape)
            levels[:, ::span], levels[:, 1::span] = 0, most
            layer.weight.data = (levels / most - 0.5) * torch.rand(len(levels), 1) / 2
    base.save_pretrained(folder := tmp_path / "m")
    decoders.tokenizer().save_pretrained(folder)
    flags = [*EMULATED, f"--quantize={kind}"]
    check(berth.serve(folder, *flags, env=decoders.COMPILER), base, prompt_ids(20))
    kept = re.search(r"([\d.]+)KB for weights", berth.check(folder, *flags, env=decoders.COMPILER))
    assert 1000 * float(kept[1]) < 0.4 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq", {"bits": 3}, "bits = 3 is not implemented"),
        ("gptq", {"checkpoint_format": "marlin"}, '"marlin" is not implemented'),
        ("gptq", {"group_size": 16}, "a scale for each 16 weights"),
        ("gptq", {"group_size": 32}, "qzeros is INT32 [2, 16], expected INT32 [4, 16]"),
        ("gptq", {"quant_method": "hqq"}, "quantised with hqq are not implemented"),
        ("awq", {"version": "gemv"}, '"gemv" is not implemented'),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, '"fp4" is not implemented'),
        ("nf4", {"load_in_8bit": True}, "load_in_8bit = true is not implemented"),
        ("compressed fp8", {"format": "nvfp4-pack-quantized"}, 'nvfp4-pack-quantized" is not'),
        ("compressed fp8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_a_variant_is_refused_by_name(berth, tmp_path, name, changes, words):
    FORMATS[name](folder := tmp_path / "m")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    decoders.edit_json(folder / "config.json", quantization_config=settings | changes)
    assert words in berth.fails(folder)


def test_quantising_twice_and_groups_of_no_one_size_are_refused(berth, tmp_path):
    quantised.gptq(folder := tmp_path / "m")
    assert "already quantised, with gptq" in berth.fails(folder, "--quantize=int8")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.g_idx"][0] = 1
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert "up_proj.g_idx does not make groups of 64" in berth.fails(folder)
