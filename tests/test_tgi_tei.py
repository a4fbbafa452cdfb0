"""TGI's and TEI's routes, with huggingface_hub's client."""

import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from sentence_transformers import CrossEncoder
from support import decoders, encoders
from support.encoders import LONG, TEXTS, assert_same
from support.server import answer

PROMPT = "How is the weather"


def test_tgi(berth, tmp_path):
    env = {"MODEL_ID": decoders.save(tmp_path / "m"), "API_KEY": "key", "MAX_TOTAL_TOKENS": 99}
    server = berth.serve(env=env)
    wanted = decoders.greedy(decoders.model(), PROMPT, 8)
    for path in "", "/generate", "/invocations":
        client = InferenceClient(server.url + path, api_key="key")
        assert client.text_generation(PROMPT, max_new_tokens=8) == wanted
    for path in "", "/generate_stream", "/invocations":
        client = InferenceClient(server.url + path, api_key="key")
        assert "".join(client.text_generation(PROMPT, max_new_tokens=8, stream=True)) == wanted
    client = InferenceClient(server.url, api_key="key")
    details = client.text_generation(PROMPT, max_new_tokens=8, details=True).details
    stopped = client.text_generation(PROMPT, max_new_tokens=8, stop=[wanted[1:3]])
    assert stopped == wanted[: wanted.index(wanted[1:3]) + 2]
    assert (details.finish_reason, len(details.tokens)) == ("length", 8)
    with pytest.raises(ValidationError, match="99"):
        client.text_generation(PROMPT, max_new_tokens=100)
    chat = [{"role": "user", "content": PROMPT}]
    ids = decoders.tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = client.chat_completion(chat, max_tokens=4, temperature=0)
    assert reply.choices[0].message.content == decoders.greedy(decoders.model(), ids, 4)
    client = InferenceClient(server.url, api_key="key", provider="hf-inference")
    assert client.get_endpoint_info()["max_total_tokens"] == 99 and client.health_check()

    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}}
    key = {"Authorization": "Bearer key"}
    assert answer(server.post("/generate", json=body, headers=key)) == {"generated_text": wanted}
    assert answer(server.post("/", json=body, headers=key)) == [{"generated_text": wanted}]
    assert server.get("/").ok and server.post("/", json=body).status_code == 401


@torch.no_grad()
def states(built, text):
    ids = encoders.tokenizer("bert")(text, truncation=True, return_tensors="pt")
    return built(**ids).last_hidden_state[0].numpy()


def test_tei_embeds(berth, tmp_path):
    built = encoders.model(task="feature-extraction")
    line = ["--model-id", encoders.save(tmp_path / "m", built), "--pooling", "cls"]
    server = berth.serve(*line, "--default-prompt", "where:", "--auto-truncate")
    vectors = np.array([states(built, "where:" + text)[0] for text in (TEXTS[0], LONG)])
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for path in "/embed", "/", "/invocations":
        assert_same(answer(server.post(path, json={"inputs": [TEXTS[0], LONG]})), units)
    client = InferenceClient(server.url)
    assert_same(client.feature_extraction(TEXTS[0]).tolist(), units[:1])
    assert_same(client.feature_extraction(TEXTS[0], normalize=False).tolist(), vectors[:1])
    reply = server.post("/v1/embeddings", json={"model": "anything", "input": TEXTS[0]})
    assert_same(answer(reply)["data"][0]["embedding"], vectors[0])
    refused = server.post("/embed", json={"inputs": LONG, "truncate": False})
    assert refused.status_code == 400 and refused.json()["error_type"] == "validation"
    assert answer(server.get("/info"))["model_type"] == {"embedding": {"pooling": "cls"}}


def test_tei_predicts(classifier):
    ask = encoders.pipeline("text-classification", encoders.model())

    def wanted(text, **options):
        ranked = ask([text], top_k=None, **options)[0]
        return [{"score": each["score"], "label": each["label"]} for each in ranked]

    pair = wanted({"text": TEXTS[0], "text_pair": "no"})
    for inputs, expected in [
        (TEXTS[0], wanted(TEXTS[0])),
        ([TEXTS[0], "no"], pair),
        ([[TEXTS[1]], [TEXTS[0], "no"]], [wanted(TEXTS[1]), pair]),
    ]:
        assert_same(answer(classifier.post("/predict", json={"inputs": inputs})), expected)
    reply = classifier.post("/", json={"inputs": "no", "raw_scores": True})
    assert_same(answer(reply), wanted("no", function_to_apply="none"))
    assert classifier.post("/predict", json={"inputs": TEXTS}).status_code == 400


def test_tei_ranks_between_zero_and_one(berth, tmp_path):
    plain = encoders.save(tmp_path / "plain", encoders.model(labels=["score"]))
    reference = CrossEncoder(str(plain), device="cpu", activation_fn=torch.nn.Identity())
    reference.save(str(tmp_path / "m"), create_model_card=False)
    server = berth.serve(tmp_path / "m")
    logits = np.sort(reference.predict([("no", text) for text in TEXTS]))[::-1]
    for path, raw, wanted in [
        ("/rerank", None, 1 / (1 + np.exp(-logits))),
        ("/rerank", True, logits),
        ("/v1/rerank", None, logits),
        ("/v1/rerank", False, 1 / (1 + np.exp(-logits))),
    ]:
        reply = server.post(path, json={"query": "no", "texts": TEXTS, "raw_scores": raw})
        assert_same([each["score"] for each in answer(reply)], wanted)
