"""Tiny random encoders and their adapters, and what transformers makes of them."""

import copy
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers

from support.decoders import shake

TOLERANCE = 1e-4
FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"]
FAMILIES += ["mpnet", "deberta-v2", "nomic_bert", "gte"]
TEXTS = [
    "Ada Lovelace lives in London, and works for the Analytical Engine Company.",
    "Zoë’s café in São Paulo isn't naïve: Dvořák plays at 9.30!",  # noqa: RUF001
    "我住在北京 and 東京タワー is tall 🙂 🎉 said Amélie",
    "no",
]
LONG = " ".join(TEXTS * 6)
POSITIONS = 66
CLASSES = {
    "text-classification": transformers.AutoModelForSequenceClassification,
    "token-classification": transformers.AutoModelForTokenClassification,
    "question-answering": transformers.AutoModelForQuestionAnswering,
    "fill-mask": transformers.AutoModelForMaskedLM,
    "feature-extraction": transformers.AutoModel,
}
LABELS = {
    "text-classification": ["contradiction", "neutral", "entailment"],
    "token-classification": ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"],
}
TASK_TYPES = {
    "text-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
    "feature-extraction": "FEATURE_EXTRACTION",
    "fill-mask": None,
}
# The first and the last layer see the whole text, and the others five tokens to each side.
MODERNBERT = {"num_hidden_layers": 4, "local_attention": 10}
TARGETS = {"distilbert": ["q_lin", "v_lin", "lin1"], "modernbert": ["Wqkv", "Wo", "Wi"]}
TARGETS |= {"mpnet": ["q", "v"], "deberta-v2": ["query_proj", "key_proj"]}
TARGETS |= dict.fromkeys(["nomic_bert", "gte"], ("q_proj", "v_proj", "gate_proj"))
# As the published v3, with buckets that a short text outgrows.
DEBERTA = {
    "relative_attention": True,
    "position_biased_input": False,
    "position_buckets": 12,
    "max_relative_positions": 30,
    "pos_att_type": "p2c|c2p",
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}


@functools.cache
def tokenizer(family):
    """It has learned only the first two texts, so the third has unknown tokens."""
    corpus, options = [TEXTS[0], TEXTS[1], "This example is about where"], {"show_progress": False}
    family = {"nomic_bert": "bert", "gte": "xlm-roberta"}.get(family, family)
    if family == "mpnet":
        raw, special = tokenizers.BertWordPieceTokenizer(), ["<s>", "<pad>", "</s>", "[UNK]"]
        raw.train_from_iterator(corpus, 130, 1, special_tokens=[*special, "<mask>"], **options)
        words = transformers.MPNetTokenizer(raw.get_vocab())
    elif family in ("bert", "distilbert"):
        raw = tokenizers.BertWordPieceTokenizer(lowercase=family == "bert")
        raw.train_from_iterator(corpus, 130, 1, **options)
        kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        words = kind(raw.get_vocab(), do_lower_case=family == "bert")
    elif family == "roberta":
        raw, special = tokenizers.ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>"]
        raw.train_from_iterator(corpus, 340, 1, special_tokens=[*special, "<mask>"], **options)
        merges = [tuple(pair) for pair in json.loads(raw.to_str())["model"]["merges"]]
        words = transformers.RobertaTokenizer(raw.get_vocab(), merges)
    elif family == "modernbert":
        # As the published one: special tokens come last, and a word's offsets include its space.
        raw = tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc")
        raw.train_from_iterator(corpus, 335, 1, **options)
        names = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad")}
        raw.add_special_tokens([*names.values(), tokenizers.AddedToken("[MASK]", lstrip=True)])
        ends = [(token, raw.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
        raw.post_processor = tokenizers.processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", ends
        )
        words = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(raw.to_str()),
            model_input_names=["input_ids", "attention_mask"],
            clean_up_tokenization_spaces=True,
            mask_token="[MASK]",
            **names,
        )
    else:
        text = "▁" + "▁".join(corpus).replace(" ", "▁")
        pieces = sorted({*text, *(f"▁{word[:4]}" for word in text.split("▁"))})
        if family == "deberta-v2":
            special = [(piece, 0.0) for piece in ("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]")]
            words = transformers.DebertaV2Tokenizer(special + [(piece, -1.0) for piece in pieces])
        else:
            pieces = ["<s>", "<pad>", "</s>", "<unk>", *pieces, "<mask>"]
            words = transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
    words.model_max_length = POSITIONS - 2
    return words


