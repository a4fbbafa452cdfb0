"""A tiny random Whisper."""

import json

import torch
import transformers

from support import decoders, seq2seq
from support.decoders import shake


def tiny(folder):
    """Its windows last two seconds. Returns it with its feature extractor."""
    model = json.loads(decoders.tokenizer().backend_tokenizer.to_str())["model"]
    words = transformers.WhisperTokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]])
    names = [
        "startoftranscript",
        "en",
        "de",
        "fr",
        "translate",
        "transcribe",
        "startofprev",
        "notimestamps",
    ]
    words.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    words.add_tokens([f"<|{step / 50:.2f}|>" for step in range(101)])
    ids = {name: words.convert_tokens_to_ids(f"<|{name}|>") for name in ["endoftext", *names]}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {key: value for key, value in seq2seq.BART.items() if key != "max_position_embeddings"}
    sizes |= {"max_source_positions": 100, "max_target_positions": 40, "num_mel_bins": 24}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=len(words), **sizes, **tokens)
    built = transformers.WhisperForConditionalGeneration(config).eval()
    shake(built.parameters(), 6)
    built.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=40,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de", "fr")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        max_initial_timestamp_index=20,
        suppress_tokens=[ids[name] for name in names[:-1]],
        begin_suppress_tokens=[ids["endoftext"]],
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=24, chunk_length=2)
    built.save_pretrained(folder)
    transformers.WhisperProcessor(extractor, words).save_pretrained(folder)
    return built, extractor
