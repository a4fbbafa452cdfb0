"""A generator that berth has no code for, which transformers runs behind berth's own routes."""

import os
import signal
import subprocess

import pytest
import torch
import transformers
from support import decoders
from support.decoders import assert_agrees, check, complete, greedy, prompt_ids, scored
from support.handlers import PYTHON
from support.server import answer

SIZES = {"vocab_size": decoders.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
FAMILIES = {
    "opt": {"ffn_dim": 40, "num_attention_heads": 4, "word_embed_proj_dim": 32},
    "mamba": {"state_size": 4},
}


def save(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, eos_token_id=2, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    decoders.shake(model.parameters(), 1)
    model.save_pretrained(folder)
    decoders.tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_it_chats_streams_and_samples(berth, tmp_path, family):
    model = save(folder := tmp_path / "m", family)
    server = berth.serve(folder, "--max-batch-tokens=16", env=PYTHON)
    assert server.warnings("slow path")
    messages = [{"role": "user", "content": "How is the weather"}]
    body = {"messages": messages, "max_tokens": 9, "temperature": 0}
    prompt = decoders.tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    wanted = greedy(model, prompt["input_ids"], 9)
    [choice] = answer(server.post("/v1/chat/completions", json=body))["choices"]
    assert choice["message"]["content"] == wanted
    streamed = server.post("/v1/chat/completions", json=body | {"stream": True})
    events = decoders.stream_events(streamed)[:-1]
    assert "".join(each["choices"][0]["delta"].get("content") or "" for each in events) == wanted
    sampled = {"prompt": "How", "max_tokens": 9, "temperature": 2, "ignore_eos": True}
    texts = [complete(server, sampled | {"seed": seed})["choices"][0]["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_sequences_take_turns_and_outlive_a_lost_worker(berth, tmp_path):
    model = save(folder := tmp_path / "m", "opt")
    server = berth.serve(folder, "--max-batch-tokens=16", env=PYTHON)
    prompts = [prompt_ids(length, length) for length in (1, 17, 40)]
    for choice, prompt in zip(complete(server, scored(prompts))["choices"], prompts, strict=True):
        assert_agrees(choice, model, prompt)
    worker = int(subprocess.check_output(["pgrep", "-P", str(server.process.pid)]))
    os.kill(worker, signal.SIGKILL)
    check(server, model, prompts[1])


def test_it_needs_to_be_allowed_and_names_what_it_cannot_do(berth, tmp_path):
    save(folder := tmp_path / "m", "opt")
    error = berth.fails(folder)
    assert "OPTForCausalLM is not implemented" in error and "set --python python3" in error
    assert "--quantize cannot be used" in berth.fails(folder, "--quantize=int8", env=PYTHON)
    decoders.edit_json(folder / "config.json", num_hidden_layers=3)
    assert "the checkpoint lacks 16 tensors" in berth.fails(folder, env=PYTHON)
