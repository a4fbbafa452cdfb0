"""Quantised checkpoints, and the floats that they stand for."""

import copy
import functools
import json

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import decoders

# Two shards cut the inner width within a group.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_attention_heads": 4}


def changed(kind="llama", **changes):
    config = copy.deepcopy(decoders.model(kind).config)
    config.update(SIZES | changes)
    torch.manual_seed(0)
    built = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in built.parameters():
            parameter += 0.07 * torch.randn(parameter.shape, generator=generator)
    return built


model = functools.cache(changed)


def layers(base):
    found = base.named_modules()
    return {
        name: layer
        for name, layer in found
        if isinstance(layer, torch.nn.Linear) and name != "lm_head"
    }


def write(folder, base, tensors, settings):
    base.config.save_pretrained(folder)
    decoders.tokenizer().save_pretrained(folder)
    changes = {"quantization_config": settings, "architectures": [type(base).__name__]}
    decoders.edit_json(folder / "config.json", **changes)
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors")


def save(folder, quantise, settings, base=None):
    """`quantise` turns a weight into tensors by their endings, and the floats that those mean."""
    reference = copy.deepcopy(base or model())
    tensors = dict(reference.state_dict())
    for name, layer in layers(reference).items():
        del tensors[f"{name}.weight"]
        saved, layer.weight.data = quantise(layer.weight.data)
        tensors |= {f"{name}.{ending}": tensor for ending, tensor in saved.items()}
    write(folder, reference, tensors, settings)
    return reference


