"""Models that berth has no code for, through transformers."""

import base64
import io
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from scipy.io import wavfile
from support import encoders, seq2seq
from support.decoders import edit_json, shake
from support.encoders import TEXTS, ask, assert_same
from support.handlers import PYTHON
from support.pictures import as_file, photos
from support.server import answer, assert_refused, together

LABELS = {"id2label": {0: "no", 1: "yes"}}
TOGETHER = ["--max-batch-delay=1s", "--python-workers=1"]


def test_a_timm_model_answers_its_callers_in_one_batch(berth, tmp_path):
    torch.manual_seed(0)
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=6)
    built = transformers.TimmWrapperForImageClassification(config)
    config.pretrained_cfg = built.timm_model.pretrained_cfg
    built.save_pretrained(folder := tmp_path / "m")
    assert "--pipeline" in berth.fails(folder, env=PYTHON)
    assert "image-python" in berth.fails(folder, "--pipeline", "--python=/no/such/python")
    assert "task      image-classification" in berth.check(folder, "--pipeline", env=PYTHON)
    server = berth.serve(folder, "--pipeline", *TOGETHER, env=PYTHON)
    assert server.events("a transformers pipeline runs it")
    files = [as_file(photo, "PNG") for photo in photos()] * 2
    wanted = transformers.pipeline("image-classification", folder)([*photos()] * 2)
    replies = server.batched([partial(server.invoke, file, "image/png") for file in files], 1)
    assert_same([answer(reply) for reply in replies], wanted)
    assert_same(answer(ask(server, base64.b64encode(files[0]).decode(), top_k=2)), wanted[0][:2])
    assert_refused(ask(server, f"{folder}/config.json"), 400, "base64")
    assert_refused(ask(server, [], images=f"{folder}/config.json"), 400, "opens no paths")
    chat = [{"role": "user", "content": [{"type": "image", "url": f"{folder}/config.json"}]}]
    assert_refused(ask(server, {"text": chat}), 400, "opens no paths")


@pytest.mark.parametrize(
    "task, head, options",
    [
        ("text-classification", "SequenceClassification", [{}, {"top_k": 2}]),
        ("zero-shot-classification", "SequenceClassification", [{"candidate_labels": ["a", "b"]}]),
        ("token-classification", "TokenClassification", [{}]),
    ],
)
def test_a_text_in_a_batch_gets_the_answer_that_it_gets_alone(berth, tmp_path, task, head, options):
    words = encoders.tokenizer("bert")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ElectraConfig(vocab_size=len(words), max_position_embeddings=64, **sizes)
    built = getattr(transformers, f"ElectraFor{head}")(config).eval()
    shake(built.parameters(), 1)
    built.save_pretrained(tmp_path / "m")
    words.save_pretrained(tmp_path / "m")
    server = berth.serve(tmp_path / "m", f"--task={task}", *TOGETHER, env=PYTHON)
    pipeline = transformers.pipeline(task, built, tokenizer=words)
    calls = [(text, own) for text in ["no", TEXTS[0], TEXTS[:2], TEXTS[1]] for own in options]
    faulty = partial(ask, server, {"b64": 1}, **options[0])
    *replies, refusal = server.batched(
        [*(partial(ask, server, text, **own) for text, own in calls), faulty], 1
    )
    for reply, (text, own) in zip(replies, calls, strict=True):
        assert_same(answer(reply), pipeline(text, **own))
    assert refusal.status_code == 400


def test_an_encoder_decoder(berth, tmp_path):
    words = seq2seq.tokenizer("t5")
    config = transformers.MT5Config(vocab_size=len(words), **seq2seq.T5)
    built = transformers.MT5ForConditionalGeneration(config).eval()
    shake(built.parameters(), 1)
    built.save_pretrained(tmp_path / "m")
    words.save_pretrained(tmp_path / "m")
    server = berth.serve(
        tmp_path / "m", *TOGETHER, env=PYTHON | {"HF_TASK": "text2text-generation"}
    )
    for options in [{}, {"num_beams": 3, "num_return_sequences": 2}]:
        options["max_new_tokens"] = 12
        outputs = [
            built.generate(words.encode(text, return_tensors="pt"), **options) for text in TEXTS
        ]
        texts = [words.batch_decode(output, skip_special_tokens=True) for output in outputs]
        wanted = [[{"generated_text": text} for text in own] for own in texts]
        replies = together([partial(ask, server, text, **options) for text in TEXTS])
        assert [answer(reply) for reply in replies] == wanted
    assert answer(ask(server, TEXTS, **options)) == wanted
    assert_refused(ask(server, "no", no_such_option=1), 400, "no_such_option")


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
    assert "task      audio-classification" in berth.check(tmp_path / "m", "--pipeline", env=PYTHON)
