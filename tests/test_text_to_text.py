"""T5, BART and Marian beside transformers, and beam search."""

import copy
import itertools
from functools import partial

import openai
import pytest
import torch
import transformers
from support import decoders, encoders, seq2seq
from support.decoders import COMPILER, TOLERANCE, complete, edit_json, ids_of, scored
from support.encoders import ask, assert_same
from support.jobs import as_lines, finished, json_lines
from support.seq2seq import KINDS, TEXTS, rewrite
from support.server import answer, assert_refused, together

SPLIT = ["--devices=cpu:0,cpu:1", "--tensor-parallel=2"]
WAYS = {"kernels": [], "libtorch": ["--gpu-kernels=emulated"]}


@torch.no_grad()
def assert_scores(choice, built, text, count, tolerance=TOLERANCE):
    """Returns the length of the prompt."""
    ids, answered = seq2seq.tokenizer(built.config.model_type).encode(text), ids_of(choice)
    shifted = [built.config.decoder_start_token_id, *answered[:-1]]
    output = built(input_ids=torch.tensor([ids]), decoder_input_ids=torch.tensor([shifted]))
    rows = output.logits[0].log_softmax(-1)
    assert len(answered) == count
    for rivals, row in zip(choice["logprobs"]["top_logprobs"], rows, strict=True):
        for token, logprob in rivals.items():
            assert logprob == pytest.approx(row[int(token.split(":")[1])].item(), abs=tolerance)
    return len(ids)


def assert_agrees(server, built, text, adapter=None, count=36, tolerance=TOLERANCE):
    reply = complete(server, scored(text, count, echo=False, model=adapter or "model"))
    [choice] = reply["choices"]
    length = assert_scores(choice, built, text, count, tolerance)
    assert reply["usage"]["prompt_tokens"] == length


def texts_of(reply, key="generated_text"):
    return [each[key] for each in answer(reply)]


@pytest.mark.parametrize("way", [*WAYS, "split", "split libtorch"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_family_agrees_with_its_adapters_in_one_batch(berth, tmp_path, kind, way):
    base = seq2seq.model(kind)
    folder = seq2seq.save(tmp_path / "m", base)
    models = {"": base, "a": seq2seq.save_adapter(folder / "adapters/a", base)}
    models["dora"] = seq2seq.save_adapter(folder / "adapters/dora", base, 2, use_dora=True)
    flags = [*WAYS["libtorch"] * ("libtorch" in way), *SPLIT * ("split" in way)]
    server = berth.serve(folder, "--model-name=model", *flags, env=COMPILER)
    names, texts = zip(*itertools.product(models, TEXTS), strict=True)
    reply = decoders.complete_together(server, scored(texts, 36, echo=False, adapters=names))
    lengths = [
        assert_scores(choice, models[name], text, 36)
        for choice, name, text in zip(reply["choices"], names, texts, strict=True)
    ]
    assert reply["usage"]["prompt_tokens"] == sum(lengths)
    assert server.metric("batch_requests_sum") > 2 * server.forward_calls()
    assert not [each for each in server.warnings() if "kernels" not in each["message"]]


@pytest.mark.parametrize("way", WAYS)
def test_an_adapter_with_more_tokens_keeps_the_heads_bias(berth, tmp_path, way):
    base = seq2seq.model("marian")
    torch.nn.init.normal_(base.final_logits_bias)
    folder, grown = seq2seq.save(tmp_path / "m", base), copy.deepcopy(base)
    grown.resize_token_embeddings(base.config.vocab_size + 5, mean_resizing=False)
    adapted = seq2seq.save_adapter(tmp_path / "a", grown)
    adapted.save_pretrained(folder / "adapters/a", save_embedding_layers=True)
    server = berth.serve(folder, "--model-name=model", *WAYS[way], env=COMPILER)
    models = {None: base, "a": adapted}
    together([partial(assert_agrees, server, models[name], TEXTS[0], name) for name in models])


def test_t5_beyond_its_last_bucket(berth, tmp_path):
    built = seq2seq.model("flan-t5")
    server = berth.serve(seq2seq.save(tmp_path / "m", built), "--model-name=model")
    assert_agrees(server, built, TEXTS[2] * 9, count=150)


@pytest.mark.parametrize("flag", ["--quantize=int8", "--quantize=w8a8", "--dtype=bf16"])
def test_lower_precisions_stay_close(berth, tmp_path, flag):
    built = seq2seq.model("bart")
    server = berth.serve(seq2seq.save(tmp_path / "m", built), "--model-name=model", flag)
    assert_agrees(server, built, TEXTS[0], tolerance=0.1)


SEARCHES = [
    {},
    {"num_beams": 4},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2},
    {"num_beams": 5, "length_penalty": 0.0, "num_return_sequences": 3},
    {"num_beams": 2, "early_stopping": "never", "repetition_penalty": 1.7},
    {"num_beams": 4, "min_length": 21, "length_penalty": -0.5, "bad_words_ids": [[7], [9, 11]]},
    {"num_beams": 4, "forced_bos_token_id": 9, "min_new_tokens": 3},
]


def eager_to_end(kind):
    """Its end token is among the likeliest, so that beams end at all lengths."""
    built = seq2seq.model(kind)
    end = built.config.eos_token_id
    with torch.no_grad():
        if hasattr(built, "final_logits_bias"):
            built.final_logits_bias[0, end] += 2
        else:
            built.lm_head.weight[end] *= 2.5
    return built


def assert_searches(server, built, text, options):
    options = {"max_new_tokens": 40} | options
    got = texts_of(ask(server, text, **options))
    assert [each.strip() for each in got] == [
        each.strip() for each in rewrite(built, text, **options)
    ]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["flan-t5", "bart", "marian"])