def words(levels, bits):
    """Along the last axis, with the first in the lowest bits."""
    shifts = torch.arange(0, 32, bits)
    return (levels.long().unflatten(-1, (-1, 32 // bits)) << shifts).sum(-1).int()


def by_groups(weight, groups, bits):
    """Levels, and by group their zeros and scales, with the floats that they mean."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    least, most = (
        torch.stack([end(each, 1) for each in members], 1) for end in (torch.amin, torch.amax)
    )
    scales = ((most - least) / (2**bits - 1)).half()
    zeros = (-least / scales).round()
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return levels, zeros, scales, (levels - zeros[:, groups]) * scales[:, groups]


def gptq(folder, bits=4, group_size=64, desc_act=False, checkpoint_format="gptq"):
    """From the format's description: its libraries need a GPU to write it."""

    def quantise(weight):
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
        groups = groups[torch.randperm(inputs)] if desc_act else groups
        levels, zeros, scales, floats = by_groups(weight, groups, bits)
        zeros = words(zeros.T - int(checkpoint_format == "gptq"), bits)
        saved = {"qweight": words(levels, bits).T, "qzeros": zeros, "scales": scales.T}
        return saved | {"g_idx": groups.int()}, floats

    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    settings |= {"quant_method": "gptq", "checkpoint_format": checkpoint_format}
    return save(folder, quantise, settings)


def awq(folder):
    """From the format's description: its library needs a GPU to write it."""

    def pack(levels):
        return words(levels.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def quantise(weight):
        levels, zeros, scales, floats = by_groups(weight, torch.arange(weight.shape[1]) // 64, 4)
        return {"qweight": pack(levels), "qzeros": pack(zeros), "scales": scales.T}, floats

    settings = {"bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
    return save(folder, quantise, settings | {"quant_method": "awq"})


def fp8(folder, block=None, ending="weight_scale", method="fp8"):
    """With no block, the whole matrix has one scale."""

    def quantise(weight):
        sizes = [min(pair) for pair in zip(block or weight.shape, weight.shape, strict=True)]
        scales = torch.max_pool2d(weight.abs()[None], sizes, ceil_mode=True)[0] / 448
        spread = torch.kron(scales, torch.ones(sizes))[: weight.shape[0], : weight.shape[1]]
        levels = (weight / spread).to(torch.float8_e4m3fn)
        saved = {"weight": levels, ending: scales if block else scales.squeeze()}
        return saved | {"input_scale": torch.tensor(0.1)}, levels.float() * spread

    return save(folder, quantise, {"quant_method": method, "weight_block_size": block})


def nf4(folder, is_double):
    bnb = pytest.importorskip("bitsandbytes.functional")

    def quantise(weight):
        levels, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=is_double)
        saved = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        return saved | {"weight": levels}, bnb.dequantize_4bit(levels, state)

    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": is_double}
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, **options).to_dict()
    # Its blocks then cross the ends of rows.
    return save(folder, quantise, settings, model(intermediate_size=160))


def compressed(folder, packing, activations=None, **weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    quantised = copy.deepcopy(model())
    reference = copy.deepcopy(model())
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    apply_quantization_config(quantised, config)
    for layer, plain in zip(layers(quantised).values(), layers(reference).values(), strict=True):
        arguments = layer.quantization_scheme.weights
        rows, columns = layer.weight.shape
        block = arguments.block_structure or [1, arguments.group_size or columns]
        block = [rows, columns] if arguments.strategy == "tensor" else block
        most, least = (
            sign * torch.max_pool2d(sign * layer.weight.data[None], block, ceil_mode=True)[0]
            for sign in (1, -1)
        )
        scale, zero = calculate_qparams(least, most, arguments)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
        layer.weight_zero_point.data = zero.reshape(layer.weight_zero_point.shape)
        plain.weight.data = fake_quantize(
            layer.weight.data, layer.weight_scale.data, layer.weight_zero_point.data, arguments
        )
    compressor = ModelCompressor.from_pretrained_model(quantised, quantization_format=packing)
    compressor.compress_model(quantised)
    write(folder, reference, quantised.state_dict(), None)
    compressor.update_config(folder)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]
    return reference


def mxfp4(folder):
    """Random levels, which transformers then expands."""
    reference = copy.deepcopy(model("gpt-oss", intermediate_size=96))
    tensors = dict(reference.state_dict())
    torch.manual_seed(0)
    for name, weight in reference.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            shape = [experts, outputs, inputs // 32]
            tensors[f"{name}_blocks"] = torch.randint(256, [*shape, 16], dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(
                tensors[f"{name}_blocks"], tensors[f"{name}_scales"], dtype=torch.float32
            )
    write(folder, reference, tensors, {"quant_method": "mxfp4"})
    return reference


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
FLOAT8 = {"num_bits": 8, "type": "float"}
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
case = functools.partial

# Each saves a checkpoint in a folder, and gives the model with the floats that it stands for.
FORMATS = {
    "awq": awq,
    "gptq": gptq,
    "gptq in activation order": case(gptq, group_size=32, desc_act=True),
    "gptq v2, 8 bits by row": case(gptq, bits=8, group_size=-1, checkpoint_format="gptq_v2"),
    "fp8 by tensor": fp8,
    "fp8 by channel": case(fp8, block=[1, 1 << 20], method="fbgemm_fp8"),
    "fp8 by block": case(fp8, block=[48, 128], ending="weight_scale_inv"),
    "compressed fp8": case(compressed, packing="float-quantized", strategy="channel", **FLOAT8),
    "compressed fp8 by block": case(
        compressed, packing="float-quantized", strategy="block", block_structure=[32, 64], **FLOAT8
    ),
    "compressed w8a8": case(
        compressed, packing="int-quantized", activations=BY_TOKEN, num_bits=8, strategy="channel"
    ),
    "compressed w8a16": case(compressed, packing="pack-quantized", num_bits=8, strategy="tensor"),
    "compressed w4a16": case(compressed, packing="pack-quantized", **INT4),
    "compressed w4a16 with zeros": case(
        compressed, packing="pack-quantized", symmetric=False, **INT4
    ),
    "mxfp4": mxfp4,
    "nf4": case(nf4, is_double=False),
    "nf4 with double quantisation": case(nf4, is_double=True),
}
# Those that libtorch has a product for, and whether that rounds rows to FP8.
NARROW = {"awq": False, "gptq in activation order": False, "compressed w4a16": False}
NARROW |= {"compressed fp8": True, "fp8 by tensor": True}


def rows_in_fp8(_, inputs):
    scales = inputs[0].abs().amax(-1, keepdim=True).float() / 448
    return ((inputs[0] / scales).to(torch.float8_e4m3fn).float() * scales).to(inputs[0].dtype)


def check_narrow(server, references, is_fp8):
    """It is at most twice as far from FP32 as transformers is, at the same precision."""
    [event] = server.events("multiplies quantised weights as they are")
    assert event["layers"] == len(layers(references[""]))
    prompt = decoders.prompt_ids(40)
    for name, exact in references.items():
        rough = copy.deepcopy(exact).bfloat16()
        for path, layer in layers(rough).items():
            if is_fp8 and "lora" not in path and "lm_head" not in path:
                layer.register_forward_pre_hook(rows_in_fp8)
        wanted, usual = (decoders.logprobs(each, prompt, []) for each in (exact, rough))
        tolerance = 2 * (usual - wanted).abs().max().item()
        decoders.check(server, exact, prompt, 2, tolerance, adapters=[name])
