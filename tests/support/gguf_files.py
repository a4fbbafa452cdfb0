"""GGUF files from llama.cpp's converter, and a Llama in any type from the gguf library."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from support import decoders

# By the key in transformers.
WRITERS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
}
# The library only reads these. Where a block has its FP16 scales, and what suits random levels.
RANDOM = {Type.Q4_K: ([0, 2], [2e-4, 1.5e-3]), Type.Q5_K: ([0, 2], [1e-4, 1.5e-3])}
RANDOM[Type.Q6_K] = ([208], [5e-5])


def quantise(values, kind, chance):
    if kind not in RANDOM:
        return gguf.quantize(values, kind)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = chance.integers(256, size=(values.size // block, size), dtype=np.uint8)
    for start, scale in zip(*RANDOM[kind], strict=True):
        scales = scale * chance.uniform(0.8, 1.2, (len(blocks), 1))
        blocks[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(values), -1)


def add_bytes_tokenizer(writer, words=None, cutting="gpt-2"):
    words = words or decoders.tokenizer()
    kinds = {
        index: gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
        for index, token in words.added_tokens_decoder.items()
    }
    merges = json.loads(words.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(cutting)
    writer.add_token_list(words.convert_ids_to_tokens(range(len(words))))
    writer.add_token_types([kinds.get(index, gguf.TokenType.NORMAL) for index in range(len(words))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(words.bos_token_id)
    writer.add_eos_token_id(words.eos_token_id)
    writer.add_add_bos_token(words.encode("") == [words.bos_token_id])
    writer.add_chat_template(words.chat_template)


def save(path, base, kinds=(Type.F32,), add_tokenizer=add_bytes_tokenizer, **options):
    """The matrices take `kinds` in turn. Returns the model with the floats that they stand for."""
    reference = copy.deepcopy(base)
    config = reference.config
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, name in WRITERS.items():
        getattr(writer, f"add_{name}")(getattr(config, key))
    add_tokenizer(writer)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    chance = np.random.default_rng(0)
    for index, (name, parameter) in enumerate(reference.named_parameters()):
        rows = np.arange(len(parameter))
        if name.split(".")[-2] in ("q_proj", "k_proj"):
            size = reference.model.layers[0].self_attn.head_dim
            rows = rows.reshape(-1, 2, size // 2).swapaxes(1, 2).flatten()
        kind = kinds[index % len(kinds)] if parameter.ndim == 2 else Type.F32
        saved = quantise(parameter.detach().numpy()[rows], kind, chance)
        parameter.data[rows] = torch.tensor(gguf.dequantize(saved, kind))
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), saved, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return reference


def convert(folders):
    """Writes a file beside each folder, of the type that it maps to."""
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("LLAMA_CPP is not set, as make test sets it")
    script = Path(__file__).with_name("convert_to_gguf.py")
    jobs = [f"{folder}:{kind}" for folder, kind in folders.items()]
    done = subprocess.run([sys.executable, script, *jobs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@torch.no_grad()
def round_to_q8_0(model):
    for layer in model.modules():
        weight = getattr(layer, "weight", None)
        if weight is not None and weight.ndim == 2:
            rows = weight.T if type(layer).__name__ == "Conv1D" else weight
            levels = gguf.quantize(rows.contiguous().numpy(), Type.Q8_0)
            rows.copy_(torch.tensor(gguf.dequantize(levels, Type.Q8_0)))
