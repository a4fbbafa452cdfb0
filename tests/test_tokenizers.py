"""Ids and decoded text equal transformers', over generated tokenizer files and texts."""

import io
import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from support import decoders, encoders
from support.decoders import STORY, complete, edit_json, ids_of
from support.server import answer

CASES = 40
WORDS = [
    *STORY.split(),
    "Zoë",
    "e\u0301",
    "東京",
    "🙂",
    "12345",
    "isn't",
    " ",
    "  ",
    "\n",
    "\t",
    ".",
    "<s>",
    "</s>",
    "<unk>",
]
EXTRA = ["<|turn|>", "[unused1]", "<tool>", "plainword", "Ünï"]


def texts(seed, count=12):
    chance = random.Random(seed)
    for _ in range(count):
        parts = chance.choices(WORDS + EXTRA * 2, k=chance.randint(1, 9))
        yield "".join(part + chance.choice(["", " "]) for part in parts)
    yield "a<|turn|>b"


def write_json(path, value):
    path.write_text(json.dumps(value))


def save_bytes_vocabulary(folder, chance):
    raw = tokenizers.ByteLevelBPETokenizer()
    raw.train_from_iterator([STORY], 300, 1, False, ["<unk>", "<s>", "</s>"])
    classes = ["GPT2Tokenizer", "Qwen2Tokenizer"]
    if chance.random() < 0.3:
        raw.save_model(str(folder))
    else:
        raw.save(str(folder / "tokenizer.json"))
        classes += ["PreTrainedTokenizerFast", "TokenizersBackend"]
    return chance.choice(classes), raw.get_vocab_size()


def save_pieces(folder, chance):
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 320, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([STORY]), model_writer=(model := io.BytesIO()), **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    if chance.random() < 0.4:
        converted = transformers.LlamaTokenizer.from_pretrained(folder)
        converted.backend_tokenizer.save(str(folder / "tokenizer.json"))
        return chance.choice(["LlamaTokenizer", "PreTrainedTokenizerFast"]), 320
    return chance.choice(["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer"]), 320


def add_tokens(folder, config, size, chance):
    """In one of the places where some version of transformers has saved them."""
    added = list(enumerate(chance.sample(EXTRA, chance.randint(0, 4)), size))
    if chance.random() < 0.6:
        flags = ["special", "lstrip", "rstrip", "normalized", "single_word"]
        config["added_tokens_decoder"] = {
            number: {"content": text} | {flag: chance.random() < 0.4 for flag in flags}
            for number, text in added
        }
    else:
        write_json(folder / "added_tokens.json", {text: number for number, text in added})
    special = [text for _, text in added if chance.random() < 0.3]
    if chance.random() < 0.3:
        write_json(folder / "special_tokens_map.json", {"additional_special_tokens": special})
    elif special:
        config[chance.choice(["additional_special_tokens", "extra_special_tokens"])] = special


def some_switches(names, chance):
    return {name: chance.random() < 0.5 for name in names if chance.random() < 0.5}


def save_decoder(folder, weights, seed):
    chance = random.Random(seed)
    shutil.copytree(weights, folder)
    kind, size = chance.choice([save_bytes_vocabulary, save_pieces])(folder, chance)
    config = {
        "tokenizer_class": kind,
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    config["pad_token"] = config["mask_token"] = "<unk>"
    switches = [
        "add_bos_token",
        "add_eos_token",
        "add_prefix_space",
        "legacy",
        "split_special_tokens",
    ]
    add_tokens(folder, config, size, chance)
    write_json(folder / "tokenizer_config.json", config | some_switches(switches, chance))
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_a_decoders_ids_and_text(berth, tmp_path):
    decoders.model().save_pretrained(tmp_path / "weights")
    wanted = [
        save_decoder(tmp_path / f"all/m{seed}", tmp_path / "weights", seed) for seed in range(CASES)
    ]
    server, differences = berth.serve(tmp_path / "all"), []
    for seed, words in enumerate(wanted):
        echo = {"model": f"m{seed}", "echo": True, "max_tokens": 0}
        for text in texts(seed):
            report = {"prompt": text, "logprobs": 0, "return_tokens_as_token_ids": True}
            [choice] = complete(server, echo | report)["choices"]
            if ids_of(choice) != (ids := words.encode(text)):
                differences.append((seed, text, ids_of(choice), ids))
            [choice] = complete(server, echo | {"prompt": ids})["choices"]
            if choice["text"] != (decoded := words.decode(ids, skip_special_tokens=True)):
                differences.append((seed, ids, choice["text"], decoded))
    assert not differences, "\n".join(map(repr, differences))
    assert not server.warnings("does not know")


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_an_encoders_ids(berth, tmp_path, family):
    model = encoders.model(family, "feature-extraction")
    size = len(encoders.tokenizer(family))
    model.resize_token_embeddings(size + len(EXTRA), mean_resizing=False)
    switches = [
        "do_lower_case",
        "strip_accents",
        "tokenize_chinese_chars",
        "add_prefix_space",
        "split_special_tokens",
    ]
    wanted = []
    for seed in range(CASES // 4):
        folder, chance = encoders.save(tmp_path / f"all/m{seed}", model), random.Random(seed)
        config = some_switches(switches, chance) | {
            "truncation_side": chance.choice(["left", "right"])
        }
        add_tokens(folder, config, size, chance)
        edit_json(folder / "tokenizer_config.json", **config)
        wanted.append(transformers.AutoTokenizer.from_pretrained(folder))
    server = berth.serve(tmp_path / "all")
    for seed, words in enumerate(wanted):
        for text in [*texts(seed, 6), encoders.LONG]:
            with torch.no_grad():
                states = model(**words(text, truncation=True, return_tensors="pt"))[0]
            body = {"inputs": text, "parameters": {"truncation": True}}
            got = torch.tensor(answer(server.post(f"/predictions/m{seed}", json=body)))
            assert got.shape == states.shape and torch.allclose(got, states, atol=1e-3), (
                seed,
                text,
            )