def test_beam_search_finds_what_transformers_finds(berth, tmp_path, kind, way):
    built = eager_to_end(kind)
    built.generation_config.renormalize_logits = kind == "marian"
    server = berth.serve(seq2seq.save(tmp_path / "m", built), *WAYS[way], env=COMPILER)
    together(
        [partial(assert_searches, server, built, text, how) for text in TEXTS for how in SEARCHES]
    )


def test_beams_that_give_way_are_computed_again(berth, tmp_path):
    built = seq2seq.model("bart")
    flags = ["--kv-cache-size=192KB", "--max-batch-tokens=40"]
    server = berth.serve(seq2seq.save(tmp_path / "m", built), *flags)
    options = {
        "num_beams": 4,
        "max_new_tokens": 60,
        "min_new_tokens": 50,
        "no_repeat_ngram_size": 2,
    }
    texts = [f"{TEXTS[0]} {number}" for number in range(9)]
    wanted = [rewrite(built, text, **options)[0] for text in texts]
    assert texts_of(ask(server, texts, **options)) == wanted
    assert server.metric("preemptions_total") > 0
    assert_refused(ask(server, "no", num_beams=32, max_new_tokens=99), 400, "--kv-cache-size")
    assert server.metric("kv_cache_used_tokens") == 0


def test_a_sampled_search_follows_its_seed_and_its_filters(berth, tmp_path):
    built = seq2seq.model("bart")
    server = berth.serve(seq2seq.save(tmp_path / "m", built))
    options = {"num_beams": 3, "do_sample": True, "max_new_tokens": 12}
    first, again, other = (texts_of(ask(server, "no", seed=seed, **options)) for seed in (1, 1, 2))
    assert first == again != other
    # With two tokens to choose from, six candidates are all that three beams have.
    assert_searches(server, built, "no", options | {"top_k": 2, "temperature": 0.7})


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_a_decoder_searches_too(berth, tmp_path, kind):
    server = berth.serve(decoders.save(tmp_path / "m", kind), "--invocations-format=huggingface")
    options = {"num_beams": 3, "no_repeat_ngram_size": 3}
    for _ in "with the prefix cache empty", "and with the prompt in it":
        reply = ask(server, decoders.STORY, max_new_tokens=30, return_full_text=False, **options)
        assert texts_of(reply) == [
            decoders.greedy(decoders.model(kind), decoders.STORY, 30, **options)
        ]


