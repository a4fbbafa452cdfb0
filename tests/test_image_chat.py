"""Images in chats: SmolVLM's family, Gemma 3, Qwen3-VL and Qwen3.5 beside transformers."""

from functools import partial

import anthropic
import openai
import pytest
import torch
from support import decoders, pictures, seq2seq, sight
from support.decoders import COMPILER, STORY, TOLERANCE
from support.server import answer, assert_refused, together
from support.sight import CHAT_MODELS, chat, data_url

WAYS = {
    "kernels": [],
    "libtorch": ["--gpu-kernels=emulated"],
    "split": ["--devices=cpu:0,cpu:1", "--tensor-parallel=2"],
}
WIDE, TALL, TINY = sight.files()
CHATS = [
    [chat(WIDE, "What is it?")],
    [chat(STORY, TALL, "and", TINY), {"role": "assistant", "content": "A fox."}, chat(WIDE)],
    [{"role": "user", "content": "How is the weather?"}],
]
COUNT = 10


def ask(server, messages, model="model", **fields):
    report = {"logprobs": True, "top_logprobs": 8, "return_tokens_as_token_ids": True}
    greedy = {"temperature": 0, "max_tokens": COUNT, "ignore_eos": True}
    body = {"model": model, "messages": messages} | greedy | report | fields
    return server.post("/v1/chat/completions", json=body)


def expected(built, processor, messages):
    """The length of the prompt, and the log-probabilities of each greedy step."""
    inputs = sight.prepared(processor, messages)
    options = {"do_sample": False, "max_new_tokens": COUNT, "eos_token_id": None}
    with torch.no_grad():
        output = built.generate(
            **inputs, **options, output_logits=True, return_dict_in_generate=True
        )
    return inputs["input_ids"].shape[1], torch.cat(output.logits).log_softmax(-1)


def assert_agrees(reply, wanted, tolerance=TOLERANCE):
    reply, (length, rows) = answer(reply), wanted
    assert reply["usage"]["prompt_tokens"] == length
    for entry, row in zip(reply["choices"][0]["logprobs"]["content"], rows, strict=True):
        for rival in entry["top_logprobs"]:
            wanted = row[int(rival["token"].split(":")[1])].item()
            assert rival["logprob"] == pytest.approx(wanted, abs=tolerance)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", CHAT_MODELS)
def test_each_family_agrees_with_an_adapter_in_one_batch(berth, tmp_path, kind, way):
    base, processor = CHAT_MODELS[kind]()
    folder = sight.save(tmp_path / "m", base, processor)
    models = {"model": base, "a": seq2seq.save_adapter(folder / "adapters/a", base)}
    flags = ["--model-name=model", "--max-batch-tokens=13", *WAYS[way]]
    server = berth.serve(folder, *flags, env=COMPILER)
    cases = [(name, messages) for name in models for messages in CHATS]
    replies = together([partial(ask, server, messages, name) for name, messages in cases])
    for reply, (name, messages) in zip(replies, cases, strict=True):
        assert_agrees(reply, expected(models[name], processor, messages))
    assert not [each for each in server.warnings() if "kernels" not in each["message"]]


@pytest.mark.parametrize("kind", CHAT_MODELS)
def test_the_prefix_cache_never_takes_one_image_for_another(berth, tmp_path, kind):
    built, processor = CHAT_MODELS[kind]()
    server = berth.serve(sight.save(tmp_path / "m", built, processor), "--model-name=model")
    other = pictures.as_file(pictures.opened(WIDE).rotate(180), "PNG")
    flipped = pictures.as_file(pictures.opened(WIDE).transpose(0), "PNG")

    def cached(*parts):
        messages = [chat(*parts)]
        return assert_agrees(ask(server, messages), expected(built, processor, messages))

    assert cached(STORY * 2, WIDE, "Why?") == 0
    # A recurrent model keeps its state where prompts part only once it has seen them part.
    cached(STORY * 2, other, "Why?")
    before_the_image = cached(STORY * 2, flipped, "Why?")
    # That prefix ends within the image, where the question is as short as this.
    assert 0 < before_the_image < cached(STORY * 2, WIDE, "Why?")
    assert cached(STORY * 2, WIDE, "Why?", other) >= before_the_image


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    built, processor = CHAT_MODELS["gemma3"]()
    return sight.save(tmp_path_factory.mktemp("gemma"), built, processor), built, processor


def test_each_dialects_image_parts(berth, gemma):
    folder, built, processor = gemma
    server = berth.serve(folder, "--model-name=model")
    _, rows = expected(built, processor, CHATS[0])
    wanted = processor.decode(rows.argmax(-1), skip_special_tokens=True)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    request = {"model": "model", "temperature": 0}
    reply = client.chat.completions.create(messages=CHATS[0], max_tokens=COUNT, **request)
    assert reply.choices[0].message.content == wanted

    parts = [{"type": "input_image", "image_url": data_url(WIDE)}]
    parts.append({"type": "input_text", "text": "What is it?"})
    turn = [{"role": "user", "content": parts}]
    assert (
        client.responses.create(input=turn, max_output_tokens=COUNT, **request).output_text
        == wanted
    )

    source = {"type": "base64", "media_type": "image/png", "data": pictures.as_text(WIDE)}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    turn = [{"role": "user", "content": parts}]
    reply = client.messages.create(
        model="model", messages=turn, max_tokens=COUNT, extra_body=request
    )
    assert reply.content[0].text == wanted

    reply = server.invoke({"messages": CHATS[0], "max_tokens": COUNT, "temperature": 0})
    assert answer(reply)["choices"][0]["message"]["content"] == wanted
    assert "task      image-text-to-text" in berth.check(folder)


def test_refusals(berth, gemma, llama):
    flags = ["--model-name=model", "--max-images=2", "--max-image-pixels=20000"]
    server = berth.serve(gemma[0], *flags, "--max-model-len=64")
    link = {"type": "image_url", "image_url": {"url": f"{server.url}/a.png"}}
    for messages, status, words in [
        ([chat(TINY, TINY, TINY)], 400, "--max-images"),
        ([chat(TINY, TINY, STORY)], 400, "--max-model-len"),
        ([chat(TINY, TALL)], 413, "--max-image-pixels"),
        ([chat(b"GIF89a")], 400, "cannot be decoded"),
        ([chat(TINY, "<start_of_image>")], 400, "no text may spell"),
        ([chat(TINY, "<soft>")], 400, "no text may spell"),
        ([{"role": "user", "content": [link]}], 400, "--allow-source"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], 400, "not text or an image"),
    ]:
        assert_refused(ask(server, messages), status, words)
    assert_refused(ask(server, [chat(TINY)], truncate_prompt_tokens=20), 400, "truncation")
    assert_refused(ask(llama, [chat(TINY)], None), 400, "no images")


def test_its_text_model_is_served_without_its_tower(berth, tmp_path):
    built, processor = CHAT_MODELS["gemma3"]()
    folder = sight.save(tmp_path / "m", built, processor)
    wanted = expected(built, processor, CHATS[2])
    server = berth.serve(folder, "--model-name=model", "--max-images=0")
    assert_agrees(ask(server, CHATS[2]), wanted)
    assert_refused(ask(server, CHATS[0]), 400, "--max-images")

    decoders.edit_json(folder / "config.json", mm_tokens_per_image=7)
    server = berth.serve(folder, "--model-name=model")
    assert_agrees(ask(server, CHATS[2]), wanted)
    assert_refused(ask(server, CHATS[0]), 400, "no images")
    assert server.warnings("mm_tokens_per_image")
