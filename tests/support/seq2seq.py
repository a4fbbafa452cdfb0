"""Tiny random models with an encoder and a decoder, and their adapters."""

import copy
import functools
import io
import json
import tempfile
import warnings
from pathlib import Path

import peft
import sentencepiece
import torch
import transformers

from support import encoders
from support.decoders import STORY, shake

TEXTS = ["Ada Lovelace lives in London.", "no", STORY * 2, "Zoë  plays at 9.30!"]
FOREIGN = ["Wie ist das Wetter heute? Der schnelle braune Fuchs springt über den faulen Hund."]
T5 = {"d_model": 32, "d_kv": 10, "d_ff": 45, "num_heads": 4, "num_layers": 2}
T5 |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 24}
T5 |= {"decoder_start_token_id": 0}
BART = {"d_model": 32, "encoder_layers": 3, "decoder_layers": 2, "max_position_embeddings": 200}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 40, "decoder_ffn_dim": 45}
KINDS = {
    "t5": ("t5", T5),
    "flan-t5": (
        "t5",
        T5
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        | {"num_decoder_layers": 3, "relative_attention_num_buckets": 32}
        | {"relative_attention_max_distance": 128},
    ),
    "bart": ("bart", BART),
    "marian": ("marian", BART | {"scale_embedding": True, "activation_function": "swish"}),
}


def pieces(texts, **options):
    """The bytes of a SentencePiece model."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 9),
        model_writer=(file := io.BytesIO()),
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **options,
    )
    return file.getvalue()


def t5_pieces():
    return pieces(TEXTS, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def tokenizer(family):
    if family == "bart":
        return encoders.tokenizer("roberta")
    (folder := Path(scratch().name, family)).mkdir()
    if family == "t5":
        (folder / "spiece.model").write_bytes(t5_pieces())
        return transformers.T5Tokenizer.from_pretrained(folder, model_max_length=40)
    names = {"</s>": 0, "<unk>": 1, ">>deu<<": 2}
    for name, texts in [("target.spm", FOREIGN), ("source.spm", TEXTS)]:
        (folder / name).write_bytes(pieces(texts))
        model = sentencepiece.SentencePieceProcessor(model_file=str(folder / name))
        for index in range(3, len(model)):
            names.setdefault(model.id_to_piece(index), len(names))
    (folder / "vocab.json").write_text(json.dumps(names | {"<pad>": len(names)}))
    files = [str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")]
    with warnings.catch_warnings(action="ignore"):
        return transformers.MarianTokenizer(*files)


def model(kind, auto=transformers.AutoModelForSeq2SeqLM, **changes):
    family, sizes = KINDS[kind]
    words = tokenizer(family)
    if family == "marian":
        sizes = sizes | dict.fromkeys(["pad_token_id", "decoder_start_token_id"], len(words) - 1)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(words), **sizes | changes)
    torch.manual_seed(0)
    built = auto.from_config(config).eval()
    if kind == "flan-t5":
        built.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(built.lm_head.weight))
    shake([each for each in built.parameters() if each.requires_grad], 3)
    if hasattr(built, "final_logits_bias"):
        shake([built.final_logits_bias], 4)
    return built


def save(folder, built):
    built.save_pretrained(folder)
    tokenizer(built.config.model_type).save_pretrained(folder)
    return folder


def save_adapter(folder, base, seed=1, **lora):
    """Returns PEFT's model."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()
        shake([each for each in adapted.parameters() if each.requires_grad], seed)
        adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@torch.no_grad()
def rewrite(built, text, truncation=False, **options):
    """The texts that transformers' own generate makes."""
    words = tokenizer(built.config.model_type)
    ids = words(text, return_tensors="pt", truncation=truncation).input_ids
    # Its cache has the encoder's number of layers, which need not be the decoder's.
    output = built.generate(input_ids=ids, use_cache=False, **options)
    return words.batch_decode(output, skip_special_tokens=True)
