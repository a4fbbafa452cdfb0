"""vLLM's routes and metrics, with the clients that use them."""

import json
import os
import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
from conftest import Berth
from prometheus_client.parser import text_string_to_metric_families
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import decoders, encoders
from support.encoders import TEXTS, assert_same
from support.server import answer

CHAT = [{"role": "user", "content": "How is"}]
NAME = "org/name"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Berth(folder := tmp_path_factory.mktemp("vllm")) as runner:
        adapted = decoders.save_adapter(folder / "a")
        modules = [f"a={folder}/a", json.dumps({"name": "b", "path": str(folder / "a")})]
        line = ["vllm", "serve", decoders.save(folder / "m"), "--port", "0", "--enable-lora"]
        line += ["--served-model-name", NAME, "other", "--lora-modules", *modules]
        yield runner.launch(*line, "--max-model-len", "200").wait_until_ready(), adapted, folder


def test_its_launch_line_names_the_model_and_the_adapters(served):
    server, adapted, _ = served
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [NAME, "other", "a", "b"]
    for name, shown, reference in ("other", NAME, decoders.model()), ("b", "b", adapted):
        reply = client.completions.create(model=name, prompt="How is", max_tokens=6, temperature=0)
        assert reply.model == shown
        assert reply.choices[0].text == decoders.greedy(reference, "How is", 6)
    assert server.get("/health").ok and answer(server.get("/version"))["version"]
    assert not server.warnings("no effect")


def test_tokens_there_and_back(served, classifier):
    server, words = served[0], decoders.tokenizer()
    ids = words.encode(TEXTS[1])
    reply = server.post("/tokenize", json={"prompt": TEXTS[1], "return_token_strs": True})
    strings = words.convert_ids_to_tokens(ids)
    wanted = {"count": len(ids), "max_model_len": 200, "tokens": ids, "token_strs": strings}
    assert answer(reply) == wanted
    reply = server.post("/tokenize", json={"model": "a", "messages": CHAT})
    chat = words.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert answer(reply)["tokens"] == chat
    assert answer(server.post("/detokenize", json={"tokens": ids})) == {"prompt": words.decode(ids)}
    for path, body, status in [
        ("/detokenize", {"tokens": [10**6]}, 400),
        ("/tokenize", {"model": "c", "prompt": "a"}, 404),
        ("/tokenize", {"prompt": "a" * (5 << 20)}, 413),
    ]:
        reply = server.post(path, json=body)
        assert reply.status_code == status and reply.json()["error"]["message"]
    for adds in True, False:
        reply = classifier.post("/tokenize", json={"prompt": TEXTS[0], "add_special_tokens": adds})
        wanted = encoders.tokenizer("bert").encode(TEXTS[0], add_special_tokens=adds)
        assert answer(reply)["tokens"] == wanted


def test_the_metrics_that_routers_read(served):
    server = served[0]

    def samples():
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {each.name: each for family in families for each in family.samples}

    before = samples()["vllm:generation_tokens_total"].value
    body = {"model": "a", "prompt": "How", "max_tokens": 5, "ignore_eos": True}
    assert server.post("/v1/completions", json=body).ok
    now = samples()
    assert now["vllm:generation_tokens_total"].value == before + 5
    assert now["vllm:num_requests_waiting"].labels == {"engine": "0", "model_name": NAME}
    assert now["vllm:num_requests_waiting"].value == 0 <= now["vllm:kv_cache_usage_perc"].value < 1
    assert now["vllm:num_requests_running"].value in (0, 1)
    assert now["vllm:time_to_first_token_seconds_count"].value >= 1
    adapters = now["vllm:lora_requests_info"].labels
    assert (adapters["running_lora_adapters"], adapters["max_lora"]) == ("a,b", "128")
    cache = now["vllm:cache_config_info"].labels
    blocks = int(cache["block_size"]) * int(cache["num_gpu_blocks"])
    assert blocks == server.metric("kv_cache_capacity_tokens")


