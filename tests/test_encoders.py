"""Each encoder family and task, on tiny checkpoints, beside transformers' pipelines."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers
from support import encoders
from support.encoders import FAMILIES, LONG, TEXTS, ask, assert_same, pipeline
from support.server import answer, assert_refused

PAIR = {"text": TEXTS[3], "text_pair": TEXTS[0]}
STRATEGIES = ["none", "simple", "first", "average", "max"]


@pytest.fixture
def serve(berth, tmp_path):
    def start(built, *flags, **options):
        return berth.serve(encoders.save(tmp_path / "m", built), *flags, **options)

    return start


def compare(server, reference, inputs, **parameters):
    assert_same(answer(ask(server, inputs, **parameters)), reference(inputs, **parameters))


@pytest.mark.parametrize("family", FAMILIES)
def test_text_classification(serve, family):
    built = encoders.model(family)
    check = partial(compare, serve(built), pipeline("text-classification", built))
    for inputs in (TEXTS[0], "", "a <pad> [PAD] b", [TEXTS[1], TEXTS[3]], [TEXTS[3]], PAIR, [PAIR]):
        for parameters in ({}, {"top_k": 1}, {"top_k": None}, {"function_to_apply": "none"}):
            check(inputs, **parameters)
    check(LONG, truncation=True)
    check(LONG, truncation=True, max_length=11)
    for first, second in ((LONG, TEXTS[3]), (TEXTS[3], LONG), (LONG, LONG), (LONG, LONG[9:])):
        check({"text": first, "text_pair": second}, truncation=True, top_k=None)
    check({"text": "no no", "text_pair": LONG}, truncation="only_second")


@pytest.mark.parametrize(
    "changes", [{"labels": ["score"]}, {"problem_type": "multi_label_classification"}]
)
def test_the_config_chooses_the_scoring(serve, changes):
    built = encoders.model(**changes)
    compare(serve(built), pipeline("text-classification", built), TEXTS[:2], top_k=None)


@pytest.mark.parametrize("family", FAMILIES)
def test_token_classification(serve, family):
    built = encoders.model(family, "token-classification")
    check = partial(compare, serve(built), pipeline("token-classification", built))
    for strategy in STRATEGIES:
        check([TEXTS[0], TEXTS[1], TEXTS[2][:18], ""], aggregation_strategy=strategy)
        check("Ada 🙂 in 東京", aggregation_strategy=strategy, ignore_labels=[])
    check(LONG, aggregation_strategy="simple", stride=9)
    check(LONG, aggregation_strategy="max", stride=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_fill_mask(serve, family):
    built, mask = encoders.model(family, "fill-mask"), encoders.tokenizer(family).mask_token
    server = serve(built)
    check = partial(compare, server, pipeline("fill-mask", built))
    text = f"Zoë lives in {mask}, 東京."
    for inputs in (text, [text], [text, mask], f"{mask} and {mask}"):
        check(inputs)
    check(text, top_k=2, targets=["a", "London", "e"])
    assert_refused(ask(server, "no mask"), 400, mask)
    assert_refused(ask(server, mask * 32, top_k=1024), 400, "top_k", "524288")


@pytest.mark.parametrize("family", FAMILIES)
def test_feature_extraction(serve, family):
    built = encoders.model(family, "feature-extraction")
    check = partial(compare, serve(built), pipeline("feature-extraction", built))
    check(TEXTS[1])
    check([TEXTS[3], "no no", LONG, "Ada"], truncation=True)


def test_zero_shot(serve):
    built = encoders.model("roberta")
    server = serve(built, env={"HF_TASK": "zero-shot-classification"})
    reference = pipeline("zero-shot-classification", built)
    check = partial(compare, server, reference)
    check("Ada lives", candidate_labels=["London", "work", "café"])
    check(["Ada", "Zoë"], candidate_labels="a, b,", multi_label=True, hypothesis_template="Is {}")
    check(["Ada"], candidate_labels=["a"])
    wanted = reference(LONG, candidate_labels="a,b")
    assert_same(answer(ask(server, LONG, candidate_labels="a,b", truncation=True)), wanted)
    assert_refused(ask(server, "Ada"), 400, "candidate_labels")


def test_question_answering_in_windows(serve, tmp_path):
    server = serve(encoders.model("bert", "question-answering"))
    short, long = ({"question": "where?", "context": text} for text in (TEXTS[2], LONG))
    requests = [
        (short, {}),
        ([short], {"top_k": 3}),
        ([short, long], {}),
        (long, {"top_k": 6, "max_seq_len": 40, "doc_stride": 7, "max_answer_len": 4}),
        (long, {"top_k": 4, "align_to_words": False, "handle_impossible_answer": True}),
    ]
    # transformers 4 cannot read the newer form of this file.
    (tmp_path / "m/tokenizer_config.json").write_text('{"model_max_length": 64}')
    all_wanted = encoders.container_answers(tmp_path / "m", requests)
    for (inputs, parameters), wanted in zip(requests, all_wanted, strict=True):
        assert_same(answer(ask(server, inputs, **parameters)), wanted)
    assert_same(answer(server.invoke(short)), all_wanted[0])
    assert_refused(ask(server, long, doc_stride=60), 400, "doc_stride")
    assert_refused(ask(server, {"question": LONG, "context": "a"}), 400, "question", "64")
    assert_refused(ask(server, "where?"), 400, "a question and a context")


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_older_files(berth, tmp_path, family):
    """No tokenizer.json, a pickle, and gamma and beta."""
    built = encoders.model(family, "token-classification")
    folder = encoders.save(tmp_path / "m", built)
    encoders.tokenizer(family).backend_tokenizer.model.save(str(folder))
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    torch.save(renamed, folder / "pytorch_model.bin")
    for name in ("tokenizer.json", "model.safetensors"):
        (folder / name).unlink()
    server = berth.serve(folder)
    compare(server, pipeline("ner", built), [TEXTS[1], "Ada [SEP] </s> 東"], ignore_labels=[])
    assert not server.warnings()


def test_long_text_is_refused_unless_something_says_to_truncate(berth, tmp_path):
    built = encoders.model()
    server = berth.serve(folder := encoders.save(tmp_path / "m", built))
    count = len(encoders.tokenizer("bert").encode(LONG))
    assert_refused(ask(server, ["a", LONG]), 400, "input 1", f"{count} tokens", "66", "truncation")
    assert_refused(ask(server, "a " * 600_000, truncation=True), 413, "1MB")
    (folder / "berth.toml").write_text("[parameters]\ntruncation = true")
    server = berth.serve(folder)
    wanted = pipeline("text-classification", built)(LONG, truncation=True)
    assert_same(answer(ask(server, LONG)), wanted)
    assert_refused(ask(server, LONG, truncation=False), 400, f"{count} tokens")


def test_ragged_texts_share_batches_under_the_token_budget(serve):
    built = encoders.model()
    server = serve(built, "--max-batch-delay=200ms", "--max-batch-tokens=150")
    texts = [TEXTS[0][: 3 * length + 1] for length in range(24)]
    replies = server.batched([partial(ask, server, text, top_k=None) for text in texts], 12)
    wanted = pipeline("text-classification", built)(texts, top_k=None)
    assert_same([answer(reply) for reply in replies], wanted)
    tokens = sum(len(ids) for ids in encoders.tokenizer("bert")(texts).input_ids)
    attempts = server.metric("requests_total", status=200) / len(texts)
    assert 0 < attempts * tokens / 150 <= server.forward_calls()
    assert_same(answer(ask(server, texts * 20, top_k=None)), wanted * 20)


def test_a_long_list_does_not_fill_a_short_queue(serve):
    server = serve(encoders.model(), "--max-queue=1", "--max-batch-tokens=20")
    assert len(answer(ask(server, [TEXTS[0]] * 100))) == 100


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_half_precision(serve, family):
    built = encoders.model(family)
    wanted = pipeline("text-classification", built)(TEXTS[0])
    assert_same(answer(ask(serve(built, "--dtype=fp16"), TEXTS[0])), wanted, 1e-2)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "needs inputs"),
        ({"inputs": []}, "0 inputs"),
        ({"inputs": ["a", 7]}, "input 1"),
        ({"inputs": {"text": "a", "pair": "b"}}, "text_pair"),
        ({"inputs": [["a", "b", "c"]]}, "input 0"),
        ({"inputs": "a", "parameters": {"top_k": 0}}, "top_k"),
        ({"inputs": "a", "parameters": {"function_to_apply": "tanh"}}, "softmax"),
        ({"inputs": "a", "parameters": {"max_length": 1}}, "limit is 1"),
        ({"inputs": "a", "parameters": {"add_special_tokens": False}}, "not supported"),
        ({"input": "a"}, "gives no embeddings"),
        ({"query": "a", "documents": ["b"]}, "3 labels"),
    ],
)
def test_bad_input(classifier, body, words):
    assert_refused(classifier.invoke(body), 400, words)


def test_other_kinds_of_request_are_refused(classifier):
    chat = {"messages": [{"role": "user", "content": "a"}]}
    assert_refused(classifier.post("/v1/chat/completions", json=chat), 400, "text-classification")
    assert_refused(classifier.invoke(b"\xff\xd8\xff", "image/jpeg"), 415, "text/plain")
    assert_refused(classifier.infer({"x": [[1.0]]}), 400, "BYTES")


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"position_embedding_type": "relative_key"}, [], "position_embedding_type"),
        ({"is_decoder": True}, [], "is_decoder"),
        ({"architectures": ["BertForMultipleChoice"]}, [], "BertForMultipleChoice"),
        ({"id2label": {"0": "a"}}, [], "id2label has 1 names"),
        ({"intermediate_size": 7}, [], "do not go with"),
        ({}, ["--task=summarization"], "text-classification"),
        ({}, ["--task=fill-mask"], "lacks"),
        ({}, ['--parameters={"top_k": 0}'], "top_k"),
        ({}, ['--parameters={"aggregation_strategy": "simpel"}'], "aggregation_strategy"),
        ({}, ["--task=ner"], "trained for it"),
        ({}, ["--max-model-len=512"], "8 to 66"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(berth, tmp_path, changes, flags, words):
    folder = encoders.save(tmp_path / "m", encoders.model())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    assert words in berth.fails(folder, *flags)


def test_an_added_token_with_no_row_fails_alone(berth, tmp_path):
    folder = encoders.save(tmp_path / "m", encoders.model())
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.add_tokens(["zebra"])
    words.save_pretrained(folder)
    assert_refused(ask(berth.serve(folder), "a zebra"), 400, "vocabulary")
