"""Tiny random checkpoints and adapters, and what transformers and PEFT make of them."""

import copy
import functools
import json
import os
import warnings

import peft
import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers, processors

from support.server import answer, wait_until

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TOLERANCE = 1e-3
VOCABULARY = 384
# What --gpu-kernels=emulated needs.
COMPILER = {"PATH": os.environ["PATH"]}
STORY = "How is the weather today? The quick brown fox jumps over the lazy dog, and it rains. "
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "  {% if message.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('unknown role') }}{% endif %}\n"
    "[{{ message['role'].upper() }}] {{ message.content | trim }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}[ASSISTANT]{% endif %}"
)

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
GPT2_SIZES = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 512}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


SHORT = {"original_max_position_embeddings": 24}
# Four shards cannot divide the inner width evenly.
EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 82}
# Phi-3's own padding token lies outside this vocabulary. Two shards split the inner width unevenly.
PHI3 = {"pad_token_id": 0, "intermediate_size": 83}
FACTORS = {"short_factor": [1, 1.5, 2, 3], "long_factor": [2, 4, 8, 9]}
# Phi-3 starts again when a generation crosses this length, and `logprobs` below does not.
PHI3_LONG = PHI3 | {"original_max_position_embeddings": 32}
GEMMA3 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 7,
    "head_dim": 12,
    "query_pre_attn_scalar": 20,
}


def two_ropes(kind="default", **parameters):
    """Only the layers that see the whole text are scaled."""
    full = {"rope_type": kind, "rope_theta": 900.0, **parameters}
    sliding = {"rope_type": "default", "rope_theta": 40.0}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention"]
    + ["sliding_attention"] * 2
    + ["full_attention"],
    "sliding_window": 7,
    "head_dim": 12,
    "global_head_dim": 24,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 21}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 35,
    **rope("default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}

# One or two of each family, with every option that its published checkpoints use.
NEWER_KINDS = {
    "bloom": ("bloom", {}),
    "gemma2": (
        "gemma2",
        GEMMA3 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    ),
    "gemma4 small": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 7,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4 experts": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "num_key_value_heads": 6}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
        | {"moe_intermediate_size": 19},
    ),
    "gpt-neox": ("gpt_neox", rope("default", partial_rotary_factor=0.5)),
    "gpt-neox in turn": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS
        | {"head_dim": 12, "sliding_window": 7, "swiglu_limit": 1.5}
        | rope("yarn", truncate=False, **YARN),
    ),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite experts": ("granitemoe", GRANITE | EXPERTS),
    "ministral3": (
        "ministral3",
        {"head_dim": 12, "pad_token_id": 0, "max_position_embeddings": 768}
        | rope(
            "yarn", factor=32.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.4, **SHORT
        ),
    ),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 11}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 7} | two_ropes("yarn", **YARN)),
    "qwen3 experts": ("qwen3_moe", QWEN_EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "qwen3 some experts": (
        "qwen3_moe",
        QWEN_EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen3.5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5 experts": (
        "qwen3_5_moe_text",
        QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 23},
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 7}
        | {"pad_token_id": 0},
    ),
}

