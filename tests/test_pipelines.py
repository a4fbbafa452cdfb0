"""Models that berth has no code for, through transformers."""

import base64
import io

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from scipy.io import wavfile
from support import encoders
from support.decoders import edit_json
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


def test_a_head_that_would_be_made_up_fails_the_load(berth, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 200}
    transformers.MPNetModel(transformers.MPNetConfig(**sizes)).save_pretrained(tmp_path / "m")
    encoders.tokenizer("bert").save_pretrained(tmp_path / "m")
    edit_json(tmp_path / "m/config.json", architectures=["MPNetForMaskedLM"])
    assert "lm_head" in berth.fails(tmp_path / "m", "--pipeline", env=PYTHON)


def test_a_recording_needs_no_ffmpeg(berth, tmp_path):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "conv_dim": [8] * 7,
    }
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**sizes))
    model.save_pretrained(tmp_path / "m")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "m")
    samples = (np.sin(np.arange(16000) / 9) * 9000).astype("i2")
    wavfile.write(file := io.BytesIO(), 16000, np.stack([samples, samples], 1))
    wanted = transformers.pipeline("audio-classification", tmp_path / "m")(
        samples.astype("f4") / 32768
    )
    server = berth.serve(
        tmp_path / "m", "--task=audio-classification", env=PYTHON | {"PATH": "/nowhere"}
    )
    assert_same(answer(server.invoke(file.getvalue(), "audio/wav")), wanted)
    assert_refused(server.invoke(b"ID3 and so on", "audio/mpeg"), 400, "ffmpeg")
