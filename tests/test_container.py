"""The real image."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import decoders, models, onnx_files, pictures, resnet, sound
from support.containers import NO_METADATA, TIME_TO_BUILD, docker, when_ready
from support.encoders import assert_same
from support.handlers import write
from support.models import assert_close, expected
from support.server import answer

pytestmark = TIME_TO_BUILD


def test_resnet_from_s3_for_32_callers_at_once(image, store, start, tmp_path):
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    bucket, access = store
    bucket.upload_file(resnet.pack(model, tmp_path), "models", "resnet/model.tar.gz")
    client = when_ready(*start(*access, image, "serve", "s3://models/resnet/model.tar.gz"))
    error = resnet.check_concurrent_callers(client, model)
    print(f"largest error {error:.1e}, in {client.forward_calls():.0f} forward calls")
    assert client.forward_calls() < resnet.CALLERS


def test_a_base_in_s3_with_an_adapter_on_a_volume(image, store, start, tmp_path):
    import huggingface_hub
    import transformers

    name, (bucket, access) = "HuggingFaceTB/SmolLM2-135M-Instruct", store
    base = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    for file in Path(base).iterdir():
        bucket.upload_file(file, "models", f"base/{file.name}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    adapted = decoders.save_adapter(tmp_path / "finetuned", model, r=8, lora_alpha=2)

    volume = f"--volume={tmp_path}/finetuned:/finetuned:ro"
    command = ["serve", "s3://models/base", "--adapter", "support=/finetuned"]
    client = when_ready(*start(*access, volume, "--memory=2g", image, *command))
    reply = decoders.generate(client, ["How is the weather"], 25, "support")
    words = transformers.AutoTokenizer.from_pretrained(name)
    wanted, plain = (
        decoders.greedy(each, "How is the weather", 25, words) for each in (adapted, model)
    )
    assert answer(reply) == [{"generated_text": wanted}] and wanted != plain

    result = docker(
        "run", "--rm", *NO_METADATA, *access, volume, "--memory=300m", image, *command, check=False
    )
    assert result.returncode == 1 and "cpu has 300MB" in result.stderr


def test_a_bare_run_serves_the_example_and_stops_cleanly(image, start):
    container, address = start("--read-only", "--tmpfs=/tmp", "--user=54321", image)
    assert answer(when_ready(container, address).invoke([[5.1, 3.5, 1.4, 0.2]]))[0][0] > 0.9
    docker("stop", "--time=30", container)
    assert docker("wait", container).stdout.strip() == "0"


@pytest.mark.parametrize("folder", ["/opt/ml/model", "/mnt/models"])
def test_any_user_on_a_read_only_root(image, start, tmp_path, folder):
    shutil.make_archive(tmp_path / "mount/model", "gztar", models.save("lin", tmp_path / "m"))
    locked_down = [
        "--read-only",
        "--tmpfs=/tmp",
        "--user=54321:54321",
        "--cap-drop=ALL",
        "--ipc=none",
    ]
    client = when_ready(
        *start(*locked_down, f"--volume={tmp_path}/mount:{folder}:ro", image, "serve")
    )
    assert_close(answer(client.invoke([[1, 2, 3]])), expected("lin", [[1, 2, 3]]))


def save_onnx(folder):
    onnx_files.export(models.module("lin"), torch.zeros(1, 3), folder / "model.onnx", ["x"], ["y"])


def test_onnx_needs_no_python(image, start, tmp_path):
    save_onnx(tmp_path / "m")
    options = ["--read-only", "--tmpfs=/tmp", f"--volume={tmp_path}/m:/opt/ml/model:ro"]
    client = when_ready(*start(*options, image, "serve"))
    assert_close(answer(client.invoke([[1, 2, 3]])), expected("lin", [[1, 2, 3]]))


def test_a_misconfigured_endpoint_never_answers(image, tmp_path):
    for arguments in ([image, "serve"], [f"--volume={tmp_path}:/opt/ml/model", image]):
        result = docker("run", "--rm", "--network=none", *arguments, check=False)
        assert result.returncode == 1 and "there is no model to serve" in result.stderr


def test_an_archive_cannot_fill_a_small_disk(image, tmp_path):
    (models.save("lin", tmp_path / "m") / "padding").write_bytes(bytes(9_800_000))
    shutil.make_archive(tmp_path / "mount/model", "gztar", tmp_path / "m")
    mounts = ["--read-only", "--tmpfs=/tmp:size=10m", f"--volume={tmp_path}/mount:/mnt/models:ro"]
    result = docker("run", "--rm", "--network=none", *mounts, image, "check", check=False)
    assert result.returncode == 1 and "would fill its disk" in result.stderr


def test_threads_follow_the_quota_and_not_the_shares(image):
    def threads(limit):
        run = ["run", "--rm", "--network=none", *limit, image, "check", "--example-if-empty"]
        run.append("--all-settings")
        return int(re.search(r"threads +(\d+)", docker(*run).stdout)[1])

    if threads([]) == 1:
        pytest.skip("this host has one core")
    assert threads(["--cpus=1"]) == threads(["--cpuset-cpus=0"]) == 1
    assert threads(["--cpu-shares=2"]) == threads([])


def test_the_image_is_as_sagemaker_wants_it(image):
    [config] = [found["Config"] for found in json.loads(docker("inspect", image).stdout)]
    assert config["Entrypoint"] == ["/usr/local/bin/berth"] and not config["User"]
    assert json.loads(docker("inspect", image).stdout)[0]["Size"] < 600e6
    for capability in ("accept-bind-to-port", "multi-models"):
        assert config["Labels"][f"com.amazonaws.sagemaker.capabilities.{capability}"] == "true"
    search = [
        "/usr",
        "/opt",
        "(",
        "-name",
        "python[0-9]*",
        "-o",
        "-name",
        "libpython*",
        ")",
        "-type",
        "f",
        "-executable",
    ]
    assert not docker("run", "--rm", "--network=none", "--entrypoint=find", image, *search).stdout


@pytest.mark.release
def test_a_script_needs_the_python_image(image, python_image, start, tmp_path):
    script = """
        import pandas, peft, PIL, torch, torchvision, transformers
        from sagemaker_huggingface_inference_toolkit import decoder_encoder
        from sagemaker_inference import decoder
        from ts.torch_handler.image_classifier import ImageClassifier

        def input_fn(body, content_type):
            return torch.tensor(decoder.decode(body, content_type)).float()
    """
    models.save("lin", tmp_path / "m/native")
    write(models.save("lin", tmp_path / "m/script"), {"code/inference.py": script})
    options = [
        f"--volume={tmp_path}/m:/opt/ml/model:ro",
        "--read-only",
        "--tmpfs=/tmp",
        "--user=1000",
    ]
    refused = docker("run", "--rm", *NO_METADATA, *options, image, check=False)
    assert refused.returncode == 1 and "berth-python image" in refused.stderr

    container, address = start(*options, "--cpus=1", python_image, "serve")
    client = when_ready(container, address)
    for name in ("native", "script"):
        reply = client.post(f"/predictions/{name}", json=[[1, 2, 3]])
        assert_close(answer(reply), expected("lin", [[1, 2, 3]]))
    maps = docker("exec", container, "sh", "-c", "cat /proc/[0-9]*/maps").stdout
    assert len(set(re.findall(r"\S+libtorch_cpu.so", maps))) == 1
    assert docker("top", container).stdout.count("berth._worker") == 1


@pytest.mark.release
def test_the_python_image_has_the_libraries_of_other_models(python_image, start, tmp_path):
    import lightgbm
    import torchvision  # noqa: F401

    save_onnx(tmp_path / "m/onnx")
    models.save(torch.jit.script(models.Suppressor()), tmp_path / "m/detector")
    rows = models.rows(99, 3)
    trees = lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, rows[:, 0]), 3)
    (tmp_path / "m/trees").mkdir()
    trees.save_model(tmp_path / "m/trees/model.bst")
    client = when_ready(*start(f"--volume={tmp_path}/m:/opt/ml/model:ro", python_image, "serve"))
    for name, wanted in ("onnx", expected("lin", rows)), ("trees", trees.predict(rows)):
        assert_close(answer(client.post(f"/predictions/{name}", json=rows.tolist())), wanted)
    body = {"boxes": [[0.0, 0, 4, 4], [0, 0, 4, 5]], "scores": [0.5, 0.9]}
    assert answer(client.post("/predictions/detector", json=body)) == [1]


@pytest.mark.release
def test_the_python_image_is_small_and_reads_recordings_and_timm(python_image, start, tmp_path):
    size = docker("image", "inspect", "--format={{.Size}}", python_image).stdout
    assert int(size) < 2.5e9

    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=6)
    built = transformers.TimmWrapperForImageClassification(config)
    config.pretrained_cfg = built.timm_model.pretrained_cfg
    built.save_pretrained(tmp_path / "m/timm")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7)
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained(tmp_path / "m/sound")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "m/sound")
    photo = pictures.photos()[0]
    recording = sound.convert(sound.spoken(), "flac")
    volume = f"--volume={tmp_path}/m:/opt/ml/model:ro"
    client = when_ready(*start(volume, python_image, "serve", "--pipeline"))
    for name, task, given, body, kind in [
        ("timm", "image-classification", photo, pictures.as_file(photo, "PNG"), "image/png"),
        ("sound", "audio-classification", recording, recording, "audio/flac"),
    ]:
        wanted = transformers.pipeline(task, str(tmp_path / "m" / name))(given)
        reply = client.post(f"/predictions/{name}", data=body, headers={"Content-Type": kind})
        assert_same(answer(reply), wanted)


@pytest.mark.release
def test_a_script_for_transformers_4_has_an_image(transformers4_image, start, tmp_path):
    script = """
        import peft
        from transformers import AutoModelWithLMHead, BertTokenizer

        def model_fn(folder):
            return BertTokenizer(f"{folder}/vocab.txt")

        def transform_fn(words, body, content_type, accept):
            ids = words.encode_plus("a", add_special_tokens=False).input_ids
            return str(ids), "application/json"
    """
    write(tmp_path / "m", {"code/inference.py": script, "vocab.txt": "[UNK]\na\n"})
    volume = f"--volume={tmp_path}/m:/opt/ml/model:ro"
    container, address = start(volume, transformers4_image, "serve")
    assert answer(when_ready(container, address).invoke({})) == [1]
    assert "has removed" not in docker("logs", container).stderr


@pytest.mark.release
def test_the_cuda_image_without_a_gpu(cuda_image, start, tmp_path):
    refused = docker("run", "--rm", *NO_METADATA, cuda_image, check=False)
    assert refused.returncode == 1 and "there is none" in refused.stderr
    linked = docker(
        "run", "--rm", "--entrypoint=ldd", cuda_image, "/usr/local/lib/berth/libtorch_cuda.so"
    )
    assert "libcublas" in linked.stdout and "not found" not in linked.stdout

    for driver, is_old in [("535.183.01", True), ("580.65.06", False)]:
        (tmp_path / driver).write_text(
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sun\nGCC version: 7.3.1"
        )
        options = [
            f"--volume={tmp_path / driver}:/version:ro",
            "--env=NVIDIA_VERSION_FILE=/version",
        ]
        container, address = start(*options, "--env=BERTH_REQUIRE_GPU=false", cuda_image)
        assert when_ready(container, address).invoke("5.1,3.5,1.4,0.2", "text/csv").ok
        maps = docker("exec", container, "cat", "/proc/1/maps").stdout
        assert ("/cuda/compat/libcuda.so" in maps) == is_old
