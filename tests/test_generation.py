"""The engine: sampling, stopping, the KV cache, and callers that leave."""

import collections
import json
import signal
import socket
from functools import partial

import pytest
import torch
import transformers
from support import decoders
from support.decoders import (
    assert_agrees,
    complete,
    generate,
    greedy,
    ids_of,
    prompt_ids,
    scored,
    stream_events,
)
from support.decoders import text_of as text
from support.server import answer, assert_refused, together, wait_until

PROMPT = "How is the weather"
ENDLESS = {"inputs": PROMPT, "parameters": {"max_new_tokens": 16000, "ignore_eos": True}}


def streamed(server, **parameters):
    body = {"inputs": PROMPT, "parameters": parameters, "stream": True}
    return stream_events(server.invoke(body))


@pytest.mark.parametrize(
    ("parameters", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.4}, [transformers.TemperatureLogitsWarper(0.4)]),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.3}, [transformers.TopPLogitsWarper(0.3)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 0.7, "top_k": 9, "top_p": 0.8},
            [
                transformers.TemperatureLogitsWarper(0.7),
                transformers.TopKLogitsWarper(9),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
    ],
)
def test_samples_follow_transformers_distribution(llama, parameters, warpers):
    prompt = prompt_ids(5)
    scores = decoders.logprobs(decoders.model(), prompt, [0])[-1:]
    wanted = transformers.LogitsProcessorList(warpers)(None, scores)[0].softmax(-1)
    body = scored(prompt, 1, echo=False, logprobs=0, temperature=1, n=128) | parameters
    replies = [complete(llama, body | {"seed": seed}) for seed in range(32)]
    counts = collections.Counter(ids_of(one)[0] for each in replies for one in each["choices"])
    seen = torch.tensor([counts[token] for token in range(len(wanted))])
    assert not seen[wanted == 0].any()
    deviation = (4096 * wanted * (1 - wanted)).sqrt()
    assert ((seen - 4096 * wanted).abs() <= 4 * deviation + 2).all()


def test_a_seed_gives_the_same_text_alone_and_among_others(llama):
    sample = partial(generate, llama, count=30, do_sample=True, ignore_eos=True)
    alone = text(sample(seed=7))
    replies = together([partial(sample, seed=seed) for seed in (7, 8, 7, None, None, 9)])
    texts = [text(reply) for reply in replies]
    assert texts[0] == texts[2] == alone and len(set(texts)) == 5
    unseeded = answer(sample(details=True))
    assert text(sample(seed=unseeded["details"]["seed"])) == unseeded["generated_text"]


def test_the_repetition_penalty_is_transformers_own(llama):
    wanted = greedy(decoders.model(), decoders.STORY, 60, repetition_penalty=1.8)
    assert wanted != greedy(decoders.model(), decoders.STORY, 60)
    assert text(generate(llama, decoders.STORY, 60, repetition_penalty=1.8)) == wanted


def test_presence_and_frequency_penalties_and_bias(llama):
    prompt, penalties = prompt_ids(9), {"presence_penalty": -0.7, "frequency_penalty": 0.4}
    body = scored(prompt, 60, echo=False, logit_bias={"77": 3}, **penalties)
    generated = ids_of(complete(llama, body)["choices"][0])
    rows = decoders.logprobs(decoders.model(), prompt, generated)[-60:]
    for step, row in enumerate(rows):
        counts = torch.bincount(torch.tensor(generated[:step], dtype=int), minlength=len(row))
        row[77] += 3
        assert (row + 0.7 * (counts > 0) - 0.4 * counts).argmax() == generated[step]
    assert len(set(generated)) < 60


def test_each_end_token_of_the_generation_config_stops(berth, tmp_path, llama):
    prompt = decoders.tokenizer().encode(PROMPT)
    end = ids_of(complete(llama, scored(prompt, 5))["choices"][0])[-1]
    folder = decoders.save(tmp_path / "m")
    decoders.edit_json(folder / "generation_config.json", eos_token_id=[2, end])
    server = berth.serve(folder)
    reply = answer(generate(server, count=30, details=True))
    assert reply["generated_text"] == greedy(decoders.model(), PROMPT, 4)
    assert reply["details"]["finish_reason"] == "eos_token"
    later = greedy(decoders.model(), PROMPT, 9, eos_token_id=[2, end], min_new_tokens=9)
    assert text(generate(server, count=9, min_new_tokens=9)) == later


