"""Replicas, lanes and shards, on the CPU's cores."""

import os
import re
from functools import partial

import pytest
from support import decoders, encoders, models, shards
from support.encoders import TEXTS, ask, assert_same
from support.handlers import PYTHON, write
from support.server import answer, assert_refused, together, wait_until

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two lanes need two cores")

BOTH = "--devices=cpu:0,cpu:1"


def cores_of(server, thread):
    return [os.sched_getaffinity(each) for each in server.threads(thread)]


@pytest.mark.parametrize("kind", shards.KINDS)
def test_shards_give_the_same_answers(berth, tmp_path, kind):
    layouts = [["cpu"], ["cpu:0", "cpu:1"], ["cpu:0", "cpu:0", "cpu:1", "cpu:1"]]
    shards.assert_shards_agree(berth, tmp_path / "m", kind, layouts)


def test_degrees_that_do_not_fit(berth, tmp_path):
    folder = decoders.save(tmp_path / "m", "eight heads")
    assert "the degrees that do are 1, 2, 4" in berth.fails(folder, "--tensor-parallel=3")
    assert "listed twice" in berth.fails(folder, "--tensor-parallel=4", BOTH)
    report = berth.check(folder, BOTH, env={"OPTION_TENSOR_PARALLEL_DEGREE": "max"})
    first, second = map(float, re.findall(r"on cpu:\d, ([\d.]+)KB for weights", report))
    assert "cpu:0+cpu:1" in report and second < first
    whole = sum(each.numel() for each in decoders.model("eight heads").parameters()) * 4 / 1024
    assert whole <= first + second < 1.02 * whole
    write(folder, {"serving.properties": "option.tensor_parallel_degree=2"})
    assert "cpu+cpu" in berth.check(folder)


def test_an_adapter_that_fails_on_one_shard_fails_alone(berth, tmp_path):
    import safetensors.torch

    folder = decoders.save(tmp_path / "m", "eight heads")
    decoders.save_adapter(bad := tmp_path / "adapters/bad", "eight heads", use_dora=True)
    tensors = safetensors.torch.load_file(bad / "adapter_model.safetensors")
    next(each for name, each in tensors.items() if "q_proj.lora_B" in name)[-1] = float("nan")
    safetensors.torch.save_file(tensors, bad / "adapter_model.safetensors")
    server = berth.serve(folder, "--tensor-parallel=2", f"--adapters={bad.parent}")
    assert "not finite" in decoders.generate(server, adapter="bad").text
    decoders.check(server, decoders.model("eight heads"), decoders.prompt_ids(9))


def test_replicas_of_a_script_run_at_once_on_disjoint_cores(berth):
    server = berth.model("Slow", BOTH, "--batching=off", "--sample=[[0.0]]")
    first, second = (set.union(*cores_of(server, f"lane-cpu:{index}")) for index in (0, 1))
    assert first | second == os.sched_getaffinity(0) and not first & second
    # Each counts its own calls, two of which have warmed it.
    replies = together([partial(server.invoke, [[0.5]])] * 2)
    assert [answer(reply) for reply in replies] == [[[3]], [[3]]]


def test_replicas_of_an_encoder_all_have_each_adapter(berth, tmp_path):
    folder = encoders.save(tmp_path / "m", encoders.model())
    merged = encoders.save_adapter(tmp_path / "all/a", encoders.model(), "text-classification")
    server = berth.serve(folder, BOTH, f"--adapters={tmp_path}/all", "--max-batch-requests=1")
    wanted = encoders.pipeline("text-classification", merged)(TEXTS)
    for reply in together([partial(ask, server, TEXTS, "a")] * 16):
        assert_same(answer(reply), wanted)


