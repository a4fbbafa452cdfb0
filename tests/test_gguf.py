"""A GGUF file answers as the floats that it stands for do in transformers and PEFT."""

import copy
import io
import math
import struct
from functools import partial
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
import transformers
from gguf import GGMLQuantizationType as Type
from support import decoders, gguf_files, quantised
from support.decoders import check, complete, ids_of, prompt_ids, scored
from support.server import answer

MIXED = [Type.Q4_K, Type.Q6_K, Type.F16, Type.Q5_K, Type.Q8_0]
TEXTS = ["It's 12345 o'clock,  naïve 😀\n\n\tx=1", " How is the weather?", "a"]


def wide(kind="llama"):
    """A K type's block has 256 values."""
    return quantised.model(kind, hidden_size=256, intermediate_size=512, head_dim=64)


@pytest.mark.parametrize(
    "name", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
)
def test_each_type(berth, tmp_path, name):
    reference = gguf_files.save(file := tmp_path / "m.gguf", wide(), [Type[name]])
    server = berth.serve(file)
    check(server, reference, prompt_ids(21))
    assert not server.warnings()


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--devices=cpu,cpu", "--tensor-parallel=2"],
        pytest.param(["--gpu-kernels=emulated", "--dtype=fp32"], marks=pytest.mark.emulated),
    ],
    ids=["cpu", "shards", "gpu"],
)
def test_mixed_types_in_parts_with_an_adapter(berth, tmp_path, flags):
    folder = tmp_path / "m"
    reference = gguf_files.save(folder / "m.gguf", wide("tied"), MIXED, split_max_tensors=9)
    assert len(list(folder.glob("*.gguf"))) == 3
    (folder / "mmproj-F16.gguf").write_text("never read")
    adapted = decoders.save_adapter(folder / "adapters/a", reference, lora_alpha=1, use_dora=True)
    server = berth.serve(folder, *flags, env=decoders.COMPILER)
    check(server, reference, prompt_ids(21))
    check(server, adapted, prompt_ids(21), model="a")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("biased", {}),
        ("llama3", {}),
        ("yarn", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("phi4 mini", {}),
        ("granite", {}),
        ("olmo2", {}),
        ("gemma2", {"query_pre_attn_scalar": 12}),
        ("gemma3", {"query_pre_attn_scalar": 12}),
        (
            "smollm3",
            {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "sliding_window": None}
            | {"layer_types": ["full_attention"] * 4},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_architecture(berth, tmp_path, kind, changes):
    """`changes` are what a file has no key for."""
    config = copy.deepcopy(decoders.model(kind).config)
    config.update(changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    decoders.shake(model.parameters(), 1)
    reference = gguf_files.save(file := tmp_path / "m.gguf", model)
    check(berth.serve(file), reference, prompt_ids(35))


def tokens(server, text):
    return ids_of(complete(server, scored(text, 1))["choices"][0])[:-1]


def test_a_published_tokenizer_and_its_template(berth, tmp_path):
    words = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    add = partial(gguf_files.add_bytes_tokenizer, words=words, cutting="smollm")
    base = quantised.model(vocab_size=len(words))
    reference = gguf_files.save(file := tmp_path / "m.gguf", base, add_tokenizer=add)
    server = berth.serve(file)
    for text in [*TEXTS, "<|im_start|>user", topics["execmodel"][:1000]]:
        assert tokens(server, text) == words.encode(text)
    messages = [{"role": "user", "content": "Hello"}]
    body = {"messages": messages, "max_tokens": 5, "temperature": 0}
    [choice] = answer(server.post("/v1/chat/completions", json=body))["choices"]
    prompt = words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert choice["message"]["content"] == decoders.greedy(reference, prompt, 5, words)


def test_a_sentencepiece_vocabulary(berth, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["execmodel"].splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    words = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(words.id_to_piece(list(range(600))))
        writer.add_token_scores(words.get_score(list(range(600))))
        writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (600 - len(kinds)))
        writer.add_bos_token_id(1)

    gguf_files.save(file := tmp_path / "m.gguf", quantised.model(vocab_size=600), add_tokenizer=add)
    server = berth.serve(file)
    for text in [*TEXTS, topics["naming"][:700]]:
        assert tokens(server, text) == words.encode(text, add_bos=True)


def test_what_cannot_be_read_is_named(berth, tmp_path):
    gguf_files.save(file := tmp_path / "m/m.gguf", wide(), [Type.TQ2_0])
    assert "is TQ2_0, which is not implemented" in berth.fails(file)
    gguf_files.save(file, decoders.model())
    whole = file.read_bytes()
    # The value follows its key and its type.
    base = whole.index(b"freq_base") + len("freq_base") + 4
    for contents, words in [
        (whole[:-100], "cut short"),
        (whole[:200], "cut short"),
        (whole[:8] + b"\xff" * 100, "cut short"),
        (b"", "not a little-endian GGUF file"),
        (whole.replace(b"llama", b"mamba"), "the architecture mamba is not implemented"),
        (whole.replace(b"gpt-2", b"other"), "tokenizer.ggml.pre = other is not implemented"),
        (whole.replace(b"freq_base", b"freq_else"), "llama.rope.freq_else is not implemented"),
        (whole.replace(b"blk.1.ffn_up", b"blk.1.ffn_on"), "up_proj.weight is missing"),
        (whole[:base] + struct.pack("<f", math.nan) + whole[base + 4 :], "not finite"),
    ]:
        file.write_bytes(contents)
        assert words in berth.fails(file)
    gguf_files.save(file, wide(), [Type.TQ2_0])
    assert "transformers" not in berth.fails(file, "--pipeline")
    file.with_name("other.gguf").write_bytes(whole)
    assert "any of these could be the model" in berth.fails(file.parent)