def spell_out(words, sentence):
    """Parameters that force a sentence whose tokens are all different."""
    ids = words.encode(sentence, add_special_tokens=False)
    assert len(set(ids)) == len(ids)
    # Each token beats the next by far, until the penalty for having come up sinks it.
    bias = {str(token): 100 - 8 * index for index, token in enumerate(ids)}
    return {"max_new_tokens": len(ids), "logit_bias": bias, "repetition_penalty": 100}


@pytest.mark.parametrize("like_sentencepiece", [False, True])
def test_a_stream_never_splits_a_character(berth, tmp_path, like_sentencepiece):
    server = berth.serve(decoders.save(tmp_path / "m", like_sentencepiece=like_sentencepiece))
    words = decoders.tokenizer(like_sentencepiece)
    lines = streamed(server, **spell_out(words, " fox🦊é"))
    assert [line["token"]["text"] for line in lines] == [" fox", "", "", "", "🦊", "", "é"]
    assert lines[-1]["generated_text"] == " fox🦊é"


def test_random_bytes_stream_as_transformers_decodes_them(llama):
    for seed in range(10):
        lines = streamed(llama, max_new_tokens=60, do_sample=True, seed=seed)
        ids = [line["token"]["id"] for line in lines]
        wanted = decoders.tokenizer().decode(ids, skip_special_tokens=True)
        assert "".join(line["token"]["text"] for line in lines) == wanted


@pytest.mark.parametrize(
    ("stops", "pieces", "reason"),
    [
        (["x jumps o"], [" fo", "", ""], "stop_sequence"),
        (["x jumps under"], [" fo", "", "x jumps over", " dog"], "length"),
        ([" dog!"], [" fox", " jumps", " over", " dog"], "length"),
        (["ver", "s ov"], [" fox", " jump", ""], "stop_sequence"),
    ],
)
def test_no_part_of_a_stop_sequence_leaks(llama, stops, pieces, reason):
    forced = spell_out(decoders.tokenizer(), " fox jumps over dog")
    lines = streamed(llama, stop_sequences=stops, details=True, **forced)
    assert [line["token"]["text"] for line in lines] == pieces
    assert lines[-1]["generated_text"] == "".join(pieces)
    assert lines[-1]["details"]["finish_reason"] == reason


def test_a_prompt_that_is_too_long_gets_both_lengths(llama):
    reply = llama.post("/v1/completions", json={"prompt": prompt_ids(600)})
    assert_refused(reply, 400, "600 tokens", "512")
    reply = llama.post("/v1/completions", json={"prompt": prompt_ids(500), "max_tokens": 13})
    assert_refused(reply, 400, "500 tokens", "13 more", "512")
    assert_refused(generate(llama, "word " * 1_000_000), 400, "5000000 bytes", "512")
    # A default gives way.
    reply = complete(llama, {"prompt": prompt_ids(510), "ignore_eos": True})
    assert reply["usage"]["total_tokens"] == 512
    last = decoders.tokenizer().encode(decoders.STORY * 50)[-9:]
    wanted = greedy(decoders.model(), last, 8)
    assert text(generate(llama, decoders.STORY * 50, truncate=9)) == wanted


