"""GGUF files from the gguf library, laid out as llama.cpp's converter does it."""

import copy
import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from support import decoders

ARCHITECTURES = {"gemma3_text": "gemma3", "olmo3": "olmo2", "mistral": "llama"}
INTERLEAVED = ["llama", "granite", "smollm3"]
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
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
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


def add_rope(writer, model):
    rope = model.config.rope_parameters
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        writer.add_sliding_window_pattern(["sliding" in kind for kind in model.config.layer_types])
        rope = rope["full_attention"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    elif rope["rope_type"] == "longrope":
        writer.add_rope_dimension_count(2 * len(rope["short_factor"]))
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in "short", "long":
            factors = np.float32(rope[f"{length}_factor"])
            writer.add_tensor(f"rope_factors_{length}.weight", factors)
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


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
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, name in WRITERS.items():
        if value := getattr(config, key, None):
            getattr(writer, f"add_{name}")(value)
    add_tokenizer(writer)
    add_rope(writer, reference)
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    chance = np.random.default_rng(0)
    for index, (name, parameter) in enumerate(reference.named_parameters()):
        rows = np.arange(len(parameter))
        if architecture in INTERLEAVED and name.split(".")[-2] in ("q_proj", "k_proj"):
            size = reference.model.layers[0].self_attn.head_dim
            rows = rows.reshape(-1, 2, size // 2).swapaxes(1, 2).flatten()
        shift = int("gemma" in architecture and name.endswith("norm.weight"))
        kind = kinds[index % len(kinds)] if parameter.ndim == 2 else Type.F32
        saved = quantise(parameter.detach().numpy()[rows] + shift, kind, chance)
        parameter.data[rows] = torch.tensor(gguf.dequantize(saved, kind)) - shift
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), saved, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return reference
