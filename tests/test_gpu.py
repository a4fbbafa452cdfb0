"""The CUDA path."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from support import decoders, encoders, gpu_cases, models, quantised, resnet, shards
from support.encoders import TEXTS, ask, assert_same
from support.handlers import PYTHON, write
from support.models import assert_close, expected
from support.server import DATATYPES, answer, assert_refused, from_npy, npy, together, v2_outputs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

VISIBLE = {"CUDA_VISIBLE_DEVICES": None}
KERNELS = VISIBLE | {"BERTH_GPU_KERNELS": "on"}


def gpus(count):
    """A host with fewer lists them again."""
    return [f"cuda:{index % torch.cuda.device_count()}" for index in range(count)]


def on_gpu(server):
    assert server.events("loaded in")[0]["device"].startswith("cuda:0")
    return server


def test_resnet_on_the_gpu_matches_pytorch_on_the_cpu(berth, tmp_path):
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval()
    flags = ["--devices=cuda:0", "--max-batch-requests=8", "--max-batch-delay=20s"]
    server = on_gpu(berth.serve(resnet.pack(model, tmp_path), *flags, env=VISIBLE))
    print("largest error", resnet.check_concurrent_callers(server, model))
    assert server.forward_calls() == resnet.CALLERS / 8


def test_every_datatype_reaches_the_gpu_and_back(berth):
    server = on_gpu(berth.model("id", "--require-gpu", env=VISIBLE))
    for kind in DATATYPES.values():
        x = np.array([[0, 1, 100]]).astype(kind)
        np.testing.assert_array_equal(
            v2_outputs(server.infer({"x": x}))["output_0"], x, strict=True
        )


def test_large_calls_that_overlap_are_never_crossed(berth):
    server = on_gpu(berth.model("id", "--max-batch-requests=3", env=VISIBLE))
    arrays = [np.random.default_rng(seed).random((2, 1 << 18), np.float32) for seed in range(48)]
    kind = "application/x-npy"
    replies = together([partial(server.invoke, npy(array), kind, kind) for array in arrays])
    for array, reply in zip(arrays, replies, strict=True):
        np.testing.assert_array_equal(from_npy(reply), array)


@pytest.mark.timeout(600)
def test_a_compiled_package(berth, tmp_path):
    torch.manual_seed(0)
    model, file = torch.nn.Linear(3, 2).eval(), tmp_path / "model.pt2"
    rows = [{0: torch.export.Dim("rows", max=64)}]
    example = (torch.ones(4, 3, device="cuda"),)
    program = torch.export.export(copy.deepcopy(model).cuda(), example, dynamic_shapes=rows)
    torch._inductor.aoti_compile_and_package(program, package_path=str(file))
    server = on_gpu(berth.serve(file, env=VISIBLE))
    x = models.rows(5, 3)
    assert_close(answer(server.invoke(x.tolist())), model(torch.tensor(x)).detach().numpy())


def test_a_bad_index_is_caught_on_the_host(berth):
    server = on_gpu(berth.model("emb", env=VISIBLE))
    for _ in range(2):
        assert_close(answer(server.invoke([[1]])), expected("emb", [[1]], torch.int64))
        assert_refused(server.invoke([[99]]), 400, "out of range")


def test_running_out_of_gpu_memory_is_survived(berth):
    server = on_gpu(berth.model("Hungry", env=VISIBLE))
    assert_refused(server.invoke([[-1]]), 507, "memory")
    assert answer(server.invoke([[1]])) == [[2]]


def test_a_fatal_device_error_fails_health_and_ends_the_process(berth):
    server = on_gpu(berth.model("Gather", "--shutdown-delay=3s", env=VISIBLE))
    assert server.invoke([[1]]).ok
    assert_refused(server.invoke([[99]]), 500, "the GPU has failed")
    assert server.get("/ping").status_code == server.get("/v2/health/live").status_code == 503
    assert server.wait() == 1 and "can no longer answer" in server.output


def test_a_gpu_beyond_the_last(berth, tmp_path):
    flag = f"--devices=cuda:{torch.cuda.device_count()}"
    assert "the last GPU is" in berth.fails(models.save("id", tmp_path / "m"), flag, env=VISIBLE)


def test_models_on_the_cpu_and_the_gpu_side_by_side(berth, tmp_path):
    models.save("lin", tmp_path / "m/a", 'devices = ["cpu"]\nsample = [[1.0, 2.0, 3.0]]')
    models.save("lin", tmp_path / "m/b", 'devices = ["cuda:0"]')
    server = berth.serve(tmp_path / "m", env=VISIBLE)
    assert {event["device"] for event in server.events("loaded in")} == {"cpu", "cuda:0"}
    for name in "ab":
        reply = server.infer({"x": models.rows(2, 3)}, name)
        assert_close(v2_outputs(reply)["output_0"], expected("lin", models.rows(2, 3)))


@pytest.fixture
def serve(berth):
    return lambda folder, *flags: on_gpu(berth.serve(folder, *flags, env=KERNELS))


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "qwen3", "phi4 mini", "gemma3 defaults", "gpt2"]
)
@pytest.mark.parametrize("dtype", gpu_cases.TOLERANCES)
def test_generation_with_adapters_in_one_batch(serve, tmp_path, kind, dtype):
    gpu_cases.check_generation(serve, tmp_path / "m", kind, dtype)


@pytest.mark.parametrize("dtype", gpu_cases.TOLERANCES)
def test_generation_by_libtorch_alone(serve, tmp_path, dtype):
    gpu_cases.check_generation(serve, tmp_path / "m", "mistral", dtype, "--gpu-kernels=off")


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_sampling_gives_what_the_cpu_gives(berth, serve, tmp_path, kernels):
    gpu_cases.check_sampling(berth, serve, tmp_path / "m", f"--gpu-kernels={kernels}")


def test_sequences_that_outgrow_the_cache_or_their_rope(serve, tmp_path):
    gpu_cases.check_preemption(serve, tmp_path / "m")


def test_sliding_layers_free_their_blocks_beside_full_ones(serve, tmp_path):
    gpu_cases.check_windows(serve, tmp_path / "m")


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_an_encoder_by_flash_attention(serve, tmp_path, family):
    gpu_cases.check_encoder(serve, tmp_path / "m", family, "--dtype=fp16", tolerance=0.01)


def test_a_generator_is_reloaded_while_another_answers(berth, tmp_path):
    for name in "ab":
        decoders.save(tmp_path / "m" / name)
    server = on_gpu(
        berth.serve(tmp_path / "m", "--enable-management", "--kv-cache-size=1GB", env=KERNELS)
    )

    def reload():
        for action in ["load", "unload", "load"]:
            answer(server.post(f"/v2/repository/models/a/{action}"))

    def check(name, count):
        for seed in range(count):
            decoders.check(server, decoders.model(), decoders.prompt_ids(20, seed), model=name)

    together([reload, partial(check, "b", 40)])
    check("a", 1)
    assert not server.warnings()


def test_check_says_which_kernels_are_in_use(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    report = berth.check(folder, "--dtype=fp16", "--max-batch-size=4", env=KERNELS)
    assert "berth's for the blocks" in report and "berth's for sampling, 6 CUDA graphs" in report
    assert "berth's" not in berth.check(folder, "--gpu-kernels=off", env=VISIBLE)


def test_a_gpu_uses_the_checkpoints_half_type_and_knows_its_memory(berth, tmp_path):
    copy.deepcopy(decoders.model()).bfloat16().save_pretrained(tmp_path / "m")
    decoders.tokenizer().save_pretrained(tmp_path / "m")
    assert "in BF16" in berth.check(tmp_path / "m", env=VISIBLE)
    assert "cuda:0 has" in berth.fails(tmp_path / "m", "--kv-cache-size=9TB", env=VISIBLE)


@pytest.mark.parametrize("kind", shards.KINDS)
@pytest.mark.parametrize("env", [VISIBLE, KERNELS], ids=["auto", "on"])
def test_shards_give_the_same_answers(berth, tmp_path, kind, env):
    shards.assert_shards_agree(berth, tmp_path / "m", kind, [gpus(1), gpus(2), gpus(4)], env)


@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_replicas_of_an_encoder_with_an_adapter(berth, tmp_path, family):
    base = encoders.model(family)
    folder = encoders.save(tmp_path / "m", base)
    merged = encoders.save_adapter(folder / "adapters/a", base, "text-classification")
    server = on_gpu(berth.serve(folder, f"--devices={','.join(gpus(2))}", env=VISIBLE))
    for adapter, reference in [(None, base), ("a", merged)]:
        wanted = encoders.pipeline("text-classification", reference)(TEXTS)
        assert_same(answer(ask(server, TEXTS, adapter)), wanted)


def test_a_worker_sees_only_its_own_gpu(berth, tmp_path):
    code = """
        import torch

        def load(folder, device):
            return [torch.cuda.device_count(), str(torch.cuda.get_device_properties(device).uuid)]

        def handle(model, requests):
            return [model] * len(requests)
    """
    last, folder = torch.cuda.device_count() - 1, write(tmp_path / "m", {"berth_handler.py": code})
    server = berth.serve(folder, f"--devices=cuda:{last}", env=VISIBLE | PYTHON)
    assert answer(server.invoke([])) == [1, str(torch.cuda.get_device_properties(last).uuid)]


@pytest.mark.parametrize("name", quantised.FORMATS)
def test_a_quantised_checkpoint(berth, tmp_path, name):
    reference = quantised.FORMATS[name](folder := tmp_path / "m")
    decoders.check(on_gpu(berth.serve(folder, "--dtype=fp32", env=VISIBLE)), reference, [5] * 9)


@pytest.mark.parametrize("name", quantised.NARROW)
def test_a_narrow_product(berth, tmp_path, name):
    if torch.cuda.get_device_capability() < ((8, 9) if quantised.NARROW[name] else (8, 0)):
        pytest.skip("this GPU has no such product")
    references = {"": quantised.FORMATS[name](folder := tmp_path / "m")}
    server = on_gpu(berth.serve(folder, "--dtype=bf16", env=KERNELS))
    quantised.check_narrow(server, references, quantised.NARROW[name])


@pytest.mark.parametrize("kind", decoders.NEWER_KINDS)
def test_a_newer_family(serve, tmp_path, kind):
    server = serve(decoders.save(tmp_path / "m", kind), "--max-batch-tokens=29")
    decoders.check(server, decoders.model(kind), decoders.prompt_ids(45))
