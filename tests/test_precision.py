"""Weights that are kept in 16 bits, or in 8."""

import copy
import functools
import math
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer
from support import decoders, encoders
from support.decoders import complete, prompt_ids, scored
from support.encoders import TEXTS, ask, assert_same
from support.server import answer

INT8 = "--quantize=int8"


def kilobytes(report):
    return float(re.search(r"([\d.]+)KB for weights", report)[1])


@pytest.mark.parametrize("kind", ["tied", "llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_take_half_the_memory_and_lose_nothing(berth, tmp_path, kind, dtype):
    whole = kilobytes(berth.check(folder := decoders.save(tmp_path / "m", kind)))
    (halved := copy.deepcopy(decoders.model(kind)).to(dtype)).save_pretrained(folder)
    assert kilobytes(berth.check(folder)) < 0.52 * whole
    # Loaded again, since the cast has also rounded the rotation's frequencies.
    reference = type(halved).from_pretrained(folder, dtype="float32")
    adapted = decoders.save_adapter(folder / "adapters/a", reference, use_dora=True)
    server = berth.serve(folder)
    decoders.check(server, reference, prompt_ids(30))
    decoders.check(server, adapted, prompt_ids(30), model="a")


@functools.cache
def large_llama():
    """83 MB in FP32."""
    config = copy.deepcopy(decoders.model().config)
    config.update(
        {"hidden_size": 576, "head_dim": 96, "intermediate_size": 1536, "num_hidden_layers": 6}
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def megabytes_as(model, dtype):
    """In int8, only linear layers shrink. Their scales, one for each row, are too few to count."""
    linear = {layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)}
    kept = (
        each.to(dtype) if dtype.is_floating_point or each in linear else each
        for each in model.parameters()
    )
    return sum(each.nbytes for each in kept) / 2**20


@pytest.mark.parametrize(
    ("saved", "flags", "kept"),
    [
        (torch.float32, [], torch.float32),
        (torch.bfloat16, [], torch.bfloat16),
        (torch.float16, [], torch.float16),
        (torch.float32, ["--dtype=bf16"], torch.bfloat16),
        (torch.float32, [INT8], torch.int8),
    ],
    ids=["fp32", "bf16", "fp16", "cast to bf16", "int8"],
)
def test_the_process_holds_what_the_weights_take(berth, tmp_path, saved, flags, kept):
    def measure(model, folder):
        copy.deepcopy(model).to(saved).save_pretrained(decoders.save(folder))
        # Each thread has memory of its own, and their number would follow the machine.
        server = berth.serve(folder, "--threads=1", *flags)
        assert decoders.generate(server).ok
        return server.megabytes("RssAnon"), server.megabytes("RssFile"), megabytes_as(model, kept)

    measured, mapped, wanted = np.subtract(
        measure(large_llama(), tmp_path / "large"), measure(decoders.model(), tmp_path / "tiny")
    )
    report = berth.check(tmp_path / "large", *flags)
    estimate = float(re.search(r"([\d.]+)MB for weights", report)[1])
    print(f"measured {measured:.1f} MB, tensors {wanted:.1f} MB, estimate {estimate:.1f} MB")
    # Heaps grow by huge pages of 2 MB. The nearest two precisions are 20 MB apart.
    noise = 8
    assert measured == pytest.approx(wanted, abs=noise)
    assert estimate == pytest.approx(measured, abs=noise)
    assert mapped < noise, "the checkpoint's file is not held as well"


def snapped(model):
    """With linear weights that 8 bits hold exactly, so that only the kernel can be at fault."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            step = layer.weight.data.abs().amax(1, keepdim=True) / 127
            layer.weight.data = (layer.weight.data / step).round() * step
    return model


def test_adapters_work_on_top_of_int8(berth, tmp_path):
    folder, base = decoders.save(tmp_path / "m", "biased"), snapped(decoders.model("biased"))
    base.save_pretrained(folder)
    references = {"": base}
    for name, config in {"plain": {}, "dora": {"use_dora": True}, "grown": {"resize": 400}}.items():
        references[name] = decoders.save_adapter(folder / "adapters" / name, base, **config)
    prompt = prompt_ids(20)
    reply = complete(berth.serve(folder, INT8), scored([prompt] * 4, adapters=list(references)))
    for choice, reference in zip(reply["choices"], references.values(), strict=True):
        decoders.assert_agrees(choice, reference, prompt, tolerance=5e-3)
    assert kilobytes(berth.check(folder, INT8)) < 0.7 * kilobytes(berth.check(folder))

    folder = encoders.save(tmp_path / "e", base := snapped(encoders.model()))
    merged = encoders.save_adapter(folder / "adapters/a", base, "text-classification")
    wanted = encoders.pipeline("text-classification", merged)(TEXTS)
    assert_same(answer(ask(berth.serve(folder, INT8), TEXTS, "a")), wanted, 1e-3)


def test_int8_costs_under_two_percent_of_perplexity(berth):
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["execmodel"])[:512]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    with torch.no_grad():
        wanted = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.exp().item()
    [choice] = complete(berth.serve(folder, INT8), scored(ids, 1, logprobs=0))["choices"]
    own = math.exp(-np.mean(choice["logprobs"]["token_logprobs"][1:-1]))
    assert own == pytest.approx(wanted, rel=0.02)


def test_int8_embeddings_point_the_same_way(berth):
    folder = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "model.safetensors"]
    )
    vectors = np.array(answer(ask(berth.serve(folder, INT8), TEXTS)))
    assert (vectors * SentenceTransformer(folder, device="cpu").encode(TEXTS)).sum(1).min() > 0.99


def test_what_int8_cannot_go_with(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    assert "only with --dtype fp32" in berth.fails(folder, INT8, "--dtype=bf16")
    assert "int8 or none" in berth.fails(folder, "--quantize=awq")
