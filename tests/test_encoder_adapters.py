"""LoRA adapters on encoders, each with its own head, beside PEFT."""

import json
from functools import partial

import pytest
from support import decoders, encoders
from support.encoders import FAMILIES, TEXTS, ask, assert_same, pipeline, save_adapter
from support.server import answer, assert_refused

TEXT = "Zoë lives in London"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("base_task", ["feature-extraction", "text-classification"])
def test_adapters_with_different_heads_share_a_batch(berth, tmp_path, family, base_task):
    base = encoders.model(family, base_task)
    folder, wanted = encoders.save(tmp_path / "m", base), {None: pipeline(base_task, base)(TEXT)}
    kinds = {
        "two": ("text-classification", ["no", "yes"], {}),
        "seven": ("text-classification", list("abcdefg"), {"use_dora": True}),
        "one": ("text-classification", ["score"], {"target_modules": "all-linear", "bias": "all"}),
        "words": ("text-classification", None, {"target_modules": ["word_embeddings"]}),
        "tagger": ("token-classification", None, {"use_rslora": True}),
        "states": ("feature-extraction", None, {}),
    }
    for seed, (name, (task, labels, lora)) in enumerate(kinds.items(), 1):
        merged = save_adapter(folder / "adapters" / name, base, task, labels, seed, **lora)
        wanted[name] = pipeline(task, merged)(TEXT)
    server = berth.serve(folder, "--max-batch-delay=300ms")
    replies = server.batched([partial(ask, server, TEXT, name) for name in wanted], 2)
    for reply, (name, own) in zip(replies, wanted.items(), strict=True):
        assert_same(answer(reply), own)
        assert reply.headers.get("Berth-Adapter") == name
    assert server.metric("batch_adapters_sum") == server.metric("requests_total", status=200) > 0

    reply = server.invoke({"inputs": [TEXT] * 3, "adapters": ["seven", "two", "seven"]})
    assert_same(answer(reply), wanted["seven"] + wanted["two"] + wanted["seven"])


def test_labels_come_from_the_adapter_else_the_base_else_their_numbers(berth, tmp_path):
    base = encoders.model()
    adapters = encoders.save(tmp_path / "m", base) / "adapters"
    save_adapter(adapters / "same", base, "text-classification", names=False)
    save_adapter(adapters / "four", base, "text-classification", list("abcd"), names=False)
    server = berth.serve(tmp_path / "m")

    def labels(name):
        return sorted(each["label"] for each in answer(ask(server, TEXT, name, top_k=None)))

    assert labels("same") == sorted(encoders.LABELS["text-classification"])
    assert labels("four") == [f"LABEL_{index}" for index in range(4)]
    (adapters / "four/config.json").write_text('{"id2label": {"0": "a", "1": "b"}}')
    assert "id2label has 2 names" in berth.fails(tmp_path / "m")


def test_a_base_with_no_head_answers_only_through_adapters(berth, tmp_path):
    base, env = encoders.model("distilbert", "fill-mask"), {"HF_TASK": "text-classification"}
    folder = encoders.save(tmp_path / "m", base)
    assert "pre_classifier" in berth.fails(folder, env=env)
    server = berth.serve(folder, "--enable-management", f"--allow-source={tmp_path}", env=env)
    assert_refused(ask(server, TEXT), 400, "must name an adapter")

    merged = save_adapter(tmp_path / "a", base, "text-classification", ["ham", "spam"])
    answer(server.post("/adapters", json={"name": "spam", "src": str(tmp_path / "a")}))
    [wanted] = pipeline("text-classification", merged)(TEXT)
    assert_same(answer(server.post("/predictions/spam", json={"inputs": [TEXT]})), [wanted])
    reply = server.post("/v1/models/spam:predict", json={"instances": [TEXT]})
    assert_same(answer(reply), {"predictions": [wanted]})
    reply = server.infer([{"name": "t", "datatype": "BYTES", "shape": [1], "data": [TEXT]}], "spam")
    assert_same(json.loads(answer(reply)["outputs"][0]["data"][0]), wanted)
    assert_refused(ask(server, TEXT, "other"), 404, "other")


def test_more_adapters_than_fit_in_memory(berth, tmp_path):
    base, wanted = encoders.model("roberta", "fill-mask"), []
    for index in range(12):
        labels = [f"{index}-{label}" for label in range(2 + index)]
        merged = save_adapter(tmp_path / f"all/{index}", base, "text-classification", labels, index)
        wanted += pipeline("text-classification", merged)(TEXTS[3])
    flags = [f"--adapters={tmp_path}/all", "--max-adapters=3"]
    server = berth.serve(encoders.save(tmp_path / "m", base), *flags)
    reply = server.invoke({"inputs": [TEXTS[3]] * 12, "adapters": [*map(str, range(12))]})
    assert_same(answer(reply), wanted)
    assert server.metric("adapters_resident") <= 3


def test_fill_mask_and_question_answering_adapters(berth, tmp_path):
    base = encoders.model("bert", "fill-mask")
    adapters = encoders.save(tmp_path / "m", base) / "adapters"
    filler = save_adapter(adapters / "fill", base, "fill-mask", target_modules="all-linear")
    reader = save_adapter(adapters / "read", base, "question-answering")
    server = berth.serve(tmp_path / "m")
    assert_same(answer(ask(server, "a [MASK]", "fill")), pipeline("fill-mask", filler)("a [MASK]"))
    # test_encoders.py compares such a checkpoint with transformers.
    merged = berth.serve(encoders.save(tmp_path / "merged", reader))
    question = {"question": "where?", "context": TEXTS[0]}
    assert_same(
        answer(ask(server, question, "read", top_k=3)), answer(ask(merged, question, top_k=3))
    )
    names = [port["name"] for port in answer(server.get("/v2/models/read"))["inputs"]]
    assert names == ["question", "context"]


def test_an_adapter_is_served_on_the_base_that_it_records(berth, tmp_path):
    base = encoders.model("bert", "feature-extraction")
    merged = save_adapter(tmp_path / "a", base, "text-classification")
    path = tmp_path / "a/adapter_config.json"
    recorded = {"base_model_name_or_path": str(encoders.save(tmp_path / "base", base))}
    path.write_text(json.dumps(json.loads(path.read_text()) | recorded))
    wanted = pipeline("text-classification", merged)(TEXT)
    assert_same(answer(ask(berth.serve(tmp_path / "a"), TEXT)), wanted)


def test_what_would_answer_wrongly_is_refused(berth, tmp_path):
    base = encoders.model("bert", "fill-mask")
    folder = encoders.save(tmp_path / "m", base)
    # The base has no pooler, so the one that this head was trained on is lost.
    save_adapter(tmp_path / "a", base, "text-classification")
    assert "pooler.dense" in berth.fails(folder, f"--adapter=a={tmp_path}/a")
    save_adapter(tmp_path / "b", base, "text-classification", modules_to_save=["pooler"])
    assert answer(ask(berth.serve(folder, f"--adapter=b={tmp_path}/b"), TEXT, "b"))
    decoders.save_adapter(tmp_path / "c")
    assert "match no layer" in berth.fails(folder, f"--adapter=c={tmp_path}/c")
