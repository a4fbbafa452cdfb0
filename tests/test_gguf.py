"""A GGUF file answers as the floats that it stands for do in transformers and PEFT."""

import io
import json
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
    assert "ends in -00001-of-00003" in berth.fails(folder / "m-00002-of-00003.gguf")
    (folder / "mmproj-F16.gguf").write_text("never read")
    adapted = decoders.save_adapter(folder / "adapters/a", reference, lora_alpha=1, use_dora=True)
    server = berth.serve(folder, *flags, env=decoders.COMPILER)
    check(server, reference, prompt_ids(21))
    check(server, adapted, prompt_ids(21), model="a")


NEOX = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
}
# The converter cuts off Gemma's rows past the last token.
NO_PADDING = {"vocab_size": len(decoders.tokenizer())}
# With what a file has no key for.
ARCHITECTURES = {
    "biased": {},
    "bloom": {},
    "gemma2": {"query_pre_attn_scalar": 12},
    "gemma3": NO_PADDING
    | {"query_pre_attn_scalar": 12, "num_hidden_layers": 7, "layer_types": None},
    "gemma4 small": NO_PADDING,
    "gemma4 experts": NO_PADDING
    | {"enable_moe_block": False, "num_experts": None, "top_k_experts": None},
    "gpt2": {},
    "gpt-neox": NEOX,
    "gpt-neox in turn": {},
    "granite": {},
    "llama3": {},
    "ministral3": {},
    "olmo2": {},
    "olmo3": {},
    "phi4 mini": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3.5": {},
    "smollm3": {"use_sliding_window": False},
    "yarn": {},
}
IN_8_BITS = {"gpt2": {}, "gpt-neox in turn": {}}
IN_8_BITS["qwen3.5"] = {"linear_value_head_dim": 32, "linear_num_value_heads": 6}
IN_8_BITS["qwen3.5"] |= {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
# Published configs have these, and the converter needs them.
PUBLISHED = {"gpt2": {"n_ctx": 512}, "gpt-neox": {"rotary_pct": 0.5}}
PUBLISHED |= {"gpt-neox in turn": {"rotary_pct": 0.25}, "bloom": {"seq_length": 512}}
PUBLISHED |= {"qwen3.5": {"mtp_num_hidden_layers": 1}}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each file, and the model that it was made from."""
    made, jobs = {}, {}
    for precision, kinds in [("f32", ARCHITECTURES), ("q8_0", IN_8_BITS)]:
        for kind, changes in kinds.items():
            if precision == "f32":
                model = decoders.changed(kind, **changes)
            else:
                model = quantised.changed(kind, **changes)
                gguf_files.round_to_q8_0(model)
            model.save_pretrained(folder := tmp_path_factory.mktemp("converted") / "m")
            decoders.tokenizer().save_pretrained(folder)
            decoders.edit_json(folder / "config.json", **PUBLISHED.get(kind, {}))
            jobs[folder] = precision
            made[kind, precision] = folder.with_suffix(".gguf"), model
    gguf_files.convert(jobs)
    return made


@pytest.mark.xdist_group("converted")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture(berth, converted, kind):
    file, reference = converted[kind, "f32"]
    server = berth.serve(file)
    check(server, reference, prompt_ids(35))
    assert not server.warnings()


@pytest.mark.xdist_group("converted")
@pytest.mark.parametrize("kind", IN_8_BITS)
def test_levels_that_the_converter_has_moved(berth, converted, kind):
    file, reference = converted[kind, "q8_0"]
    for flags in [], ["--devices=cpu,cpu", "--tensor-parallel=2"]:
        check(berth.serve(file, *flags), reference, prompt_ids(35))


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


def test_the_vocabulary_of_gemma_4(berth, tmp_path):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    words = transformers.GemmaTokenizer().train_new_from_iterator(
        topics["execmodel"].split(), 300, show_progress=False
    )
    trained = json.loads(words.backend_tokenizer.to_str())["model"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [piece for piece in trained["vocab"] if piece not in pieces]
    merges = [tuple(pair) for pair in trained["merges"]]
    words = transformers.GemmaTokenizer({piece: id for id, piece in enumerate(pieces)}, merges)
    kinds = [gguf.TokenType.CONTROL] * 5 + [gguf.TokenType.BYTE] * 256

    def add(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(pieces)
        writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(pieces) - len(kinds)))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(2)

    base = quantised.model(vocab_size=len(pieces))
    gguf_files.save(file := tmp_path / "m.gguf", base, add_tokenizer=add)
    server = berth.serve(file)
    for text in [*TEXTS, topics["naming"][:400]]:
        assert tokens(server, text) == [2, *words.encode(text, add_special_tokens=False)]


def test_a_file_with_no_extension_and_a_template_beside_it(berth, tmp_path):
    reference = gguf_files.save(file := tmp_path / "m/sha256-abc", decoders.model())
    file.with_name("chat_template.jinja").write_text("<s>{{ messages[0].content }}")
    body = {"messages": [{"role": "user", "content": "How"}], "max_tokens": 5, "temperature": 0}
    [choice] = answer(berth.serve(file).invoke(body))["choices"]
    assert choice["message"]["content"] == decoders.greedy(reference, "How", 5)


def test_what_cannot_be_read_is_named(berth, tmp_path):
    gguf_files.save(file := tmp_path / "m/m.gguf", wide(), [Type.TQ2_0])
    assert "is TQ2_0, which is not implemented" in berth.fails(file)
    gguf_files.save(file, decoders.model())
    whole = file.read_bytes()
    # The value follows its key and its type.
    base = whole.index(b"freq_base") + len("freq_base") + 4
    end = whole.index(b"eos_token_id") + len("eos_token_id") + 4
    for contents, words in [
        (whole[:-100], "cut short"),
        (whole[:200], "cut short"),
        (whole[:8] + b"\xff" * 100, "cut short"),
        (b"", "not a little-endian GGUF file"),
        (whole.replace(b"llama", b"mamba"), "the architecture mamba is not implemented"),
        (whole.replace(b"gpt-2", b"other"), "tokenizer.ggml.pre = other is not implemented"),
        (whole.replace(b"freq_base", b"freq_else"), "llama.rope.freq_else is not implemented"),
        (whole.replace(b"blk.1.ffn_up", b"blk.1.ffn_on"), "up_proj.weight is missing"),
        (whole[:end] + struct.pack("<I", 999) + whole[end + 4 :], "eos_token_id is 999"),
        (whole[:base] + struct.pack("<f", math.nan) + whole[base + 4 :], "not finite"),
    ]:
        file.write_bytes(contents)
        assert words in berth.fails(file)
    gguf_files.save(file, wide(), [Type.TQ2_0])
    assert "transformers" not in berth.fails(file, "--pipeline")
    file.with_name("other.gguf").write_bytes(whole)
    assert "any of these could be the model" in berth.fails(file.parent)
