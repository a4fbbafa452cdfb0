"""Answers have transformers' tokens and end where its do, over generated settings."""

import random

import pytest
import torch
import transformers
from support import decoders
from support.decoders import complete, edit_json, greedy, ids_of, scored
from support.server import answer

CASES, COUNT = 60, 16
PROMPT = "How is the weather"
HUGGING_FACE = "--invocations-format=huggingface"


@torch.no_grad()
def generated(model, ids, **options):
    ids = torch.tensor([ids])
    options = {
        "max_new_tokens": COUNT,
        "pad_token_id": 0,
        "tokenizer": decoders.tokenizer(),
    } | options
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
        0, ids.shape[1] :
    ].tolist()


def some_keys(chance, prompt, free):
    """`free` is the answer without any, so that each has an effect."""
    at = chance.randrange(1, COUNT - 2)
    text = decoders.tokenizer().decode(prompt + free[: at + 1])
    stop = text[-chance.randint(2, 9) : chance.choice([None, -1])]
    keys = {
        "eos_token_id": chance.choice([free[at], [2, free[at]]]),
        "min_new_tokens": chance.randint(1, COUNT),
        "min_length": len(prompt) + chance.randint(1, COUNT),
        "stop_strings": [stop if stop.isascii() else "never"],
        "sequence_bias": [[free[at - 1 : at + 1], -9.0], [[free[-1]], 1.5]],
        "bad_words_ids": [free[at - 1 : at + 1], [free[-2]]],
        "suppress_tokens": free[at : at + 2],
        "begin_suppress_tokens": free[:1],
        "no_repeat_ngram_size": chance.randint(1, 2),
        "forced_eos_token_id": 2,
        "forced_bos_token_id": 40,
        "repetition_penalty": 1.3,
    }
    return {key: keys[key] for key in chance.sample(list(keys), chance.randint(1, 4))}


def test_generated_configs(berth, tmp_path):
    cases = []
    for seed in range(CASES):
        chance, folder = random.Random(seed), decoders.save(tmp_path / f"all/m{seed}")
        prompt = decoders.prompt_ids(chance.choice([1, 5, 20]), seed)
        keys = some_keys(
            chance,
            prompt,
            generated(decoders.model(), prompt, eos_token_id=383, suppress_tokens=[383]),
        )
        edit_json(folder / "generation_config.json", **keys)
        config = transformers.GenerationConfig.from_pretrained(folder)
        cases.append((keys, prompt, generated(decoders.model(), prompt, generation_config=config)))
    server = berth.serve(tmp_path / "all")
    for seed, (keys, prompt, wanted) in enumerate(cases):
        body = scored(
            prompt, COUNT, model=f"m{seed}", echo=False, ignore_eos=False, repetition_penalty=None
        )
        assert ids_of(complete(server, body)["choices"][0]) == wanted, keys
    assert not server.warnings()


def test_a_chat_ends_at_the_tokenizers_end_token(berth, tmp_path):
    edit_json(decoders.save(tmp_path / "model") / "generation_config.json", eos_token_id=5)
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
        "logit_bias": {"2": 100},
    }
    reply = answer(berth.serve(tmp_path / "model").post("/v1/chat/completions", json=body))
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "stop",
        1,
    )


def test_a_special_token_can_be_a_stop(llama):
    reply = complete(llama, {"prompt": PROMPT, "stop": "<s>", "logit_bias": {"1": 100}})
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "stop",
        1,
    )


def test_the_pipelines_own_stops_and_limits(berth, tmp_path):
    edit_json(
        decoders.save(tmp_path / "model") / "generation_config.json", num_beams=4, max_length=18
    )
    server = berth.serve(tmp_path / "model", HUGGING_FACE)

    def text(**parameters):
        body = {
            "inputs": PROMPT,
            "parameters": {"return_full_text": False, "num_beams": 1} | parameters,
        }
        return answer(server.invoke(body))[0]["generated_text"]

    assert text(num_beams=None) == greedy(
        decoders.model(), PROMPT, None, max_length=18, num_beams=4
    )
    assert text() == greedy(decoders.model(), PROMPT, None, max_length=18)
    free = generated(decoders.model(), decoders.tokenizer().encode(PROMPT))
    readable = next(token for token in free[2:] if token > 300)
    for options in {"eos_token_id": readable}, {"stop_strings": [f"<{readable}"]}:
        wanted = greedy(decoders.model(), PROMPT, COUNT, tokenizer=decoders.tokenizer(), **options)
        assert text(max_new_tokens=COUNT, **options) == wanted and wanted.endswith(f"<{readable}>")
    assert text(max_new_tokens=COUNT, max_time=0) == greedy(decoders.model(), PROMPT, 1)


@pytest.mark.parametrize(("side", "kept"), [("left", slice(-508, None)), ("right", slice(508))])
def test_a_prompt_is_truncated_to_fit(llama, side, kept):
    prompt = decoders.prompt_ids(600)
    body = scored(prompt, 4, truncate_prompt_tokens=-1, truncation_side=side)
    assert ids_of(complete(llama, body)["choices"][0])[:-4] == prompt[kept]


def test_a_prompt_alone_is_scored(llama):
    prompt = decoders.prompt_ids(9)
    reply = complete(llama, scored(prompt, 0))
    [choice] = reply["choices"]
    rows = decoders.logprobs(decoders.model(), prompt, [])
    wanted = [rows[index, token].item() for index, token in enumerate(prompt[1:])]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(wanted, abs=decoders.TOLERANCE)
    assert choice["text"] == decoders.tokenizer().decode(prompt)
    assert reply["usage"]["completion_tokens"] == 0


def test_a_salt_keeps_cached_prompts_apart(llama):
    def cached(salt):
        body = {"prompt": decoders.prompt_ids(50, 77), "max_tokens": 1, "cache_salt": salt}
        return complete(llama, body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 48]