KINDS = NEWER_KINDS | {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "all heads": ("llama", {"num_key_value_heads": 6, "hidden_act": "gelu"}),
    "linear": ("llama", rope("linear", factor=3.0)),
    "dynamic": ("llama", {"max_position_embeddings": 24, **rope("dynamic", factor=8.0)}),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    ),
    "yarn": ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "longrope": (
        "llama",
        rope("longrope", short_factor=[1, 1.5, 2, 3], long_factor=[2, 4, 8, 9], **SHORT),
    ),
    "eight heads": ("llama", {"attention_bias": True, "mlp_bias": True, **EIGHT_HEADS}),
    "qwen3 eight heads": ("qwen3", {"head_dim": 16, **EIGHT_HEADS}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "phi3": ("phi3", PHI3 | {"sliding_window": 11}),
    "phi3 longrope": ("phi3", PHI3_LONG | {"num_key_value_heads": 6} | rope("longrope", **FACTORS)),
    "phi4 mini": (
        "phi3",
        PHI3_LONG
        | {"tie_word_embeddings": True}
        | rope(
            "longrope", partial_rotary_factor=0.75, short_factor=[1, 2, 3], long_factor=[2, 4, 9]
        ),
    ),
    "gemma3": ("gemma3_text", GEMMA3 | two_ropes("linear", factor=8.0)),
    "gemma3 one kv head": (
        "gemma3_text",
        GEMMA3 | two_ropes() | {"num_key_value_heads": 1, "final_logit_softcapping": 3.0},
    ),
    # Heads as wide as the real ones, and the sixth layer sees the whole text.
    "gemma3 defaults": (
        "gemma3_text",
        {"num_hidden_layers": 7, "sliding_window": 7, **EIGHT_HEADS},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2 scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 64}),
    # Slow enough, and long enough, to be caught while it works.
    "slow": ("llama", {"num_hidden_layers": 24, "max_position_embeddings": 16384}),
}


@functools.cache
def tokenizer(like_sentencepiece=False):
    """Every byte is a token, so a random model's text is full of broken characters."""
    special = ["<unk>", "<s>", "</s>"]
    if like_sentencepiece:
        words = sorted({f"▁{word}" for word in STORY.split()} | set(STORY.replace(" ", "▁")))
        pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
        model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, True)
        raw = tokenizers.Tokenizer(model)
        raw.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        raw.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    else:
        raw = tokenizers.Tokenizer(tokenizers.models.BPE())
        raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        raw.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
        raw.train_from_iterator(
            [STORY], tokenizers.trainers.BpeTrainer(special_tokens=special, **options)
        )
    # Readable tokens fill all but the last rows, so that two texts tell two answers apart.
    raw.add_tokens([f"<{number}>" for number in range(raw.get_vocab_size(), VOCABULARY - 8)])
    raw.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(["unk_token", "bos_token", "eos_token"], special, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, chat_template=TEMPLATE, **names
    )


def shake(parameters, seed, held_by=None):
    """Moves every parameter from its start, where zeros and ones would hide a mistake."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.15 * torch.randn(parameter.shape, generator=generator)
            parameter.copy_(parameter.to(held_by or parameter.dtype))


@functools.cache
def model(kind="llama"):
    return changed(kind)


def changed(kind, **changes):
    family, extra = KINDS[kind]
    sizes = GPT2_SIZES if family == "gpt2" else SIZES
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    fields = copy.deepcopy(sizes | tokens | extra | changes)
    config = transformers.AutoConfig.for_model(family, **fields)
    # The grouped product takes no odd sizes.
    config._experts_implementation = "eager"
    built = transformers.AutoModelForCausalLM.from_config(config).eval()
    shake(built.parameters(), 100)
    return built


def save(folder, kind="llama", like_sentencepiece=False, **options):
    model(kind).save_pretrained(folder, **options)
    tokenizer(like_sentencepiece).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    """None removes a key."""
    fields = json.loads(path.read_text()) | changes
    kept = {key: value for key, value in fields.items() if key not in changes or value is not None}
    path.write_text(json.dumps(kept))


def save_adapter(folder, base="llama", seed=1, resize=None, saving=None, held_by=None, **config):
    """Returns the model as PEFT loads it again from that folder. Its values fit `held_by`."""
    base = model(base) if isinstance(base, str) else base

    def fresh():
        torch.manual_seed(seed)
        copied = copy.deepcopy(base)
        if resize:
            copied.resize_token_embeddings(resize, mean_resizing=False)
        return copied

    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"):
        trained = peft.get_peft_model(fresh(), peft.LoraConfig(task_type="CAUSAL_LM", **config))
        shake((each for each in trained.parameters() if each.requires_grad), seed, held_by)
        # Left to itself, PEFT asks the Hub whether the vocabulary has changed.
        saving = {"save_embedding_layers": bool(resize)} | (saving or {})
        trained.save_pretrained(folder, **saving)
        return peft.PeftModel.from_pretrained(fresh(), folder, torch_device="cpu").eval()


def prompt_ids(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY - 10, [length], generator=generator).tolist()


@torch.no_grad()
def logprobs(reference, prompt, generated):
    """After each token but the last. The prompt runs whole, and later tokens one at a time."""
    if "dynamic" in str(getattr(reference.config, "rope_parameters", "")):
        reference = copy.deepcopy(reference)
    output = reference(input_ids=torch.tensor([prompt]), use_cache=True)
    rows = [output.logits[0]]
    for token in generated[:-1]:
        cache = output.past_key_values
        output = reference(input_ids=torch.tensor([[token]]), past_key_values=cache)
        rows.append(output.logits[0])
    return torch.cat(rows).float().log_softmax(-1)


@torch.no_grad()
def greedy(reference, text, count, words=None, **options):
    """The text that transformers' own generate adds to a prompt."""
    words = words or tokenizer()
    ids = torch.tensor([words.encode(text) if isinstance(text, str) else text])
    options = {"do_sample": False, "max_new_tokens": count, "pad_token_id": 0} | options
    output = reference.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    before, after = (words.decode(each[0], skip_special_tokens=True) for each in (ids, output))
    return after[len(before) :]