def test_replicas_of_a_split_generator_share_the_requests(berth, tmp_path):
    folder = decoders.save(tmp_path / "m", "slow")
    adapted = decoders.save_adapter(folder / "adapters/a", "slow")
    flags = ["--devices=cpu:0,cpu:0,cpu:1,cpu:1", "--tensor-parallel=2", "--enable-management"]
    server, prompts = berth.serve(folder, *flags), [decoders.prompt_ids(9, seed) for seed in (0, 1)]
    replies = together(
        [
            partial(decoders.complete, server, decoders.scored(each, 40, model="a"))
            for each in prompts
        ]
    )
    for reply, prompt in zip(replies, prompts, strict=True):
        decoders.assert_agrees(reply["choices"][0], adapted, prompt, 40)
    assert server.metric("batch_requests_sum") == server.forward_calls()
    wait_until(lambda: server.metric("running_sequences") == server.metric("queue_depth") == 0)
    assert server.post("/v2/repository/models/model/unload").ok
    wait_until(lambda: not server.threads("shard-cpu:0") + server.threads("shard-cpu:1"))


def test_python_workers_keep_to_their_lanes(berth, tmp_path):
    code = """
        import os, time

        def load(folder, device):
            return folder

        def handle(folder, requests):
            # Each waits for the other, so that one worker cannot take both requests.
            (folder / f"{os.getpid()}.came").touch()
            while len(list(folder.glob("*.came"))) < 2:
                time.sleep(0.01)
            return [sorted(os.sched_getaffinity(0))]
    """
    folder = write(tmp_path / "m", {"berth_handler.py": code})
    server = berth.serve(folder, BOTH, "--batching=off", env=PYTHON)
    first, second = (set(answer(reply)) for reply in together([partial(server.invoke, [])] * 2))
    assert first and second and not first & second


def test_a_slow_model_does_not_starve_a_fast_one(berth, tmp_path):
    models.save("Slow", tmp_path / "m/slow", 'batching = "off"')
    models.save("id", tmp_path / "m/fast", "max_batch_size = 1")
    server = berth.serve(tmp_path / "m")

    def fast():
        wait_until(lambda: server.metric("queue_depth", model="slow"))
        # It takes 200 steps, and must not wait for one of the slow model's before each.
        assert len(answer(server.post("/predictions/fast", json=[[1], [2]] * 100))) == 200
        return server.metric("queue_depth", model="slow")

    waiting, *_ = together([fast, *[partial(server.post, "/predictions/slow", json=[[0.3]])] * 8])
    assert waiting > 0


def test_models_load_at_the_same_time(berth, tmp_path):
    code = """
        import time

        def load(folder, device):
            (folder / "started").touch()
            while len(list(folder.parent.glob("*/started"))) < 3:
                time.sleep(0.01)

        def handle(model, requests): ...
    """
    write(tmp_path / "m", {f"{name}/berth_handler.py": code for name in "abc"})
    berth.serve(tmp_path / "m", "--load-timeout=30s", env=PYTHON)


@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        ('devices = ["cpu:250"]', [], "there is no cpu:250"),
        ('devices = ["cpu:1"]', ["--cpu-lanes=1"], "--cpu-lanes"),
        ('devices = ["cuda:1"]', [], "there is none"),
        ('devices = ["cpu", "cuda:0"]', [], "not on both"),
        ('devices = ["cpu", "cpu", "cpu"]', ["--memory-limit=163MB"], "needs"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_loaded(berth, tmp_path, settings, flags, words):
    models.save("lin", tmp_path / "m/a")
    models.save("lin", tmp_path / "m/b", settings)
    assert words in berth.fails(tmp_path / "m", *flags)
    assert not berth.started[-1].events("loaded")


def test_a_later_model_cannot_divide_the_cores_again(berth, tmp_path):
    models.save("lin", tmp_path / "m/a", 'devices = ["cpu:0"]')
    server = berth.serve(tmp_path / "m", "--enable-management")
    models.save("lin", tmp_path / "m/b", 'devices = ["cpu:1"]')
    assert_refused(server.post("/v2/repository/models/b/load"), 400, "--cpu-lanes")