def model(family="bert", task="text-classification", labels=None, seed=0, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 48
    if labels := labels or LABELS.get(task):
        sizes["id2label"] = dict(enumerate(labels))
        sizes["label2id"] = {name: index for index, name in enumerate(labels)}
    words = tokenizer(family)
    if family == "modernbert":
        sizes |= MODERNBERT | dict.fromkeys(["bos_token_id", "cls_token_id"], words.cls_token_id)
        sizes |= dict.fromkeys(["eos_token_id", "sep_token_id"], words.sep_token_id)
    if family == "deberta-v2":
        sizes |= DEBERTA
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(words),
        pad_token_id=words.pad_token_id,
        **{"max_position_embeddings": POSITIONS} | sizes | changes,
    )
    torch.manual_seed(seed)
    built = CLASSES[task].from_config(config).eval()
    shake(built.parameters(), seed)
    return built


def save(folder, built):
    built.save_pretrained(folder)
    tokenizer(built.config.model_type).save_pretrained(folder)
    return folder


def pipeline(task, built):
    return transformers.pipeline(task, built, tokenizer=tokenizer(built.config.model_type))


def save_adapter(folder, base, task, labels=None, seed=1, names=True, held_by=None, **lora):
    """Trains nothing, but saves what PEFT would. Returns the merged model."""
    family = base.config.model_type
    own = model(family, task, labels, seed)
    own.base_model.load_state_dict(base.base_model.state_dict(), strict=False)
    if task == "fill-mask":
        own = copy.deepcopy(base)
    if names:
        own.config.save_pretrained(folder)
    usual = TARGETS.get(family, ["query", "value"])
    config = {"r": 4, "target_modules": usual, "task_type": TASK_TYPES[task]} | lora
    if family == "modernbert":
        if config["target_modules"] == ["word_embeddings"]:
            config["target_modules"] = ["tok_embeddings"]
        # Every task shares the layer before the classifier, which PEFT saves only if told to.
        if hasattr(own, "head") and hasattr(base, "head"):
            own.head.load_state_dict(base.head.state_dict())
        elif hasattr(own, "head"):
            config.setdefault("modules_to_save", ["head"])
    if family in ("deberta-v2", "nomic_bert", "gte") and task == "text-classification":
        # Only their classifiers have a pooler, which PEFT saves only if told to.
        owner = "" if family == "deberta-v2" else f"{own.base_model_prefix}."
        if f"{owner}pooler.dense.weight" in base.state_dict():
            pooler = base.get_submodule(f"{owner}pooler")
            own.get_submodule(f"{owner}pooler").load_state_dict(pooler.state_dict())
        else:
            config.setdefault("modules_to_save", ["pooler"])
    adapted = peft.get_peft_model(own, peft.LoraConfig(**config))
    shake([each for each in adapted.parameters() if each.requires_grad], seed, held_by)
    adapted.save_pretrained(folder)
    return adapted.eval().merge_and_unload()


ASK = """
import json, sys, transformers
assert transformers.__version__.startswith("4."), "make venv installs the container's transformers"
ask = transformers.pipeline("question-answering", sys.argv[1], device="cpu")
print(json.dumps([ask(inputs, **parameters) for inputs, parameters in json.load(sys.stdin)]))
"""


def container_answers(folder, requests):
    """From transformers 4, since later ones have no question-answering pipeline."""
    env = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "container"))}
    command, text = [sys.executable, "-c", ASK, str(folder)], json.dumps(requests)
    done = subprocess.run(command, input=text, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_same(actual, wanted, tolerance=TOLERANCE):
    """The same shape, keys in the same order, the same text, and close numbers."""
    if isinstance(wanted, dict):
        assert list(actual) == list(wanted)
        assert_same(list(actual.values()), list(wanted.values()), tolerance)
    elif isinstance(wanted, list | np.ndarray):
        assert isinstance(actual, list) and len(actual) == len(wanted), (actual, wanted)
        for own, other in zip(actual, wanted, strict=True):
            assert_same(own, other, tolerance)
    elif isinstance(wanted, float | np.floating):
        assert actual == pytest.approx(float(wanted), abs=tolerance, rel=0)
    else:
        assert actual == wanted


def ask(server, inputs, adapter=None, **parameters):
    return server.invoke({"inputs": inputs, "parameters": parameters, "adapters": adapter})
