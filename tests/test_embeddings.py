"""Sentence embeddings and ranking, beside sentence-transformers."""

import json
from functools import partial

import numpy as np
import openai
import peft
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from support import decoders, encoders
from support.encoders import LONG, TEXTS, ask, assert_same, pipeline
from support.server import answer, assert_refused, from_npy, v2_outputs

ALL = [*TEXTS, LONG, ""]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def save(tmp_path, *later, family="bert", **options):
    plain = encoders.save(tmp_path / "plain", encoders.model(family, "feature-extraction"))
    steps = [modules.Transformer(str(plain), max_seq_length=24), *later]
    SentenceTransformer(modules=steps, device="cpu", **options).save(
        str(tmp_path / "m"), create_model_card=False
    )
    return SentenceTransformer(str(tmp_path / "m"), device="cpu")


def test_every_pooling_dense_layer_and_prompt(berth, tmp_path):
    torch.manual_seed(0)
    reference = save(
        tmp_path,
        modules.Pooling(32, MODES, include_prompt=False),
        modules.Dense(192, 20),
        modules.Dense(20, 20, False, torch.nn.Identity(), use_residual=True),
        modules.Dense(20, 12, activation_function=torch.nn.GELU(), use_residual=True),
        family="roberta",
        prompts={"query": "where is: ", "document": ""},
        default_prompt_name="query",
    )
    server = berth.serve(tmp_path / "m")
    assert_same(answer(ask(server, ALL)), reference.encode(ALL))
    for parameters in (
        {"prompt_name": "document"},
        {"prompt": "Ada ", "normalize_embeddings": True},
    ):
        assert_same(answer(ask(server, ALL, **parameters)), reference.encode(ALL, **parameters))
    assert_refused(ask(server, "a", prompt_name="passage"), 400, "document, query")
    assert_refused(ask(server, LONG, truncate=False), 400, "limit is 24")


def test_the_older_layout(berth, tmp_path):
    save(tmp_path, modules.Pooling(32), family="distilbert")
    (folder := tmp_path / "old").mkdir()
    (tmp_path / "plain").rename(folder / "0_Transformer")
    (folder / "1_Pooling").mkdir()
    kinds = ["Transformer", "Pooling", "Normalize"]
    files = {
        "modules.json": [
            {
                "idx": at,
                "name": str(at),
                "path": f"{at}_{kind}",
                "type": f"sentence_transformers.models.{kind}",
            }
            for at, kind in enumerate(kinds)
        ],
        "0_Transformer/sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_mean_tokens": True,
            "pooling_mode_cls_token": True,
            "pooling_mode_max_tokens": False,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    wanted = SentenceTransformer(str(folder), device="cpu").encode(ALL)
    assert_same(answer(ask(berth.serve(folder), ALL)), wanted)

    files["modules.json"][2]["type"] = "sentence_transformers.models.LSTM"
    (folder / "modules.json").write_text(json.dumps(files["modules.json"]))
    assert "LSTM" in berth.fails(folder)


def test_every_dialect_gives_the_same_vectors(berth, tmp_path):
    reference = save(tmp_path, modules.Pooling(32), modules.Normalize())
    server, wanted = berth.serve(tmp_path / "m"), reference.encode(TEXTS)
    assert_same(answer(ask(server, TEXTS[0])), wanted[:1])
    reply = server.invoke({"inputs": TEXTS}, accept="application/x-npy")
    assert_same(from_npy(reply).tolist(), wanted)
    reply = server.post("/v1/models/model:predict", json={"instances": TEXTS})
    assert_same(answer(reply), {"predictions": wanted})
    reply = server.infer([{"name": "any", "datatype": "BYTES", "shape": [4], "data": TEXTS}])
    assert_same(v2_outputs(reply)["output_0"].tolist(), wanted)
    reply = server.invoke("no\nno", "text/csv", "text/csv")
    assert_same(np.loadtxt(reply.text.splitlines(), delimiter=",").tolist(), wanted[[3, 3]])

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    embed = partial(client.embeddings.create, model="model")
    for options in ({}, {"encoding_format": "float"}):
        reply = embed(input=TEXTS, **options)
        assert_same([each.embedding for each in reply.data], wanted)
        assert [each.index for each in reply.data] == [0, 1, 2, 3]
    ids = encoders.tokenizer("bert").encode(TEXTS[3])
    assert embed(input=TEXTS[3]).usage.prompt_tokens == len(ids)
    assert_same(embed(input=ids).data[0].embedding, wanted[3])
    shorter = reference.encode(TEXTS[0], truncate_dim=8, normalize_embeddings=True)
    assert_same(embed(input=TEXTS[0], dimensions=8).data[0].embedding, shorter)
    assert_same(answer(server.invoke({"input": TEXTS[3]}))["data"][0]["embedding"], wanted[3])
    for body, words in (
        ({"input": [99999]}, "vocabulary"),
        ({"input": "a", "dimensions": 33}, "32"),
    ):
        assert_refused(server.post("/v1/embeddings", json=body), 400, words)


def test_the_huggingface_format_does_not_pool(berth, tmp_path):
    reference = save(tmp_path, modules.Pooling(32))
    server = berth.serve(tmp_path / "m", env={"HF_TASK": "feature-extraction"})
    states = pipeline("feature-extraction", encoders.model("bert", "feature-extraction"))
    assert_same(answer(ask(server, TEXTS[:2])), states(TEXTS[:2]))
    [entry] = answer(server.post("/v1/embeddings", json={"input": TEXTS[0]}))["data"]
    assert_same(entry["embedding"], reference.encode(TEXTS[0]))


def test_a_plain_encoder_embeds_by_its_mean(berth, tmp_path):
    folder = encoders.save(tmp_path / "m", encoders.model("xlm-roberta", "fill-mask"))
    reply = berth.serve(folder).post("/openai/v1/embeddings", json={"input": TEXTS[:2]})
    wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS[:2])
    assert_same([entry["embedding"] for entry in answer(reply)["data"]], wanted)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_ranking(berth, tmp_path, activation):
    plain = encoders.save(tmp_path / "plain", encoders.model(labels=["score"]))
    CrossEncoder(str(plain), activation_fn=activation).save(
        str(tmp_path / "m"), create_model_card=False
    )
    reference, documents = CrossEncoder(str(tmp_path / "m"), device="cpu"), ALL[:-1]
    server, ranked = berth.serve(tmp_path / "m"), reference.rank("where?", documents)

    reply = answer(
        server.post("/v1/rerank", json={"query": "where?", "documents": documents, "top_n": 3})
    )
    wanted = [
        {
            "index": each["corpus_id"],
            "relevance_score": each["score"],
            "document": {"text": documents[each["corpus_id"]]},
        }
        for each in ranked
    ]
    assert_same(reply["results"], wanted[:3])
    assert reply["usage"]["total_tokens"] > 64
    wanted = [{"index": each["corpus_id"], "score": each["score"]} for each in ranked]
    assert_same(answer(server.invoke({"query": "where?", "texts": documents})), wanted)

    assert answer(server.post("/v1/rerank", json={"query": "q", "documents": []}))["results"] == []

    server = berth.serve(tmp_path / "m", "--task=text-ranking")
    pairs = [["where?", each] for each in documents]
    assert_same(answer(ask(server, pairs)), reference.predict(pairs))