def test_a_recurrent_model_refuses_beams(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m", "qwen3.5"))
    assert_refused(ask(server, "no", num_beams=2), 400, "num_beams", "recurrent")


def test_a_checkpoints_own_search_on_each_route(berth, tmp_path):
    built = eager_to_end("bart")
    built.generation_config.update(num_beams=4, max_length=31, min_length=9, length_penalty=2.0)
    built.generation_config.update(no_repeat_ngram_size=2, forced_bos_token_id=0)
    server = berth.serve(seq2seq.save(tmp_path / "m", built), "--model-name=model")
    [wanted] = rewrite(built, TEXTS[0])
    assert (
        [wanted]
        != rewrite(built, TEXTS[0], num_beams=1)
        == texts_of(ask(server, TEXTS[0], num_beams=1))
    )
    assert texts_of(ask(server, TEXTS[:2])) == [wanted, *rewrite(built, TEXTS[1])]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    request = {"model": "model", "prompt": TEXTS[0], "max_tokens": 30, "temperature": 0}
    assert client.completions.create(**request).choices[0].text == wanted
    pieces = client.completions.create(**request, stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == wanted
    assert not server.warnings()
    assert_refused(ask(server, "no", num_return_sequences=5), 400, "num_beams is 4")
    assert_refused(server.post("/v1/completions", json=scored("no")), 400, "log-probabilities")


@pytest.mark.parametrize(
    "task, key", [("summarization", "summary_text"), ("translation_en_to_de", "translation_text")]
)
def test_a_task_brings_its_prefix_and_its_parameters(berth, tmp_path, task, key):
    own = {"num_beams": 2, "max_length": 17, "no_repeat_ngram_size": 2}
    built = seq2seq.model("flan-t5", task_specific_params={task: own | {"prefix": "Ada: "}})
    folder = seq2seq.save(tmp_path / "m", built)
    server = berth.serve(folder, env={"HF_TASK": task})
    assert texts_of(ask(server, "no"), key) == rewrite(built, "Ada: no", **own)
    longer = own | {"max_length": None, "max_new_tokens": 25}
    assert texts_of(ask(server, "no", max_new_tokens=25), key) == rewrite(
        built, "Ada: no", **longer
    )
    assert f"task      {task.split('_')[0]}" in berth.check(folder, f"--task={task}")
    if task != "summarization":
        assert task in berth.fails(folder, "--task=translation_en_to_es")


def test_labels_are_not_passed_over_by_a_classifier(classifier):
    assert_refused(ask(classifier, "no", candidate_labels=["a"]), 400, "--task zero-shot")


@pytest.mark.parametrize("kind", ["flan-t5", "bart"])
def test_a_long_text_is_refused_or_cut_as_its_tokenizer_cuts_it(berth, tmp_path, kind):
    built, text = seq2seq.model(kind), TEXTS[2] * 9
    server = berth.serve(seq2seq.save(tmp_path / "m", built), "--max-model-len=100")
    assert_refused(ask(server, text), 400, "the limit is 100", "truncation")
    assert texts_of(ask(server, text, truncation=True)) == rewrite(built, text, truncation=True)


def test_the_prefix_cache_keeps_sources_apart(berth, tmp_path):
    """Every answer here starts with the same forty tokens."""
    built = seq2seq.model("bart", forced_eos_token_id=None)
    built.generation_config.suppress_tokens = [
        id for id in range(built.config.vocab_size) if id != 9
    ]
    server = berth.serve(seq2seq.save(tmp_path / "m", built), "--model-name=model")
    for text in [*TEXTS, *TEXTS]:
        assert_agrees(server, built, text, count=40)


@pytest.mark.parametrize("family", ["t5", "t5 pieces", "marian"])
def test_tokenizers(berth, tmp_path, family):
    built = seq2seq.model(family.split()[0])
    folder = seq2seq.save(tmp_path / "m", built)
    if family == "t5 pieces":
        (folder / "tokenizer.json").unlink()
        (folder / "spiece.model").write_bytes(seq2seq.t5_pieces())
    words, server = transformers.AutoTokenizer.from_pretrained(folder), berth.serve(folder)
    odd = [" a\n\tfox ", "ﬁ Ｌondon 北京 x", "the <extra_id_1> dog", "Füchse"]  # noqa: RUF001
    for text in [*TEXTS, *odd[: 4 if family != "marian" else 2], ">>deu<< no"]:
        assert answer(server.post("/tokenize", json={"prompt": text}))["tokens"] == words.encode(
            text
        )


@pytest.mark.parametrize("way", WAYS)
def test_barts_classifier(berth, tmp_path, way):
    labels = dict(enumerate(encoders.LABELS["text-classification"]))
    base = seq2seq.model(
        "bart",
        transformers.AutoModelForSequenceClassification,
        id2label=labels,
        label2id={name: index for index, name in labels.items()},
    )
    folder = seq2seq.save(tmp_path / "m", base)
    lora = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["classification_head"]}
    adapted = seq2seq.save_adapter(folder / "adapters/a", base, task_type="SEQ_CLS", **lora)
    task, words = "zero-shot-classification", seq2seq.tokenizer("bart")
    server = berth.serve(folder, f"--task={task}", *WAYS[way], env=COMPILER)
    for name, built in {None: base, "a": adapted.merge_and_unload()}.items():
        wanted = transformers.pipeline(task, built, tokenizer=words)(TEXTS, ["food", "a city"])
        reply = ask(server, TEXTS, name, candidate_labels=["food", "a city"], truncation=True)
        assert_same(answer(reply), wanted)


def test_what_is_not_implemented_is_refused_by_name(berth, tmp_path):
    base = seq2seq.model("marian")
    folder = seq2seq.save(tmp_path / "m", base)
    assert "text2text-generation" in berth.fails(folder, "--task=fill-mask")
    seq2seq.save_adapter(tmp_path / "a", base, target_modules=["embed_tokens"])
    assert "embed" in berth.fails(folder, f"--adapter=a={tmp_path}/a")
    edit_json(folder / "config.json", share_encoder_decoder_embeddings=False)
    assert "share_encoder_decoder_embeddings" in berth.fails(folder)
    deep = seq2seq.save(tmp_path / "deep", seq2seq.model("t5"))
    edit_json(deep / "config.json", num_decoder_layers=1 << 24)
    assert "num_decoder_layers cannot be" in berth.fails(deep)


def test_a_batch_job(berth, transform, tmp_path):
    built = seq2seq.model("flan-t5")
    (tmp_path / "in/a.jsonl").write_text(as_lines({"inputs": text} for text in TEXTS))
    finished(transform(seq2seq.save(tmp_path / "m", built)))
    wanted = [[{"generated_text": rewrite(built, text)[0]}] for text in TEXTS]
    assert json_lines(tmp_path / "out/a.jsonl.out") == wanted
