"""Models that berth has no code for, through transformers."""

import base64

import transformers
from huggingface_hub import snapshot_download
from support.encoders import ask, assert_same
from support.handlers import PYTHON
from support.pictures import as_file, photos
from support.server import answer, assert_refused


def fetch(name):
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.model"])


def test_a_vision_transformer(berth):
    folder = fetch("google/vit-base-patch16-224")
    assert "--pipeline" in berth.fails(folder, env=PYTHON)
    assert "image-python" in berth.fails(folder, "--pipeline", "--python=/no/such/python")
    server, file = berth.serve(folder, "--pipeline", env=PYTHON), as_file(photos()[0], "PNG")
    assert server.events("a transformers pipeline runs it")
    wanted = transformers.pipeline("image-classification", folder)(photos()[0])
    assert_same(answer(server.invoke(file, "image/png")), wanted)
    assert_same(answer(ask(server, base64.b64encode(file).decode(), top_k=2)), wanted[:2])
    assert_refused(ask(server, f"{folder}/config.json"), 400, "base64")


def test_an_encoder_decoder(berth):
    folder, text = fetch("google/flan-t5-small"), "Translate to German: The house is small."
    server = berth.serve(folder, env=PYTHON | {"HF_TASK": "text2text-generation"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    [ids] = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=12)
    wanted = {"generated_text": tokenizer.decode(ids, skip_special_tokens=True)}
    assert answer(ask(server, text, max_new_tokens=12)) == [wanted]
    assert answer(ask(server, [text, text], max_new_tokens=12)) == [wanted, wanted]
    assert_refused(ask(server, text, no_such_option=1), 400, "no_such_option")
