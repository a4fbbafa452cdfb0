"""Published models that rewrite and see, beside transformers. Whisper is in test_speech.py."""

import os

import openai
import pytest
import torch
import transformers
from support import sight
from support.encoders import ask, assert_same
from support.pictures import as_file, as_text, photos
from support.server import answer
from support.sound import ESSAY

pytestmark = pytest.mark.timeout(900)

HUB = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))}
FILES = [as_file(photo, "PNG") for photo in photos()]


@pytest.fixture
def serve(berth):
    return lambda name, *flags: berth.serve(f"hf://{name}", *flags, env=HUB)


def rewritten(name, texts, **options):
    words = transformers.AutoTokenizer.from_pretrained(name)
    built = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    outputs = [built.generate(**words(text, return_tensors="pt"), **options) for text in texts]
    return [words.decode(output[0], skip_special_tokens=True) for output in outputs]


@pytest.mark.parametrize("beams", [1, 4])
def test_flan_t5(serve, beams):
    server = serve(name := "google/flan-t5-small")
    texts = ["Translate to German: The house is small.", f"Summarize: {ESSAY}", "Is fire hot?"]
    options = {"max_new_tokens": 40, "num_beams": beams}
    got = [each["generated_text"] for each in answer(ask(server, texts, **options))]
    assert got == rewritten(name, texts, **options) and "Haus" in got[0]
    assert not server.warnings()


def test_dinov2(serve):
    server = serve(name := "facebook/dinov2-small")
    wanted = transformers.pipeline("image-feature-extraction", name)([*photos()], pool=True)
    assert_same(answer(ask(server, [*map(as_text, FILES)], pool=True)), wanted)
    assert not server.warnings()


def test_vit(serve):
    server = serve(name := "google/vit-base-patch16-224")
    wanted = transformers.pipeline("image-classification", name)([*photos()])
    assert_same([answer(server.invoke(file, "image/png")) for file in FILES], wanted)
    assert not server.warnings()


@pytest.mark.release
def test_siglip(serve):
    server, labels = serve(name := "google/siglip-base-patch16-224"), ["a temple", "a flower"]
    wanted = transformers.pipeline("zero-shot-image-classification", name)([*photos()], labels)
    assert_same(answer(ask(server, [*map(as_text, FILES)], candidate_labels=labels)), wanted)
    assert [own[0]["label"] for own in wanted] == labels and not server.warnings()


@pytest.mark.release
def test_barts_zero_shot_classifier(serve):
    task, labels = "zero-shot-classification", ["weather", "cooking", "sport"]
    server = serve(name := "facebook/bart-large-mnli", f"--task={task}")
    wanted = transformers.pipeline(task, name)(ESSAY, labels)
    assert_same(answer(ask(server, ESSAY, candidate_labels=labels)), wanted)
    assert wanted["labels"][0] == "weather" and not server.warnings()


@pytest.mark.release
def test_barts_summaries_with_its_own_beams(serve):
    server = serve(name := "facebook/bart-large-cnn", "--task=summarization")
    assert answer(ask(server, ESSAY)) == [{"summary_text": rewritten(name, [ESSAY])[0]}]
    assert not server.warnings()


@pytest.mark.release
def test_smolvlm(serve):
    server = serve(
        name := "HuggingFaceTB/SmolVLM-256M-Instruct", "--model-name=model", "--dtype=fp32"
    )
    messages = [sight.chat(FILES[1], "What is in this image?")]
    processor = transformers.AutoProcessor.from_pretrained(name)
    built = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    inputs = sight.prepared(processor, messages)
    length = inputs["input_ids"].shape[1]
    output = built.generate(**inputs, max_new_tokens=24, do_sample=False)[0, length:]
    wanted = processor.decode(output, skip_special_tokens=True)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    request = {"model": "model", "messages": messages, "max_tokens": 24, "temperature": 0}
    reply = client.chat.completions.create(**request)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (length, wanted)
    assert "flower" in wanted and not server.warnings()
