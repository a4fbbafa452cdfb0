"""The models that rewrite, see and hear, with requests and what transformers answers."""

import functools
import json

import torch
import transformers
from support import pictures, seq2seq, sight, sound, whisper
from support.encoders import assert_same

NAMES = ["rewriter", "viewer", "describer", "listener"]
TOKENS = 5


def as_json(body):
    return json.dumps(body).encode(), "application/json"


def equals(wanted, *keys):
    """A check of one part of a reply."""
    return lambda reply: functools.reduce(lambda part, key: part[key], keys, reply) == wanted


def rewriting(folder):
    """With beams, and an adapter."""
    base = seq2seq.model("flan-t5")
    adapted = seq2seq.save_adapter(seq2seq.save(folder, base) / "adapters/terse", base)
    options = {"max_new_tokens": TOKENS, "num_beams": 3}
    for choice, built in [({}, base), ({"adapters": "terse"}, adapted)]:
        for text in seq2seq.TEXTS:
            [wanted] = seq2seq.rewrite(built, text, **options)
            body = as_json({"inputs": text, "parameters": options} | choice)
            yield "/predictions/rewriter", *body, equals(wanted, 0, "generated_text")


def viewing(folder):
    built, processor = sight.image_model("vit", classifies=True)
    sight.save(folder, built, processor)
    classify = transformers.pipeline("image-classification", built, image_processor=processor)
    for file in sight.files():
        wanted = classify(pictures.opened(file))

        def is_right(reply, wanted=wanted):
            assert_same(reply, wanted)
            return True

        yield "/predictions/viewer", file, "image/png", is_right


def describing(folder):
    """The prompts differ only in their image, which the prefix cache must tell apart."""
    built, processor = sight.idefics3()
    sight.save(folder, built, processor)
    for file in sight.files():
        messages = [sight.chat("What is it?", file)]
        inputs = sight.prepared(processor, messages)
        output = built.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)
        answered = output[0, inputs["input_ids"].shape[1] :]
        wanted = processor.decode(answered, skip_special_tokens=True)
        body = {"model": "describer", "messages": messages, "max_tokens": TOKENS, "temperature": 0}
        is_right = equals(wanted, "choices", 0, "message", "content")
        yield "/v1/chat/completions", *as_json(body), is_right


def listening(folder):
    built, extractor = whisper.tiny(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    # It says much the same of each, so their lengths tell them apart.
    for count, file in enumerate(map(sound.spoken, ["No", "Yes", "Today"]), TOKENS):
        heard = extractor(sound.samples(file), sampling_rate=sound.RATE, return_tensors="pt")
        [output] = built.generate(heard.input_features, task="transcribe", max_new_tokens=count)
        wanted = words.decode(output, skip_special_tokens=True)
        path = f"/predictions/listener?max_new_tokens={count}"
        yield path, file, "audio/wav", equals(wanted, "text")


@torch.no_grad()
def save_models(folder):
    """For each name, requests: a path, a body, its type, and a check of the reply."""
    kinds = [rewriting, viewing, describing, listening]
    return {name: list(kind(folder / name)) for name, kind in zip(NAMES, kinds, strict=True)}