def test_a_template_and_its_variables(berth, served, tmp_path):
    template = "{% for m in messages %}{{ mark }}{{ m.content }}{% endfor %}"
    (tmp_path / "t.jinja").write_text(template)
    flags = ["--chat-template", tmp_path / "t.jinja", "--default-chat-template-kwargs"]
    server = berth.serve("--model", served[2] / "m", *flags, '{"mark": "Q:"}')
    for given, mark in (None, "Q:"), ({"mark": ">"}, ">"):
        reply = server.post("/tokenize", json={"messages": CHAT, "chat_template_kwargs": given})
        wanted = decoders.tokenizer().apply_chat_template(CHAT, chat_template=template, mark=mark)
        assert answer(reply)["tokens"] == wanted["input_ids"]
    assert answer(server.get("/v1/models"))["data"][0]["id"] == str(served[2] / "m")


EVALUATE = """
import json, sys
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
model = LocalCompletionsAPI(base_url=sys.argv[1], model=sys.argv[2], tokenizer_backend="remote")
scores = model.loglikelihood([Instance("loglikelihood", {}, ("How is", " the weather"), 0)])
asked = ("How is", {"until": ["never"], "max_gen_toks": 6})
print(json.dumps([scores[0][0], model.generate_until([Instance("generate_until", {}, asked, 0)])]))
"""


def test_lm_evaluation_harness(served):
    command = [sys.executable, "-c", EVALUATE, f"{served[0].url}/v1/completions", NAME]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert done.returncode == 0, done.stderr
    score, [text] = json.loads(done.stdout.splitlines()[-1])
    words, reference = decoders.tokenizer(), decoders.model()
    start, ids = (
        words.encode(each, add_special_tokens=False) for each in ("How is", "How is the weather")
    )
    table = decoders.logprobs(reference, ids, [0])
    wanted = sum(table[at - 1, ids[at]] for at in range(len(start), len(ids)))
    assert score == pytest.approx(float(wanted), abs=1e-2)
    assert text == decoders.greedy(reference, start, 6)


def test_classify(classifier):
    built, words = encoders.model(), encoders.tokenizer("bert")
    with torch.no_grad():
        logits = built(**words(TEXTS, padding=True, return_tensors="pt")).logits
    for activates, wanted in (True, logits.softmax(1)), (False, logits):
        data = answer(
            classifier.post("/classify", json={"input": TEXTS, "use_activation": activates})
        )["data"]
        assert_same([each["probs"] for each in data], wanted.numpy())
        assert [(each["label"], each["num_classes"]) for each in data] == [
            (built.config.id2label[int(row.argmax())], 3) for row in logits
        ]


def test_score_and_rerank(berth, tmp_path):
    ranker = encoders.save(tmp_path / "ranker", encoders.model(labels=["score"]))
    embedder = encoders.save(tmp_path / "embedder", encoders.model(task="feature-extraction"))
    server = berth.serve(tmp_path / "ranker", tmp_path / "embedder")
    query, *documents = TEXTS
    ranked = CrossEncoder(str(ranker), device="cpu").predict([(query, each) for each in documents])
    vectors = SentenceTransformer(str(embedder), device="cpu").encode(
        TEXTS, normalize_embeddings=True
    )
    for model, wanted in ("ranker", ranked), ("embedder", vectors[1:] @ vectors[0]):
        for body in (
            {"text_1": query, "text_2": documents},
            {"queries": [query] * 3, "documents": documents},
        ):
            reply = answer(server.post("/score", json=body | {"model": model}))
            assert_same([each["score"] for each in reply["data"]], wanted)
    for path in "/rerank", "/v1/rerank", "/v2/rerank":
        body = {"model": "ranker", "query": query, "documents": documents, "top_n": 2}
        results = answer(server.post(path, json=body))["results"]
        assert [each["index"] for each in results] == list(np.argsort(-ranked)[:2])
    reply = server.post("/score", json={"model": "ranker", "text_1": ["a", "b"], "text_2": ["c"]})
    assert reply.status_code == 400 and "2 queries" in reply.json()["error"]["message"]
    assert (
        "does not classify"
        in server.post("/classify", json={"model": "embedder", "input": "a"}).text
    )
