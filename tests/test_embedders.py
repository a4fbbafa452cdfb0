"""What is particular to MPNet, DeBERTa, Nomic, GTE, EmbeddingGemma and SPLADE.

test_encoders.py and test_encoder_adapters.py run the first four on every task.
"""

import io
import json
from functools import partial

import peft
import pytest
import safetensors.torch
import sentencepiece
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling
from support import decoders, encoders
from support.decoders import edit_json
from support.encoders import LONG, TEXTS, ask, assert_same, pipeline
from support.server import answer, assert_refused

TASK = "feature-extraction"
ALL = [*TEXTS, "a", "no no", LONG[:150]]


def states(built, text):
    words = encoders.tokenizer(built.config.model_type)
    with torch.no_grad():
        return built(**words(text, return_tensors="pt")).last_hidden_state.tolist()


def assert_states(server, built, texts):
    assert_same(answer(ask(server, texts)), [states(built, text) for text in texts])


@pytest.mark.parametrize("flags", [[], ["--gpu-kernels=emulated"]], ids=["kernels", "libtorch"])
def test_mpnet_beyond_its_last_bucket(berth, tmp_path, flags):
    built = encoders.model("mpnet", TASK, max_position_embeddings=514)
    server = berth.serve(encoders.save(tmp_path / "m", built), *flags)
    assert len(states(built, LONG)[0]) > 256
    assert_states(server, built, [LONG, *ALL])


def test_an_adapter_on_mpnets_distances_is_refused(berth, tmp_path):
    base = encoders.model("mpnet", TASK)
    folder = encoders.save(tmp_path / "m", base)
    targets = ["relative_attention_bias"]
    encoders.save_adapter(folder / "adapters/a", base, TASK, target_modules=targets)
    assert "relative_attention_bias" in berth.fails(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"share_att_key": False, "norm_rel_ebd": "none"},
        {"pos_att_type": ["c2p"], "position_buckets": -1},
        {"pos_att_type": ["p2c"], "position_biased_input": True, "type_vocab_size": 2},
        {"relative_attention": False, "position_biased_input": True},
        {"conv_kernel_size": 3, "conv_act": "gelu"},
        {"position_buckets": 256, "max_relative_positions": 512},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_debertas_options(berth, tmp_path, changes):
    built = encoders.model("deberta-v2", TASK, **changes)
    server = berth.serve(encoders.save(tmp_path / "m", built))
    # With no table of positions, it takes more tokens than its config names.
    is_unlimited = not built.config.position_biased_input
    assert_states(server, built, [*TEXTS, "a", *[LONG * 2] * is_unlimited])
    assert_refused(ask(server, LONG * 9), 400, "2048" if is_unlimited else "66")


def test_debertas_distances_follow_each_texts_adapter(berth, tmp_path):
    base = encoders.model("deberta-v2", TASK)
    folder, models = encoders.save(tmp_path / "m", base), {None: base}
    for seed, name in enumerate(["key_proj", "query_proj", "rel_embeddings"], 1):
        # PEFT's own model passes over the table's adapter, and its merged one does not.
        models[name] = encoders.save_adapter(
            folder / "adapters" / name, base, TASK, seed=seed, target_modules=[name]
        )
    server = berth.serve(folder, "--max-batch-delay=300ms")
    asked = [(name, text) for name in models for text in ("no", "no no", TEXTS[0])]
    replies = server.batched([partial(ask, server, text, name) for name, text in asked], 3)
    for reply, (name, text) in zip(replies, asked, strict=True):
        assert_same(answer(reply), states(models[name], text))


def test_debertas_narrower_embedding_is_refused_by_name(berth, tmp_path):
    folder = encoders.save(tmp_path / "m", encoders.model("deberta-v2", TASK, embedding_size=16))
    assert "embedding_size" in berth.fails(folder)


@pytest.mark.parametrize("is_converted", [False, True])
def test_debertas_sentencepiece_model(berth, tmp_path, is_converted):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 9),
        model_writer=(file := io.BytesIO()),
        vocab_size=90,
        hard_vocab_limit=False,
        minloglevel=2,
        **{f"{role}_id": at for at, role in enumerate(["pad", "bos", "eos", "unk"])},
        **{"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    )
    built = encoders.model("deberta-v2", "token-classification", type_vocab_size=2)
    built.resize_token_embeddings(128, mean_resizing=False)
    built.save_pretrained(folder := tmp_path / "m")
    (folder / "spm.model").write_bytes(file.getvalue())
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    if is_converted:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    texts = [*TEXTS, " ﬁne\tand  ２ \n[MASK] Ж "]  # noqa: RUF001
    wanted = transformers.pipeline("ner", str(folder))(texts, ignore_labels=[])
    assert_same(answer(ask(berth.serve(folder), texts, ignore_labels=[])), wanted)


@pytest.mark.parametrize(("family", "fused"), [("nomic_bert", "Wqkv"), ("gte", "up_gate_proj")])
@pytest.mark.parametrize("is_original", [True, False])
def test_files_with_their_authors_names_or_transformers(
    berth, tmp_path, family, fused, is_original
):
    built = encoders.model(family, TASK)
    folder = encoders.save(tmp_path / "m", built)
    built.save_pretrained(folder, save_original_format=is_original)
    names = safetensors.torch.load_file(folder / "model.safetensors")
    assert any(fused in name for name in names) == is_original
    edit_json(folder / "config.json", auto_map={"AutoModel": "modeling.Model"})
    server = berth.serve(folder)
    assert_same(answer(ask(server, TEXTS)), pipeline(TASK, built)(TEXTS))
    assert not server.warnings()


@pytest.mark.parametrize(
    "changes",
    [
        {"moe_every_n_layers": 2},
        {"rotary_emb_fraction": 0.5},
        {"activation_function": "geglu"},
        {"scale_attn_weights": False},
    ],
    ids=str,
)
def test_nomics_other_variants_are_refused_by_name(berth, tmp_path, changes):
    folder = encoders.save(tmp_path / "m", encoders.model("nomic_bert", TASK))
    edit_json(folder / "config.json", **changes)
    assert next(iter(changes)) in berth.fails(folder)


def test_nomics_own_names_for_its_sizes(berth, tmp_path):
    built = encoders.model("nomic_bert", TASK, layer_norm_eps=0.1)
    path = encoders.save(tmp_path / "m", built) / "config.json"
    names = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "layer_norm_eps": "layer_norm_epsilon",
    }
    config = json.loads(path.read_text())
    path.write_text(json.dumps({names.get(key, key): value for key, value in config.items()}))
    assert_states(berth.serve(path.parent), built, TEXTS[:2])


