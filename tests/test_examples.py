"""The examples with several models. Small checkpoints and the CPU's lanes stand in for theirs."""

import os
import re
import runpy
import shutil
import sys
from functools import partial

import torch
from support import decoders, encoders
from support.models import assert_close
from support.server import ROOT, answer, together


def copy_example(name, tmp_path, weights):
    folder, cores = (
        shutil.copytree(ROOT / "examples" / name, tmp_path / name),
        len(os.sched_getaffinity(0)),
    )
    for model, source in weights.items():
        text = re.sub(r"hf://[^\"]+", str(source), (folder / model / "berth.toml").read_text())
        text = re.sub(r"cuda:(\d)", lambda found: f"cpu:{int(found[1]) % cores}", text)
        (folder / model / "berth.toml").write_text(text)
    return folder


def test_ensemble(berth, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["make.py", str(folder := tmp_path / "m")])
    runpy.run_path(str(ROOT / "examples/ensemble/make.py"))
    server, row = berth.serve(folder, "--default-model=both"), [[5.1, 3.5, 1.4, 0.2]]
    reply = answer(server.invoke("5.1,3.5,1.4,0.2", "text/csv"))
    wanted = {
        name: torch.jit.load(folder / name / "model.pt")(torch.tensor(row)).detach()
        for name in ("linear", "deep")
    }
    assert_close([reply[name] for name in wanted], torch.stack([*wanted.values()]))
    assert_close(answer(server.post("/predictions/mean", json=row)), sum(wanted.values()) / 2)
    assert not server.warnings()


def test_workflow(berth, tmp_path):
    mood, ranker = encoders.model(labels=["NEGATIVE", "POSITIVE"]), encoders.model(labels=["score"])
    weights = {
        "mood": encoders.save(tmp_path / "a", mood),
        "ranker": encoders.save(tmp_path / "b", ranker),
        "writer": decoders.save(tmp_path / "c"),
    }
    server, seen = berth.serve(copy_example("workflow", tmp_path, weights)), set()
    pages = ["How to place an order", "How to track a parcel", "How to leave a review"]
    for message in ["no", "Ada", "London", "Zoë", "東京", "a a a", "?", "It rains", "e", "1 2"]:
        [best] = encoders.pipeline("text-classification", mood)(message)
        wanted = {"mood": best["label"], "page": None, "reply": None}
        if best["label"] == "POSITIVE":
            scores = encoders.pipeline("text-classification", ranker)(
                [{"text": message, "text_pair": page} for page in pages]
            )
            wanted["page"] = pages[max(range(3), key=lambda index: scores[index]["score"])]
        else:
            chat = [{"role": "user", "content": f"Apologise to a customer who says: {message}"}]
            ids = decoders.tokenizer().apply_chat_template(chat, add_generation_prompt=True)[
                "input_ids"
            ]
            wanted["reply"] = decoders.greedy(decoders.model(), ids, 40)
        assert answer(server.invoke(message, "text/plain")) == wanted
        seen.add(best["label"])
    assert len(seen) == 2 and not server.warnings()


def test_three_models_on_four_devices(berth, tmp_path):
    kinds = {"small": "gpt2", "medium": "qwen2", "large": "eight heads"}
    folder = copy_example(
        "four_gpus",
        tmp_path,
        {name: decoders.save(tmp_path / name, kind) for name, kind in kinds.items()},
    )
    server, prompt = berth.serve(folder), decoders.prompt_ids(9)
    replies = together(
        [partial(decoders.complete, server, decoders.scored(prompt, model=name)) for name in kinds]
    )
    for reply, kind in zip(replies, kinds.values(), strict=True):
        decoders.assert_agrees(reply["choices"][0], decoders.model(kind), prompt)
    devices = {event["model"]: event["device"] for event in server.events("loaded in")}
    assert devices["small"] == "cpu:0" and re.fullmatch(r"cpu:\d\+cpu:\d", devices["large"])
    assert not server.warnings()