def scored(prompt, count=12, **fields):
    """A greedy completion request that reports on every token."""
    report = {"echo": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    greedy = {"temperature": 0, "ignore_eos": True, "repetition_penalty": 1}
    return {"prompt": prompt, "max_tokens": count} | greedy | report | fields


def complete_together(server, body, more_than=1):
    """A reply whose steps had more than so many adapters on average.

    On a busy machine, one prompt can be done before the next has been queued.
    """

    def counts():
        return [server.metric(f"batch_adapters_{part}") for part in ("sum", "count")]

    def attempt():
        before, reply = counts(), complete(server, body)
        adapters, steps = (now - then for now, then in zip(counts(), before, strict=True))
        return adapters > more_than * steps and reply

    return wait_until(attempt, 20)


def complete(server, body):
    return answer(server.post("/v1/completions", json=body))


def ids_of(choice):
    return [int(token.split(":")[1]) for token in choice["logprobs"]["tokens"]]


def assert_agrees(choice, reference, prompt, count=12, tolerance=TOLERANCE):
    """Log-probabilities agree, and each token is the reference's best or within a tie of it."""
    generated = ids_of(choice)[-count:]
    wanted = logprobs(reference, prompt, generated)
    reported = [rivals for rivals in choice["logprobs"]["top_logprobs"] if rivals]
    assert len(generated) == count and len(reported) in (count, len(wanted))
    worst = 0
    for rivals, row in zip(reported, wanted[-len(reported) :], strict=True):
        for token, logprob in rivals.items():
            worst = max(worst, abs(logprob - row[int(token.split(":")[1])].item()))
    assert worst <= tolerance
    for token, row in zip(generated, wanted[-count:], strict=True):
        assert row.max() - row[token] <= tolerance
    return worst


def check(server, reference, prompt, count=12, tolerance=TOLERANCE, **fields):
    [choice] = complete(server, scored(prompt, count, **fields))["choices"]
    return assert_agrees(choice, reference, prompt, count, tolerance)


def generate(server, text="How is the weather", count=8, adapter=None, **parameters):
    body = {"inputs": text, "parameters": {"max_new_tokens": count, **parameters}}
    return server.invoke(body | {"adapters": adapter})


def text_of(reply):
    return answer(reply)["generated_text"]


def stream_events(reply):
    """Server-sent events or JSON Lines, whichever the reply says that it is."""
    assert reply.status_code == 200, reply.text
    if reply.headers["Content-Type"] == "application/jsonlines":
        return [json.loads(line) for line in reply.content.decode().split("\n")[:-1]]
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    *events, end = reply.content.decode().split("\n\n")
    assert end == "" and all(event.startswith("data: ") for event in events)
    return [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]
