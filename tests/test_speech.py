"""Whisper beside transformers: a tiny random one for the arithmetic, and whisper-tiny."""

import difflib
import json
import os
import re
import subprocess
from functools import partial

import openai
import pytest
import torch
import transformers
from conftest import Berth
from support import seq2seq, sound
from support.decoders import COMPILER, TOLERANCE
from support.encoders import ask
from support.jobs import finished, json_lines
from support.pictures import as_text
from support.server import answer, assert_refused, together
from support.sound import ESSAY, RATE, SENTENCE, samples, spoken
from support.whisper import tiny

pytestmark = pytest.mark.timeout(600)

HUB = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))}
NAME = "openai/whisper-tiny"
WAYS = {
    "kernels": [],
    "libtorch": ["--gpu-kernels=emulated"],
    "split": ["--devices=cpu:0,cpu:1", "--tensor-parallel=2"],
}
FRENCH = ("Bonjour, je voudrais un café et un verre d'eau, s'il vous plaît.", "fr")


def transcribe(server, file, route="transcriptions", **fields):
    return server.post(f"/v1/audio/{route}", files={"file": ("a", file)}, data=fields)


@torch.no_grad()
def segments_of(built, extractor, file, **options):
    heard = samples(file)
    whole = {"truncation": False, "padding": "longest"} if len(heard) > extractor.n_samples else {}
    features = extractor(heard, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    options = {"task": "transcribe", "return_timestamps": True, "return_segments": True} | options
    return built.generate(input_features=features, **options)["segments"][0]


@pytest.mark.parametrize("way", WAYS)
def test_a_tiny_model_agrees_with_an_adapter_in_one_batch(berth, tmp_path, way):
    base, extractor = tiny(folder := tmp_path / "m")
    targets = ["q_proj", "k_proj", "v_proj", "fc2", "conv2"]
    adapted = seq2seq.save_adapter(folder / "adapters/a", base, target_modules=targets)
    models = {"model": base, "a": adapted.merge_and_unload()}
    server = berth.serve(folder, "--model-name=model", *WAYS[way], env=COMPILER)
    ways = [{}, {"language": "german"}, {"num_beams": 3}]
    cases = [
        (name, file, how) for name in models for file in (spoken("No"), spoken()) for how in ways
    ]
    verbose = partial(transcribe, server, response_format="verbose_json")
    replies = together([partial(verbose, file, model=name, **how) for name, file, how in cases])
    for reply, (name, file, how) in zip(replies, cases, strict=True):
        got, wanted = answer(reply)["segments"], segments_of(models[name], extractor, file, **how)
        assert [each["start"] for each in got] == pytest.approx(
            [each["start"].item() for each in wanted]
        )
        for own, other in zip(got, wanted, strict=True):
            # transformers leaves the next window's first timestamp on a window's last segment.
            assert other["tokens"].tolist() in (
                own["tokens"],
                [*own["tokens"], other["tokens"][-1]],
            )
    assert not [each for each in server.warnings() if "kernels" not in each["message"]]


def test_the_spectrum_gives_the_extractors_log_probabilities(berth, tmp_path):
    built, extractor = tiny(tmp_path / "m")
    server, file = berth.serve(tmp_path / "m"), spoken("No")
    reply = transcribe(
        server, file, language="en", response_format="verbose_json", max_new_tokens=5
    )
    first = answer(reply)["segments"][0]
    features = extractor(samples(file), sampling_rate=RATE, return_tensors="pt").input_features
    options = {"max_new_tokens": 5, "language": "en", "return_timestamps": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    output = built.generate(features, **options, force_unique_generate_call=True)
    rows = torch.cat(output.logits).log_softmax(-1)
    chosen = rows[range(len(rows)), output.sequences[0, -len(rows) :]]
    assert first["avg_logprob"] == pytest.approx(chosen.mean().item(), abs=TOLERANCE)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    with Berth(tmp_path_factory.mktemp("whisper")) as runner:
        yield runner.serve(
            env=HUB | {"HF_MODEL_ID": NAME, "HF_TASK": "automatic-speech-recognition"}
        )


@pytest.fixture(scope="module")
def recognise():
    """Greedy, as the Hugging Face container's pipeline is."""
    pipeline = transformers.pipeline("automatic-speech-recognition", NAME)

    def call(file, generate_kwargs=None, **options):
        generate_kwargs = {"num_beams": 1} | (generate_kwargs or {})
        return json.loads(
            json.dumps(pipeline(samples(file), generate_kwargs=generate_kwargs, **options))
        )

    call.pipeline = pipeline
    return call


@pytest.mark.parametrize(
    "speech, parameters",
    [
        ((), {}),
        ((), {"return_timestamps": True, "generate_kwargs": {"num_beams": 5}}),
        ((ESSAY,), {"return_timestamps": True}),
        (FRENCH, {"return_language": True}),
        (FRENCH, {"generate_kwargs": {"task": "translate", "language": "french"}}),
    ],
    ids=["plain", "beams", "long", "detected", "translated"],
)
def test_the_pipelines_answers(whisper, recognise, speech, parameters):
    file = spoken(*speech)
    assert answer(ask(whisper, as_text(file), **parameters)) == recognise(file, **parameters)
    assert not whisper.warnings()


def test_openais_client(whisper, recognise):
    client, file = openai.OpenAI(base_url=f"{whisper.url}/v1", api_key="none"), spoken(ESSAY)
    create = partial(client.audio.transcriptions.create, model="whisper-1", file=("a.wav", file))
    wanted = recognise(file, return_timestamps=True)
    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
    assert verbose.duration == len(samples(file)) / RATE > 30 and verbose.language == "english"
    chunks = [{"timestamp": [each.start, each.end], "text": each.text} for each in verbose.segments]
    assert chunks == wanted["chunks"] and verbose.text == wanted["text"].strip()

    cues = re.findall(r"(\d+)\n00:00:(\d\d,\d{3}) --> \S+\n(.*)\n\n", create(response_format="srt"))
    assert [
        (int(number), float(start.replace(",", ".")), text) for number, start, text in cues
    ] == [
        (number, each["timestamp"][0], each["text"].strip())
        for number, each in enumerate(chunks, 1)
    ]
    short = partial(create, file=("a.wav", spoken()))
    text = recognise(spoken())["text"].strip()
    assert short().text == text and short(response_format="text") == f"{text}\n"
    assert short(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")
    assert [event.type for event in short(stream=True)][-1] == "transcript.text.done"

    hint = "THANK YOU, AND GOOD DAY TO YOU."
    ids = recognise.pipeline.tokenizer.get_prompt_ids(hint, return_tensors="pt")
    assert short(prompt=hint).text == recognise(spoken(), {"prompt_ids": ids})["text"].strip()
    french = spoken(*FRENCH)
    translated = client.audio.translations.create(model="whisper-1", file=("a.wav", french))
    assert translated.text == recognise(french, {"task": "translate"})["text"].strip()


def test_every_form_of_file_gives_what_ffmpeg_would(whisper, recognise):
    for name, file in sound.every_form().items():
        got = answer(whisper.invoke(file, "audio/x-audio"))["text"]
        # The two resample through different filters.
        assert difflib.SequenceMatcher(None, got, recognise(file)["text"]).ratio() > 0.9, name
        seconds = answer(
            transcribe(whisper, file, response_format="verbose_json", max_new_tokens=1)
        )
        assert seconds["duration"] == pytest.approx(len(samples(file)) / RATE, abs=0.05), name


def test_joined_files_are_heard_to_their_end(berth, tmp_path):
    tiny(tmp_path / "m")
    server = berth.serve(tmp_path / "m")
    for suffix in "mp3", "ogg":
        parts = [sound.convert(spoken(text), suffix, "-ar", "44100") for text in ("No", SENTENCE)]
        reply = transcribe(server, b"".join(parts), response_format="verbose_json")
        wanted = sum(len(samples(part)) for part in parts) / RATE
        assert answer(reply)["duration"] == pytest.approx(wanted, abs=0.15), suffix


def test_refusals(berth, tmp_path, llama):
    tiny(tmp_path / "m")
    server, file = berth.serve(tmp_path / "m", "--max-audio-duration=2s"), spoken("No")
    for reply, status, words in [
        (transcribe(server, spoken()), 413, "--max-audio-duration"),
        (transcribe(server, sound.convert(file, "ogg", "-c:a", "libopus")), 400, "Opus"),
        (transcribe(server, b"\x80 is no sound"), 400, "WAV, FLAC"),
        (transcribe(server, sound.convert(file, "m4a")[:999]), 400, "cut short"),
        (transcribe(server, sound.convert(file, "m4a", "-ac", "6")), 400, "one channel or two"),
        (transcribe(server, b""), 400, "empty"),
        (transcribe(server, file[:22] + b"\x01\xa6" + file[24:]), 400, "header is damaged"),
        (transcribe(server, file[: file.index(b"data") + 8]), 400, "no samples"),
        (transcribe(server, file, language="klingon"), 400, "klingon"),
        (transcribe(server, file, language="ja"), 400, "does not know"),
        (transcribe(server, file, prompt="<|endoftext|>"), 400, "special token"),
        (transcribe(server, file, **{"timestamp_granularities[]": "word"}), 400, "words"),
        (transcribe(server, file, response_format="xml"), 400, "response_format"),
        (server.post("/v1/audio/transcriptions", json={}), 400, "multipart"),
        (server.post("/v1/completions", json={"prompt": "a"}), 400, "speech-recognition"),
        (transcribe(llama, file), 400, "no recordings"),
    ]:
        assert_refused(reply, status, words)


def test_a_folder_of_recordings_and_the_checks_own_line(berth, transform, tmp_path):
    tiny(folder := tmp_path / "m")
    server = berth.serve(folder, "--model-name=model")
    (tmp_path / "in/deep").mkdir()
    files = {"a.wav": spoken("No"), "deep/b.MP3": sound.convert(spoken(), "mp3")}
    for name, file in files.items():
        (tmp_path / "in" / name).write_bytes(file)
    finished(transform(folder))
    for name, file in files.items():
        assert json_lines(tmp_path / f"out/{name}.out") == [
            answer(server.invoke(file, "audio/mpeg"))
        ]

    port = server.address.split(":")[1]
    report = berth.check(folder, "--model-name=model", f"--http-port={port}")
    assert "task      automatic-speech-recognition" in report
    [line] = [line for line in report.splitlines() if "curl" in line]
    assert '"text"' in subprocess.check_output(line, shell=True, text=True)


@pytest.mark.parametrize("max_length", [12, 38, 40])
def test_a_transcript_that_never_ends_is_cut_where_transformers_cuts_it(
    berth, tmp_path, max_length
):
    built, extractor = tiny(tmp_path)
    built.generation_config.max_length = max_length
    built.generation_config.suppress_tokens.append(built.config.eos_token_id)
    built.generation_config.save_pretrained(tmp_path)
    file = spoken("No")
    features = extractor(samples(file), sampling_rate=RATE, return_tensors="pt").input_features
    ids = built.generate(input_features=features, language="en", task="transcribe")[0]
    server = berth.serve(tmp_path)
    answer(transcribe(server, file, language="en"))
    assert server.metric("generated_tokens_total") == len(ids)