def test_an_adapter_brings_its_own_pooling(berth, tmp_path):
    later = modules.Pooling(32, "cls"), modules.Dense(32, 8), modules.Normalize()
    reference = save(tmp_path, *later)
    reference.add_adapter(peft.LoraConfig(target_modules=["query"], init_lora_weights=False))
    reference.save(str(tmp_path / "lora"), create_model_card=False)
    server = berth.serve(tmp_path / "plain", f"--adapter=own={tmp_path}/lora")
    reply = answer(server.post("/v1/embeddings", json={"model": "own", "input": ALL}))
    assert_same([each["embedding"] for each in reply["data"]], reference.encode(ALL))


@pytest.mark.parametrize("template", [None, decoders.TEMPLATE])
def test_a_decoder_with_a_pooling_embeds(berth, tmp_path, template):
    folder = decoders.save(tmp_path / "plain", "qwen3")
    decoders.edit_json(folder / "tokenizer_config.json", pad_token="<unk>")
    if not template:
        (folder / "chat_template.jinja").unlink()
    steps = [
        modules.Transformer(str(folder), max_seq_length=70),
        modules.Pooling(48, "lasttoken"),
        modules.Normalize(),
    ]
    reference = SentenceTransformer(modules=steps, device="cpu", prompts={"query": "Find: "})
    reference.save(str(tmp_path / "m"), create_model_card=False)
    server = berth.serve(tmp_path / "m")
    for options in {}, {"prompt_name": "query"}:
        assert_same(answer(ask(server, TEXTS, **options)), reference.encode(TEXTS, **options))


RANKING_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}</s>Is it relevant?{% endif %}"
)


@pytest.mark.parametrize(
    ("kind", "no", "side"),
    [("qwen3", 9, "right"), ("gemma2", 9, "left"), ("granite", None, "right")],
)
def test_a_generator_ranks_by_the_odds_of_a_token(berth, tmp_path, kind, no, side):
    plain, folder = decoders.save(tmp_path / "plain", kind), tmp_path / "m"
    decoders.edit_json(plain / "tokenizer_config.json", pad_token="<unk>", truncation_side=side)
    (plain / "chat_template.jinja").write_text(RANKING_TEMPLATE)
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    body = modules.Transformer(str(plain), transformer_task="text-generation", **options)
    body.max_seq_length = 90
    prompts = {"prompts": {"task": "Judge."}, "default_prompt_name": "task"}
    reference = CrossEncoder(modules=[body, LogitScore(40, no)], device="cpu", **prompts)
    reference.save(str(folder), create_model_card=False)
    adapted = decoders.save_adapter(folder / "adapters/a", kind)
    server, documents = berth.serve(folder), ["How", decoders.STORY * 9, "the lazy dog"]
    for name in "model", "a":
        wanted = [
            {"index": each["corpus_id"], "score": each["score"]}
            for each in reference.rank("where?", documents)
        ]
        asked = {"model": name, "query": "where?", "texts": documents}
        assert_same(answer(server.post("/v1/rerank", json=asked)), wanted)
        if name == "model":
            body.model.load_state_dict(adapted.merge_and_unload().state_dict())

    (folder / "chat_template.jinja").write_text(decoders.TEMPLATE)
    assert "does not show the roles query and document" in berth.fails(folder)


def test_the_ids_of_another_tokenizer(berth, tmp_path):
    save(tmp_path, modules.Pooling(32))
    server, advice = berth.serve(tmp_path / "m"), "check_embedding_ctx_length=False"
    assert_refused(server.post("/v1/embeddings", json={"input": [[9906, 1917]]}), 400, advice)
    assert server.post("/v1/embeddings", json={"input": encoders.tokenizer("bert").encode("no")}).ok
    assert not server.warnings("taken for")
    assert all(server.post("/v1/embeddings", json={"input": [[30, 31]]}).ok for _ in range(2))
    assert len(server.wait_for_log("taken for")) == 1
