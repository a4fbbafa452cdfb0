"""What is peculiar to Phi-3, Gemma 3 and ModernBERT, against transformers and PEFT."""

import copy
import json
from functools import partial

import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import decoders, encoders, gpu_cases, shards
from support.decoders import assert_agrees, check, complete, edit_json, ids_of, prompt_ids, scored
from support.encoders import LONG, TEXTS, ask, assert_same, pipeline
from support.server import answer
from test_precision import INT8, snapped
from tokenizers import normalizers, pre_tokenizers, processors

load_decoder = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)


def respell(folder, without, **changes):
    """None is written as null, which need not mean what an absent key does."""
    fields = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in fields.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


# Phi-3 and Gemma 3. test_checkpoints.py runs each of decoders.KINDS as transformers saves it today.

# Published checkpoints name code of their own, which transformers does not need.
OLD_PHI3 = {
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    "attention_bias": False,
    "rope_theta": 500.0,
}
OLD_GEMMA3 = {
    "cache_implementation": "hybrid",
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 40.0,
}
SPELLINGS = {
    "phi3": ("phi3", OLD_PHI3 | {"rope_scaling": None}),
    **{
        f"phi3 {name}": (
            "phi3 longrope",
            OLD_PHI3 | {"rope_scaling": {"type": name, **decoders.FACTORS}},
        )
        for name in ("longrope", "su", "yarn")
    },
    "phi4 mini": (
        "phi4 mini",
        OLD_PHI3
        | {
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": [1] * 3, "long_factor": [3] * 3},
            "sliding_window": 262144,
        },
    ),
    "gemma3": ("gemma3", OLD_GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3 unscaled": ("gemma3 one kv head", OLD_GEMMA3 | {"rope_scaling": None}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_decoders_config_as_it_was_published(berth, tmp_path, name):
    kind, old = SPELLINGS[name]
    newer = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    folder = respell(decoders.save(tmp_path / "m", kind), newer, **old)
    server, reference = berth.serve(folder), load_decoder(folder)
    for length in (18, 40):
        check(server, reference, prompt_ids(length))
    assert not server.warnings()


@pytest.mark.parametrize(
    ("kind", "needed"), [("phi3 longrope", "pad_token_id"), ("gemma3 defaults", "sliding_window")]
)
def test_a_decoders_config_that_leaves_out_all_it_can(berth, tmp_path, kind, needed):
    folder = decoders.save(tmp_path / "m", kind)
    sizes = ["vocab_size", *decoders.SIZES.keys() - {"num_key_value_heads"}]
    fields = json.loads((folder / "config.json").read_text())
    respell(folder, fields.keys() - {"architectures", "model_type", needed, *sizes})
    check(berth.serve(folder), load_decoder(folder), prompt_ids(40))


@pytest.mark.parametrize("kind", ["phi3 longrope", "phi4 mini"])
def test_phi3_starts_again_when_a_generation_outgrows_its_original_length(berth, tmp_path, kind):
    """transformers drops its cache there, so that every position has the long factors."""
    server, reference = berth.serve(decoders.save(tmp_path / "m", kind)), decoders.model(kind)
    prompts = [prompt_ids(length) for length in (20, 31, 32, 33)]
    choices = complete(server, scored(prompts, 20, echo=False))["choices"]
    options = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": None}
    for choice, prompt in zip(choices, prompts, strict=True):
        wanted = reference.generate(
            torch.tensor([prompt]), output_logits=True, return_dict_in_generate=True, **options
        )
        assert ids_of(choice) == wanted.sequences[0, len(prompt) :].tolist()
        best = torch.cat(wanted.logits).log_softmax(-1).amax(-1).tolist()
        assert_same(choice["logprobs"]["token_logprobs"], best, decoders.TOLERANCE)


def test_what_gemma3_does_not_implement_is_refused_by_name(berth, tmp_path):
    folder = decoders.save(tmp_path / "m", "gemma3")
    edit_json(folder / "config.json", use_bidirectional_attention=True)
    assert "use_bidirectional_attention" in berth.fails(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types has nothing for layer 1"),
        ("gemma3", {"sliding_window": 0}, "sliding_window cannot be 0"),
        ("gemma3", {"query_pre_attn_scalar": -4}, "query_pre_attn_scalar cannot be -4"),
        ("gemma3", {"rms_norm_eps": -1}, "rms_norm_eps cannot be -1"),
        ("llama", decoders.rope("linear"), "linear needs a factor"),
        ("llama", decoders.rope("linear", factor=0), "linear gives angles"),
        ("phi3", decoders.rope("default", partial_rotary_factor=1.5), "factor cannot be 1.5"),
        (
            "phi3 longrope",
            decoders.rope("longrope", **decoders.FACTORS | {"long_factor": [0] * 4}),
            "longrope gives angles",
        ),
        ("modernbert", {"is_causal": True}, "is_causal"),
        ("modernbert", {"classifier_pooling": "max"}, "not cls or mean"),
        ("modernbert", {"num_attention_heads": 3}, "3, does not divide hidden_size"),
    ],
)
def test_an_impossible_config_is_refused_by_its_key(berth, tmp_path, kind, changes, words):
    if kind == "modernbert":
        folder = encoders.save(tmp_path / "m", encoders.model(kind))
    else:
        folder = decoders.save(tmp_path / "m", kind)
    edit_json(folder / "config.json", **changes)
    assert words in berth.fails(folder)


def test_a_null_local_theta_is_modernberts_global_one(berth, tmp_path):
    """As transformers 4 has it."""
    same = {"rope_type": "default", "rope_theta": 7.0}
    ropes = {"full_attention": same, "sliding_attention": same}
    reference = encoders.model("modernbert", rope_parameters=ropes)
    path = encoders.save(tmp_path / "m", reference) / "config.json"
    edit_json(path, rope_parameters=None, global_rope_theta=7.0)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"local_rope_theta": None}))
    wanted = encoders.pipeline("text-classification", reference)(encoders.TEXTS)
    assert_same(answer(encoders.ask(berth.serve(path.parent), encoders.TEXTS)), wanted)


