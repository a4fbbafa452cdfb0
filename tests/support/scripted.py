"""A model that says what a test tells it to, under a published chat template."""

import os
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from support import decoders

MARKS = r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|</?(?:think|tool_call|s)>"
# Qwen's are plain tokens, and the others special.
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
ENDS = "</s> <|im_end|> <|eot_id|> <|end_of_text|> <turn|> <|tool_response> <|call|> <|return|>"


def template(name):
    """From llama.cpp's collection."""
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("LLAMA_CPP is not set, as make test sets it")
    return Path(os.environ["LLAMA_CPP"], f"llama.cpp/models/templates/{name}.jinja").read_text()


def tokenizer(source, **options):
    """A token for each byte and each of the template's marks, so a text has one spelling."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {letter: id for id, letter in enumerate(sorted(bytes_.alphabet()))}
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    raw.pre_tokenizer = bytes_(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    marks = sorted({"<s>", "</s>", *re.findall(MARKS, source)})
    raw.add_tokens([mark for mark in marks if mark in PLAIN])
    raw.add_special_tokens([mark for mark in marks if mark not in PLAIN])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, chat_template=source, bos_token="<s>", eos_token="</s>", **options
    )


def prompt(words, messages, **options):
    options = {"add_generation_prompt": True, "tokenize": False} | options
    return words.apply_chat_template(messages, **options)


def save(folder, words, scripts):
    """After each key of `scripts` it writes the value, and then ends. A longer key wins."""
    decoders.changed("llama", max_position_embeddings=8192).save_pretrained(folder)
    words.save_pretrained(folder)
    biases = []
    for cue, text in scripts.items():
        before, own = words.encode(cue), [*words.encode(text), words.eos_token_id]
        biases += [[before + own[: end + 1], 100.0 * len(before)] for end in range(len(own))]
    ends = [words.get_vocab()[end] for end in ENDS.split() if end in words.get_vocab()]
    decoders.edit_json(folder / "generation_config.json", sequence_bias=biases, eos_token_id=ends)
    return folder
