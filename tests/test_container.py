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