def test_an_unfinished_character_takes_nothing_from_the_prompt(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m", like_sentencepiece=True))
    first_byte = decoders.tokenizer(True).convert_tokens_to_ids("<0xF0>")
    for prompt in ["How", "How\n", "😀😀😀😀"]:
        body = {"prompt": prompt, "max_tokens": 1, "logit_bias": {first_byte: 100}}
        assert decoders.complete(server, body)["choices"][0]["text"] == "\ufffd"


@pytest.mark.parametrize(("kind", "name"), [("phi3", "Llama"), ("gemma3", "Gemma")])
def test_a_decoders_tokenizer_marks_spaces_as_transformers_does(berth, tmp_path, kind, name):
    """Phi-3 names Llama's class, and yet transformers follows its tokenizer.json."""
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    raw.add_special_tokens(special)
    raw.normalizer = normalizers.Replace(" ", "▁")
    if kind == "phi3":
        raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), raw.normalizer])
    else:
        raw.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        raw.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    decoders.model(kind).save_pretrained(folder := tmp_path / "m")
    raw.save(str(folder / "tokenizer.json"))
    config = dict(zip(["unk_token", "bos_token", "eos_token"], special, strict=True))
    config |= {"tokenizer_class": f"{name}Tokenizer", "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    words, server = transformers.AutoTokenizer.from_pretrained(folder), berth.serve(folder)
    for prompt in ("a b</s>a é", " a<s> b  a"):
        [choice] = complete(server, scored(prompt, 1))["choices"]
        assert ids_of(choice)[:-1] == words.encode(prompt)


DECODERS = ["phi3", "phi4 mini", "gemma3"]
# Longer than each window, and than Phi-3's original length.
PROMPT = prompt_ids(35)
ENDS = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "dora ends": {"target_modules": ENDS, "use_dora": True},
    "tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"target_modules": ["o_proj"], "trainable_token_indices": PROMPT[-3:]},
    "saved embedding": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]},
    "norms": {
        "target_modules": ["o_proj"],
        "modules_to_save": ["norm", "post_attention_layernorm", "k_norm"],
    },
}


def with_adapters(folder, base, names, **config):
    """Saves the model and these adapters, and returns the reference for each name."""
    base.save_pretrained(folder)
    decoders.tokenizer().save_pretrained(folder)
    return {"": base} | {
        name: decoders.save_adapter(
            folder / "adapters" / name, base, seed, **ADAPTERS[name], **config
        )
        for seed, name in enumerate(names, 1)
    }


def check_together(server, references, tolerance=decoders.TOLERANCE):
    body = scored([PROMPT] * len(references), adapters=list(references))
    choices = decoders.complete_together(server, body)["choices"]
    for choice, (name, reference) in zip(choices, references.items(), strict=True):
        print(name, assert_agrees(choice, reference, PROMPT, tolerance=tolerance))


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoders_adapters_alone_and_in_one_batch(berth, tmp_path, kind):
    references = with_adapters(tmp_path / "m", decoders.model(kind), ADAPTERS)
    server = berth.serve(tmp_path / "m")
    base = decoders.logprobs(references[""], PROMPT, [0])
    for name, reference in references.items():
        print(name, check(server, reference, PROMPT, 3, model=name))
        assert not name or (decoders.logprobs(reference, PROMPT, [0]) - base).abs().max() > 0.1
    check_together(server, references)


