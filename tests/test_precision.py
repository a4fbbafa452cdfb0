"""Weights that are kept in 16 bits, 8 or 4."""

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

INT8, W8A8, INT4 = (f"--quantize={kind}" for kind in ("int8", "w8a8", "int4"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FILES = {"allow_patterns": ["*.json", "model.safetensors"]}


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
        (torch.float32, [W8A8], torch.int8),
    ],
    ids=["fp32", "bf16", "fp16", "cast to bf16", "int8", "w8a8"],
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


@pytest.mark.parametrize("precision", ["--dtype=bf16", "--dtype=fp16", W8A8, INT4])
def test_adapters_work_on_top_of_each_lower_precision(berth, tmp_path, precision):
    """With four levels for each weight, none of them rounds the base by much."""
    base = copy.deepcopy(decoders.model("biased"))
    for layer in base.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = ((layer.weight.data * 8).floor().clamp(-2, 1) + 0.5) / 8
    base.save_pretrained(folder := decoders.save(tmp_path / "m", "biased"))
    adapted = decoders.save_adapter(folder / "adapters/a", base, use_dora=True)
    prompt = prompt_ids(60)
    [choice] = complete(berth.serve(folder, precision), scored(prompt, 1, model="a"))["choices"]
    own = np.array(choice["logprobs"]["token_logprobs"][1:-1])
    wanted, without = (
        decoders.logprobs(each, prompt, [])[range(59), prompt[1:]].numpy()
        for each in (adapted, base)
    )
    assert np.abs(own - wanted).mean() < 0.1 * np.abs(without - wanted).mean()


def test_check_names_the_kernels_and_what_would_be_faster(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    assert "--quantize w8a8 on this CPU" in berth.check(folder)
    report = berth.check(folder, INT4)
    assert re.search("in 4 bits.* kernels", report) and "on this CPU" not in report


# llama.cpp's q4_0 adds over a fifth.
@pytest.mark.parametrize(
    ("precision", "cost"), [("--dtype=bf16", 0.005), (INT8, 0.02), (W8A8, 0.02), (INT4, 0.2)]
)
def test_the_cost_in_perplexity(berth, precision, cost):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **FILES)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["execmodel"])[:512]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    with torch.no_grad():
        wanted = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.exp().item()
    [choice] = complete(berth.serve(folder, precision), scored(ids, 1, logprobs=0))["choices"]
    own = math.exp(-np.mean(choice["logprobs"]["token_logprobs"][1:-1]))
    assert own == pytest.approx(wanted, rel=cost)


@pytest.mark.parametrize(
    ("precision", "cosine"), [("--dtype=bf16", 0.999), (INT8, 0.99), (W8A8, 0.995)]
)
def test_embeddings_point_the_same_way(berth, precision, cosine):
    folder = snapshot_download(MINILM, **FILES)
    vectors = np.array(answer(ask(berth.serve(folder, precision), TEXTS)))
    assert (vectors * SentenceTransformer(folder, device="cpu").encode(TEXTS)).sum(1).min() > cosine


def test_int4_embeddings_beat_those_of_plain_rounding(berth):
    model = SentenceTransformer(folder := snapshot_download(MINILM, **FILES), device="cpu")
    wanted = model.encode(TEXTS)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.data.view(-1, 32)
            step = groups.abs().amax(1, keepdim=True) / 7
            groups.copy_((groups / step).round() * step)
    vectors = np.array(answer(ask(berth.serve(folder, INT4), TEXTS)))
    assert (vectors * wanted).sum() > (model.encode(TEXTS) * wanted).sum()


def test_what_int8_cannot_go_with(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    assert "only with --dtype fp32" in berth.fails(folder, INT8, "--dtype=bf16")
    assert "int8, w8a8, int4, nf4 or none" in berth.fails(folder, "--quantize=awq")