def test_a_plain_deberta_reranker_truncates_as_a_cross_encoder_does(berth, tmp_path):
    folder = encoders.save(tmp_path / "m", encoders.model("deberta-v2", labels=["score"]))
    edit_json(folder / "tokenizer_config.json", model_max_length=int(1e30))
    [wanted] = CrossEncoder(str(folder), device="cpu").predict([("Ada", LONG)])
    body = {"query": "Ada", "texts": [LONG], "truncate": True}
    assert_same(answer(berth.serve(folder).post("/rerank", json=body))[0]["score"], wanted)


@pytest.mark.parametrize("flags", [[], ["--gpu-kernels=emulated"]], ids=["kernels", "libtorch"])
def test_embedding_gemma_sees_both_ways(berth, tmp_path, flags):
    words = encoders.tokenizer("modernbert")
    config = transformers.Gemma3TextConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=16,
        query_pre_attn_scalar=16,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        sliding_window=8,
        use_bidirectional_attention=True,
    )
    built = transformers.Gemma3TextModel(config)
    decoders.shake(built.parameters(), 0)
    built.save_pretrained(tmp_path / "plain")
    words.save_pretrained(tmp_path / "plain")
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(tmp_path / "plain")),
        modules.Pooling(32),
        modules.Dense(32, 40, False, torch.nn.Identity()),
        modules.Dense(40, 32, False, torch.nn.Identity()),
        modules.Normalize(),
    ]
    reference = SentenceTransformer(modules=steps, device="cpu", prompts={"query": "where: "})
    reference.save(str(folder := tmp_path / "m"), create_model_card=False)
    wanted = reference.encode(ALL, prompt_name="query")
    adapted = peft.get_peft_model(built, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    decoders.shake([each for each in adapted.parameters() if each.requires_grad], 1)
    adapted.save_pretrained(folder / "adapters/a")
    server = berth.serve(folder, *flags)
    assert_same(answer(ask(server, ALL, prompt_name="query")), wanted)
    reference[0].auto_model.load_state_dict(adapted.merge_and_unload().state_dict())
    assert_same(answer(ask(server, ALL, "a")), reference.encode(ALL))


def sparse_encoder(folder, **pooling):
    first = modules.Transformer(str(folder), transformer_task="fill-mask", max_seq_length=24)
    return SparseEncoder(modules=[first, SpladePooling(**pooling)], device="cpu")


def dense(reference, texts):
    return reference.encode(texts, convert_to_sparse_tensor=False).tolist()


def entries(vectors):
    return [
        [{"index": index, "value": value} for index, value in enumerate(vector) if value]
        for vector in vectors
    ]


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("bert", {}),
        ("distilbert", {"pooling_strategy": "sum"}),
        ("modernbert", {"activation_function": "log1p_relu"}),
    ],
)
def test_splade(berth, tmp_path, family, pooling):
    plain = encoders.save(tmp_path / "plain", encoders.model(family, "fill-mask"))
    reference = sparse_encoder(plain, **pooling)
    reference.save(str(tmp_path / "m"), create_model_card=False)
    server, wanted = berth.serve(tmp_path / "m"), dense(reference, ALL)
    assert 0 in wanted[3]
    for path in "/embed_sparse", "/":
        assert_same(answer(server.post(path, json={"inputs": ALL})), entries(wanted))
    assert_same(answer(ask(server, ALL)), wanted)
    whole = answer(server.post("/v1/embeddings", json={"input": ALL}))["data"]
    assert_same([each["embedding"] for each in whole], wanted)
    assert answer(server.get("/info"))["model_type"] == {"embedding": {"pooling": "splade"}}
    assert not server.warnings()
    assert_refused(ask(server, ALL, dimensions=4), 400, "dimensions", "SPLADE")


def test_a_plain_masked_model_is_sparse_when_told(berth, tmp_path):
    base = encoders.model("bert", "fill-mask")
    folder = encoders.save(tmp_path / "m", base)
    merged = encoders.save_adapter(folder / "adapters/a", base, "fill-mask")
    texts = ["no", "Ada lives"]
    server = berth.serve(folder, "--pooling=splade")
    for name, saved in (None, folder), ("a", encoders.save(tmp_path / "merged", merged)):
        wanted = entries(dense(sparse_encoder(saved), texts))
        reply = server.post("/embed_sparse", json={"inputs": texts, "adapters": name})
        assert_same(answer(reply), wanted)
    refused = berth.serve(folder).post("/embed_sparse", json={"inputs": texts})
    assert refused.status_code == 400 and "--pooling splade" in refused.json()["error"]
    headless = encoders.save(tmp_path / "headless", encoders.model("bert", TASK))
    assert "cls.predictions" in berth.fails(headless, "--pooling=splade")