def test_sliding_layers_free_their_blocks_beside_full_ones(berth, tmp_path):
    gpu_cases.check_windows(berth.serve, tmp_path / "m")


@pytest.mark.parametrize("kind", ["phi3", "gemma3"])
def test_two_shards_with_adapters(berth, tmp_path, kind):
    shards.assert_shards_agree(berth, tmp_path / "m", kind, [["cpu", "cpu"]])


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_in_int8(berth, tmp_path, monkeypatch, kind):
    """The references round what int8 keeps in FP16: the KV cache and the adapters."""
    update = transformers.Cache.update

    def rounding(cache, keys, values, *others, **named):
        return update(cache, keys.half().float(), values.half().float(), *others, **named)

    monkeypatch.setattr(transformers.Cache, "update", rounding)
    base = snapped(decoders.model(kind))
    references = with_adapters(tmp_path / "m", base, ["plain", "dora"], held_by=torch.float16)
    check_together(berth.serve(tmp_path / "m", INT8), references, 5e-3)


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_in_a_half_type(berth, tmp_path, kind):
    names = ["plain", "dora", "embedding", "tokens", "norms"]
    references = with_adapters(tmp_path / "m", decoders.model(kind), names)
    server = berth.serve(tmp_path / "m", "--dtype=fp16")
    assert check(server, references[""], PROMPT, tolerance=0.05) > 1e-4
    check_together(server, references, 0.1)


@pytest.mark.parametrize("kind", DECODERS)
def test_weights_that_are_published_in_bf16_lose_nothing(berth, tmp_path, kind):
    """Gemma adds one to each norm's weight and scales its embedding, which BF16 would round."""
    folder = decoders.save(tmp_path / "m", kind)
    copy.deepcopy(decoders.model(kind)).bfloat16().save_pretrained(folder)
    check(berth.serve(folder), load_decoder(folder), PROMPT)


# ModernBERT. test_encoders.py and test_encoder_adapters.py run it as one of encoders.FAMILIES.

modernbert = partial(encoders.model, "modernbert")
# Shorter than the window, about as long, and far longer.
RAGGED = ["", "no", "Ada Lovelace lives", "Ada Lovelace lives in London, and", *TEXTS[:3]]
MASKED = ["[MASK]", "Ada [MASK] in", f"[MASK] {TEXTS[1]}", f"{TEXTS[0]} [MASK]"]
LOGITS = {"top_k": None, "function_to_apply": "none"}


def assert_classifies(server, reference, adapter=None, tolerance=encoders.TOLERANCE):
    wanted = pipeline("text-classification", reference)(RAGGED, **LOGITS)
    assert_same(answer(ask(server, RAGGED, adapter, **LOGITS)), wanted, tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {"classifier_pooling": "cls"},
        {"classifier_pooling": "mean"},
        {"norm_bias": True},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"classifier_bias": True},
        {"hidden_activation": "silu", "classifier_activation": "relu", "norm_eps": 0.01},
        # The first layer lacks its first norm, whatever it attends to.
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "local_attention": 7},
        decoders.two_ropes(),
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_modernbert_classifies_texts_of_all_lengths_in_one_batch(berth, tmp_path, changes):
    built = modernbert(**copy.deepcopy(changes))
    server = berth.serve(encoders.save(tmp_path / "m", built))
    assert_classifies(server, built)
    assert server.forward_calls() == 1 and not server.warnings()


@pytest.mark.parametrize(
    "changes",
    [
        {"decoder_bias": False},
        {"tie_word_embeddings": False, "norm_bias": True, "classifier_bias": True},
    ],
)
def test_modernbert_fills_masks_with_each_kind_of_head(berth, tmp_path, changes):
    built = modernbert("fill-mask", **changes)
    server = berth.serve(encoders.save(tmp_path / "m", built))
    assert_same(answer(ask(server, MASKED)), pipeline("fill-mask", built)(MASKED))
    assert not server.warnings()


