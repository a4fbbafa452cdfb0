"""Published checkpoints, fetched from the Hub, beside the libraries that made them."""

import os

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import encoders
from support.decoders import shake
from support.encoders import TEXTS, ask, assert_same
from support.server import answer, assert_refused

pytestmark = pytest.mark.timeout(600)

HUB = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))}
ESSAY = "The weather was mild, and nothing else happened that day. " * 60 + TEXTS[0]


@pytest.fixture
def serve(berth):
    return lambda name, **env: berth.serve(env=HUB | {"HF_MODEL_ID": name} | env)


def test_sentiment(serve):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    server = serve(name, HF_TASK="text-classification")
    classify = transformers.pipeline("text-classification", name)
    assert_same(answer(ask(server, TEXTS, top_k=None)), classify(TEXTS, top_k=None))
    assert_same(answer(ask(server, ESSAY, truncation=True)), classify(ESSAY, truncation=True))
    assert not server.warnings()
    assert_refused(
        ask(server, ESSAY), 400, f"{len(classify.tokenizer.encode(ESSAY))} tokens", "512"
    )


def test_named_entities(serve):
    server, tag = serve(name := "dslim/bert-base-NER"), transformers.pipeline("ner", name)
    for strategy in ("none", "simple", "first", "average", "max"):
        wanted = tag(TEXTS, aggregation_strategy=strategy)
        assert_same(answer(ask(server, TEXTS, aggregation_strategy=strategy)), wanted)
    assert all(wanted[:3]) and not server.warnings()


def test_questions(serve):
    server = serve(name := "distilbert/distilbert-base-cased-distilled-squad")
    requests = [
        ({"question": "Where does Ada live?", "context": ESSAY}, {}),
        ({"question": "Where is the café?", "context": " ".join(TEXTS[::-1])}, {"top_k": 3}),
    ]
    wanted = encoders.container_answers(name, requests)
    assert_same([answer(ask(server, inputs, **options)) for inputs, options in requests], wanted)
    assert wanted[0]["answer"] == "London"


@pytest.mark.parametrize("model", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_embeddings(serve, model):
    server, texts = serve(name := f"sentence-transformers/{model}"), [*TEXTS, ESSAY]
    assert_same(answer(ask(server, texts)), SentenceTransformer(name).encode(texts))
    assert not server.warnings()


def test_ranking(serve):
    server, texts = serve(name := "cross-encoder/ms-marco-MiniLM-L6-v2"), [*TEXTS, ESSAY]
    ranked = CrossEncoder(name).rank("Where does Ada live?", texts)
    reply = server.post("/v1/rerank", json={"query": "Where does Ada live?", "texts": texts})
    assert_same(
        answer(reply), [{"index": each["corpus_id"], "score": each["score"]} for each in ranked]
    )


@pytest.fixture(scope="module")
def modernbert():
    files = ["*.json", "model.safetensors"]
    return snapshot_download("answerdotai/ModernBERT-base", allow_patterns=files)


def test_modernbert_fills_masks(berth, modernbert):
    server, fill = berth.serve(modernbert), transformers.pipeline("fill-mask", modernbert)
    # Only the layers that see the whole text can reach from the mask to the name.
    far = f"{TEXTS[0]} {ESSAY[:1180]} Ada Lovelace lives in [MASK]."
    assert len(fill.tokenizer.encode(far)) > 2 * 128
    texts = ["The capital of France is [MASK].", "Zoë's  café is in [MASK] , 東京 🙂", far]
    wanted = fill(texts)
    assert_same(answer(ask(server, texts)), wanted)
    assert wanted[0][0]["token_str"] == " Paris" and wanted[2][0]["token_str"] == " London"
    assert not server.warnings()


def test_a_lora_classifier_on_modernbert(berth, tmp_path, modernbert):
    torch.manual_seed(0)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    base = load(modernbert, id2label=dict(enumerate(["ham", "spam", "eggs"])))
    base.config.save_pretrained(tmp_path / "a")
    targets = encoders.TARGETS["modernbert"]
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=0.5, target_modules=targets)
    adapted = peft.get_peft_model(base, config).eval()
    shake([each for name, each in adapted.named_parameters() if "lora_" in name], 1)
    adapted.save_pretrained(tmp_path / "a", save_embedding_layers=False)

    classify = transformers.pipeline("text-classification", adapted, tokenizer=modernbert)
    server, texts = berth.serve(modernbert, f"--adapter=a={tmp_path}/a"), [*TEXTS, ESSAY[-1500:]]
    assert_same(answer(ask(server, texts, "a", top_k=None)), classify(texts, top_k=None))