def test_a_prompt_of_the_whole_length_can_be_scored(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m"), "--kv-cache-size=32KB")
    prompt = prompt_ids(128)
    [choice] = complete(server, scored(prompt, 0))["choices"]
    wanted = decoders.logprobs(decoders.model(), prompt[:-1], prompt[-1:])[-1, prompt[-1]]
    assert choice["logprobs"]["token_logprobs"][-1] == pytest.approx(wanted.item(), abs=1e-3)
    assert server.post("/v1/completions", json=scored([*prompt, 5], 0)).status_code == 400


def test_preemption_changes_no_answer(berth, tmp_path):
    # 128 tokens, for sequences of up to 90.
    server = berth.serve(decoders.save(tmp_path / "m"), "--kv-cache-size=32KB")
    assert server.warnings("limited to 128")
    prompts = [prompt_ids(10 + 4 * seed, seed) for seed in range(6)]
    choices = complete(server, scored(prompts, 60))["choices"]
    for choice, prompt in zip(choices, prompts, strict=True):
        assert_agrees(choice, decoders.model(), prompt, 60)
    assert server.metric("preemptions_total") > 0
    assert server.metric("kv_cache_capacity_tokens") == 128
    wait_until(lambda: server.metric("kv_cache_used_tokens") == 0)


def test_the_prefix_cache_never_crosses_adapters_or_reloads(berth, tmp_path):
    first = decoders.save_adapter(tmp_path / "m/adapters/a")
    server, prompt = (
        berth.serve(decoders.save(tmp_path / "m"), "--enable-management"),
        prompt_ids(50),
    )

    def cached_tokens(name, reference):
        reply = complete(server, scored(prompt, echo=False, model=name))
        assert_agrees(reply["choices"][0], reference, prompt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    for name, reference in (("model", decoders.model()), ("a", first)):
        assert [cached_tokens(name, reference) for _ in range(2)] == [0, 48]
    second = decoders.save_adapter(tmp_path / "m/adapters/a", seed=2)
    answer(server.post("/adapters/a/update"))
    assert [cached_tokens("a", second) for _ in range(2)] == [0, 48]
    assert server.metric("cached_prompt_tokens_total") == 3 * 48
    assert server.metric("prompt_tokens_total") == 6 * 50
    assert server.metric("generated_tokens_total") == 6 * 12
    assert server.metric("time_to_first_token_seconds_count") == 6
    assert server.metric("tokens_per_second_count") == 6


def test_batching_off_repeats_bit_for_bit(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m"), "--batching=off")
    body = scored(prompt_ids(40), echo=False)
    replies = together([partial(complete, server, body)] * 4)
    assert all(reply["choices"] == replies[0]["choices"] for reply in replies)
    assert server.metric("batch_requests_sum") == server.forward_calls()
    assert server.metric("cached_prompt_tokens_total") == 0


def send_and_never_read(server, body):
    host, port = server.address.split(":")
    link, data = socket.socket(), json.dumps(body).encode()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    link.connect((host, int(port)))
    head = f"POST /invocations HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(data)}\r\n\r\n"
    link.sendall(head.encode() + data)
    return link


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(berth, tmp_path, stream):
    server = berth.serve(decoders.save(tmp_path / "m", "slow"), "--max-batch-size=1")
    with send_and_never_read(server, ENDLESS | {"stream": stream}):
        wait_until(lambda: server.metric("generated_tokens_total") > 3)
    assert text(generate(server)) == greedy(decoders.model("slow"), PROMPT, 8)
    assert server.metric("generated_tokens_total") < 2000


def test_a_late_request_joins_the_batch_and_leaves_first(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m", "slow"))
    with send_and_never_read(server, ENDLESS):
        wait_until(lambda: server.metric("running_sequences") == 1)
        assert text(generate(server)) == greedy(decoders.model("slow"), PROMPT, 8)
        assert server.metric("running_sequences") >= 1


def test_a_reader_that_has_stalled_holds_up_nobody(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m"), "--max-batch-size=64")
    # Tens of megabytes, which no socket buffers.
    parameters = {"max_new_tokens": 400, "ignore_eos": True, "top_n_tokens": 20, "n": 64}
    with send_and_never_read(server, {"inputs": PROMPT, "parameters": parameters, "stream": True}):
        wait_until(lambda: server.metric("generated_tokens_total") == 400 * 64)
        assert text(generate(server)) == greedy(decoders.model(), PROMPT, 8)


def test_a_full_queue_refuses_and_health_stays_up(berth, tmp_path):
    flags = ["--max-batch-size=1", "--max-queue=1"]
    server = berth.serve(decoders.save(tmp_path / "m", "slow"), *flags)
    with send_and_never_read(server, ENDLESS), send_and_never_read(server, ENDLESS):
        wait_until(lambda: server.metric("queue_depth") == server.metric("running_sequences") == 1)
        assert_refused(generate(server), 503, "--max-queue")
        assert server.get("/ping").ok


def test_a_deadline_ends_a_reply_and_a_stream(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "m", "slow"), "--request-timeout=1s")
    assert_refused(server.invoke(ENDLESS), 504, "--request-timeout")
    *tokens, last = stream_events(server.invoke(ENDLESS | {"stream": True}))
    assert tokens and last["code"] == 504 and "--request-timeout" in last["error"]
    assert server.metric("errors_total", status=504) == 2
    wait_until(lambda: server.metric("running_sequences") == 0)


def test_sigterm_lets_a_stream_finish_and_ends_one_that_cannot(berth, tmp_path):
    flags = ["--shutdown-delay=0s", "--shutdown-timeout=8s"]
    server = berth.serve(decoders.save(tmp_path / "m", "slow"), *flags)
    short = {"inputs": PROMPT, "parameters": {"max_new_tokens": 100, "ignore_eos": True}}
    replies = [server.invoke(body | {"stream": True}, stream=True) for body in (ENDLESS, short)]
    server.process.send_signal(signal.SIGTERM)
    cut, whole = together([partial(stream_events, reply) for reply in replies])
    assert len(whole) == 100 and "generated_text" in whole[-1]
    assert cut[-1]["code"] == 503 and server.wait() == 0