def test_modernberts_config_as_it_was_published(berth, tmp_path):
    old = {"global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 40.0}
    unread = {"layer_norm_eps": 0.5, "position_embedding_type": "absolute"}
    folder = encoders.save(tmp_path / "m", modernbert())
    respell(folder, ["rope_parameters", "layer_types"], **old, **unread)
    reference = encoders.CLASSES["text-classification"].from_pretrained(folder)
    assert_classifies(berth.serve(folder), reference)


@pytest.mark.parametrize("task", ["text-classification", "fill-mask"])
def test_modernberts_config_that_leaves_out_all_it_can(berth, tmp_path, task):
    folder = encoders.save(tmp_path / "m", modernbert(task))
    sizes = ["vocab_size", *decoders.SIZES, "local_attention", "pad_token_id", "id2label"]
    fields = json.loads((folder / "config.json").read_text())
    respell(folder, fields.keys() - {"architectures", "model_type", *sizes})
    reference = pipeline(task, encoders.CLASSES[task].from_pretrained(folder))
    assert_same(answer(ask(berth.serve(folder), MASKED)), reference(MASKED))


@torch.no_grad()
def best_span(reference, question, context):
    """As transformers 4 scores a span. No version has both that pipeline and this model."""
    inputs = encoders.tokenizer(reference.config.model_type)(question, context, return_tensors="pt")
    output = reference(**inputs)
    inside = torch.tensor([part == 1 for part in inputs.sequence_ids()])
    # The first token stands for "no answer", and takes its share.
    counted = inside | (torch.arange(len(inside)) == 0)
    starts, ends = (
        logits[0].masked_fill(~counted, -torch.inf).softmax(0) * inside
        for logits in (output.start_logits, output.end_logits)
    )
    scores = torch.outer(starts, ends).triu().tril(14)
    first, last = divmod(scores.argmax().item(), len(inside))
    start, end = inputs.token_to_chars(first).start, inputs.token_to_chars(last).end
    return {"score": scores.max().item(), "start": start, "end": end, "answer": context[start:end]}


def assert_answers(server, reference, adapter=None):
    for context in TEXTS[:2]:
        inputs = {"question": "where?", "context": context}
        reply = ask(server, inputs, adapter, align_to_words=False)
        assert_same(answer(reply), best_span(reference, **inputs))


def test_modernbert_answers_questions(berth, tmp_path):
    built = modernbert("question-answering")
    assert_answers(berth.serve(encoders.save(tmp_path / "m", built)), built)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernbert_embeds_sentences(berth, tmp_path, pooling):
    plain = encoders.save(tmp_path / "plain", modernbert("feature-extraction"))
    steps = [modules.Transformer(str(plain)), modules.Pooling(32, pooling), modules.Normalize()]
    reference, texts = SentenceTransformer(modules=steps, device="cpu"), [*RAGGED, LONG]
    reference.save(str(tmp_path / "m"), create_model_card=False)
    assert_same(answer(ask(berth.serve(tmp_path / "m"), texts)), reference.encode(texts))


def test_adapters_for_each_task_on_modernberts_masked_model(berth, tmp_path):
    base = modernbert("fill-mask")
    folder, text = encoders.save(tmp_path / "m", base), MASKED[2]
    kinds = {
        # These two read the base's own head.dense and head.norm, and the next two change them.
        "labels": ("text-classification", {}),
        "tagger": ("token-classification", {"use_dora": True}),
        "all linear": ("text-classification", {"target_modules": "all-linear"}),
        "own head": ("text-classification", {"modules_to_save": ["head", "final_norm"]}),
        "states": ("feature-extraction", {}),
        "filler": ("fill-mask", {"target_modules": "all-linear"}),
    }
    wanted = {None: pipeline("fill-mask", base)(text)}
    for seed, (name, (task, lora)) in enumerate(kinds.items(), 1):
        merged = encoders.save_adapter(folder / "adapters" / name, base, task, None, seed, **lora)
        wanted[name] = pipeline(task, merged)(text)
    # PEFT looks for a layer named qa_outputs, and would not save this one by itself.
    reader = encoders.save_adapter(
        folder / "adapters/reader", base, "question-answering", modules_to_save=["classifier"]
    )
    server = berth.serve(folder, "--max-batch-delay=300ms")
    replies = server.batched([partial(ask, server, text, name) for name in wanted], 2)
    for reply, own in zip(replies, wanted.values(), strict=True):
        assert_same(answer(reply), own)
    assert_answers(server, reader, "reader")


@pytest.mark.parametrize(("flag", "tolerance"), [("--dtype=fp16", 1e-2), (INT8, 1e-3)])
def test_modernbert_and_an_adapter_in_fewer_bits(berth, tmp_path, flag, tolerance):
    folder = encoders.save(tmp_path / "m", base := snapped(modernbert()))
    merged = encoders.save_adapter(
        folder / "adapters/a", base, "text-classification", held_by=torch.float16
    )
    server = berth.serve(folder, flag)
    assert_classifies(server, base, None, tolerance)
    assert_classifies(server, merged, "a", tolerance)
