"""Images into TorchScript models, beside torchvision's and transformers' preprocessing."""

import json
import os
import zlib
from functools import partial

import numpy as np
import pytest
import timm
import torch
import transformers
from support import models, pictures
from support.encoders import assert_same
from support.pictures import as_file, as_text, opened, photos
from support.server import Process, answer, assert_refused, from_npy
from support.triton_grpc import triton
from torchvision import transforms

NPY, IMAGENET = "application/x-npy", ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
NAMES = ["red", "green", "blue"]


def steps(*first, statistics=IMAGENET):
    return transforms.Compose([*first, transforms.ToTensor(), transforms.Normalize(*statistics)])


USUAL = steps(transforms.Resize(256), transforms.CenterCrop(224))


def assert_pixels(server, file, wanted, name=""):
    """An identity model shows its input. Decoders differ by a few levels of 255."""
    pixels = from_npy(server.invoke(file, "image/jpeg", NPY))[0]
    assert pixels.shape == tuple(wanted.shape), name
    levels = np.abs(pixels - np.asarray(wanted)) * 0.225 * 255
    assert levels.mean() < 0.6 and np.quantile(levels, 0.999) < 6, name


def test_every_form_of_image_gives_torchvisions_pixels(berth):
    server = berth.model("id", "--task=image-feature-extraction")
    for name, file in pictures.every_form().items():
        assert_pixels(server, file, USUAL(opened(file)), name)


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ("image_resize = [50, 70]", steps(transforms.Resize((50, 70)))),
        ("image_resize = 64", steps(transforms.Resize(64), transforms.CenterCrop(64))),
        ('image_resize = 65\nimage_crop = "off"', steps(transforms.Resize(65))),
        ('image_resize = "off"\nimage_crop = "433x99"', steps(transforms.CenterCrop((433, 99)))),
        (
            'image_resize = 101\nimage_crop = 90\nimage_filter = "bicubic"',
            steps(
                transforms.Resize(101, transforms.InterpolationMode.BICUBIC),
                transforms.CenterCrop(90),
            ),
        ),
        (
            "image_resize = [28, 28]\nimage_mean = [0.1]\nimage_std = [0.3]",
            steps(transforms.Grayscale(), transforms.Resize((28, 28)), statistics=([0.1], [0.3])),
        ),
    ],
)
def test_berth_toml(berth, settings, reference):
    server, file = berth.model("id", settings=settings), as_file(photos()[0], "PNG")
    assert_pixels(server, file, reference(opened(file)))


@pytest.mark.parametrize(
    "config",
    [
        {"image_processor_type": "ViTImageProcessor", "size": 96, "crop_size": 80},
        {"image_processor_type": "ConvNextImageProcessor", "size": 96},
        {
            "image_processor_type": "ConvNextImageProcessor",
            "size": 96,
            "crop_pct": 0.875,
            "resample": 3,
        },
        {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": 99},
            "resample": 3,
            "do_center_crop": True,
            "crop_size": {"height": 80, "width": 90},
        },
    ],
)
def test_preprocessor_config(berth, tmp_path, config):
    folder, file = models.save("id", tmp_path / "m"), as_file(photos()[1], "PNG")
    config = config | {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.25]}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    wanted = transformers.AutoImageProcessor.from_pretrained(folder)(opened(file))
    assert_pixels(berth.serve(folder), file, wanted.pixel_values[0])


def test_resnet_gives_the_same_labels(berth, tmp_path):
    model, files = (
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        pictures.every_form(),
    )
    (folder := tmp_path / "m").mkdir()
    torch.jit.save(torch.jit.trace(model, torch.zeros(1, 3, 224, 224)), folder / "model.pt")
    names = {str(index): [f"n{index}", f"class {index}"] for index in range(1000)}
    (folder / "index_to_name.json").write_text(json.dumps(names))
    (folder / "berth.toml").write_text("image_resize = 256\nimage_crop = 224")
    server = berth.serve(folder, "--max-batch-delay=50ms")
    calls = [partial(server.invoke, file, "application/x-image") for file in files.values()]
    replies = server.batched(calls, len(files) - 1)
    for (name, file), reply in zip(files.items(), replies, strict=True):
        with torch.no_grad():
            scores = model(USUAL(opened(file))[None])[0].softmax(0)
        best = answer(reply)
        assert best[0]["label"] == f"class {scores.argmax()}", name
        assert_same([each["score"] for each in best], scores.topk(5).values.tolist(), 0.02)
    assert server.metric("batch_rows_sum") == server.metric("requests_total", status=200)


class Brightness(torch.nn.Module):
    def forward(self, x):
        return x.mean([2, 3])


@pytest.fixture
def colours(tmp_path):
    """A classifier's folder, two files, and their answers."""
    (folder := tmp_path / "m").mkdir()
    torch.jit.save(torch.jit.script(Brightness()), folder / "model.pt")
    (folder / "index_to_name.json").write_text(json.dumps(dict(enumerate(NAMES))))
    (folder / "berth.toml").write_text('task = "image-classification"')
    files, wanted = [as_file(photo, "PNG") for photo in photos()], []
    for file in files:
        scores, indices = USUAL(opened(file)).mean([1, 2]).softmax(0).sort(descending=True)
        wanted.append(
            [
                {"label": NAMES[index], "score": float(score)}
                for score, index in zip(scores, indices, strict=True)
            ]
        )
    return folder, files, wanted


def test_every_way_to_send_an_image(berth, colours):
    folder, files, wanted = colours
    server, texts = berth.serve(folder, "--grpc-port=0"), [as_text(file) for file in files]
    same = partial(assert_same, tolerance=2e-3)
    for media_type in ("image/png", "image/jpeg", "application/octet-stream", None):
        same(answer(server.invoke(files[0], media_type)), wanted[0])
    for body in ({"inputs": texts[0]}, {"data": texts[0]}, f'"data:image/png;base64,{texts[0]}"'):
        same(answer(server.invoke(body)), wanted[0])
    same(
        answer(server.invoke({"parameters": {"top_k": 1}, "inputs": texts})),
        [each[:1] for each in wanted],
    )
    same(answer(server.post("/predictions/model?top_k=2", files={"data": files[1]})), wanted[1][:2])
    form = {"files": [("a", files[0]), ("b", files[1])], "data": {"top_k": 1}}
    same(answer(server.post("/invocations", **form)), [each[:1] for each in wanted])
    same(answer(server.invoke("\n".join(texts), "text/csv")), wanted)

    instances = [{"image": {"b64": texts[0]}}, {"b64": texts[1]}]
    same(
        answer(server.post("/v1/models/model:predict", json={"instances": instances}))[
            "predictions"
        ],
        wanted,
    )
    reply = server.infer([{"name": "x", "datatype": "BYTES", "shape": [2], "data": texts}])
    same([json.loads(each) for each in answer(reply)["outputs"][0]["data"]], wanted)
    given = triton.InferInput("x", [2], "BYTES").set_data_from_numpy(np.array(files, object))
    with triton.InferenceServerClient(server.events("ready")[0]["grpc_address"]) as client:
        same(
            [json.loads(each) for each in client.infer("model", [given]).as_numpy("output_0")],
            wanted,
        )

    # It still takes tensors, and answers them with its own output.
    x = [[[[1.0]], [[2.0]], [[3.0]]]]
    assert answer(server.invoke({"model": "any name", "inputs": x})) == [[1, 2, 3]]
    assert answer(server.post("/v1/models/model:predict", json={"instances": x})) == {
        "predictions": [[1, 2, 3]]
    }
    assert answer(server.infer({"x": np.float32(x)}))["outputs"][0]["data"] == [1, 2, 3]

    server = berth.serve(folder, "--invocations-format=pytorch")
    same(
        answer(server.invoke(files[0], "image/png")),
        {each["label"]: each["score"] for each in wanted[0]},
    )


def test_images_in_a_batch_job(berth, tmp_path, colours):
    folder, files, wanted = colours
    server = berth.serve(folder, "--on-bad-record=mark", env={"SAGEMAKER_BATCH": "true"})
    records = [
        json.dumps({"inputs": text}) for text in (as_text(files[0]), "AAAA", as_text(files[1]))
    ]
    first, bad, last = map(json.loads, server.invoke("\n".join(records)).text.splitlines())
    assert_same([first, last], wanted, 2e-3)
    assert bad["line"] == 2 and "not a JPEG" in bad["error"]
    assert server.invoke(files[0], "application/x-image").text.count("\n") == 1

    (tmp_path / "in").mkdir()
    for name, file in zip(("a.png", "b.PNG"), files, strict=True):
        (tmp_path / "in" / name).write_bytes(file)
    paths = [f"--input={tmp_path}/in", f"--output={tmp_path}/out"]
    process = Process(["transform", folder, *paths], None, berth.cache)
    assert process.wait() == 0, process.output
    outputs = sorted(os.scandir(tmp_path / "out"), key=os.fspath)
    assert_same(
        [json.loads((tmp_path / "out" / each.name).read_text()) for each in outputs], wanted, 2e-3
    )


def test_bad_images(berth, colours):
    folder, [png, _], _ = colours
    server, jpeg = berth.serve(folder), as_file(photos()[0])
    # A few bytes that claim 100,000 pixels a side.
    header = b"IHDR" + (100_000).to_bytes(4) * 2 + png[24:29]
    bomb = png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]
    assert_refused(server.invoke(bomb, "image/png"), 413, "100000", "--max-image-pixels")
    for file, words in [
        (jpeg[: len(jpeg) // 2], "cut short"),
        (png[: len(png) // 2], "cannot be decoded"),
        (as_file(photos()[0], "ICO"), "ICO"),
        (b"\xff\xfe\x00 hello", "not a JPEG"),
        (b"", "empty"),
    ]:
        assert_refused(server.invoke(file, "image/jpeg"), 400, words)
    assert_refused(server.invoke({"inputs": [as_text(png), "?"]}), 400, "input 1", "base64")
    assert_refused(server.invoke({"inputs": "https://example.com/a.png"}), 400, "no URLs")
    assert_refused(server.invoke(b"--x\r\n", "multipart/form-data; boundary=x"), 400, "multipart")
    for size in ((1, 1), (1, 9000), (9000, 1)):
        assert answer(server.invoke(as_file(photos()[0].resize(size), "PNG"), "image/png"))
    random = np.random.default_rng(0)
    for file in (jpeg, png, as_file(photos()[0], "WEBP")):
        for _ in range(20):
            damaged = np.frombuffer(file, np.uint8).copy()
            damaged[random.integers(0, 700, 4)] = random.integers(0, 256, 4)
            assert server.invoke(damaged.tobytes(), "image/png").status_code in (200, 400, 413)


def test_settings_that_do_not_fit_the_model(berth, colours, shared):
    folder, [png, _], _ = colours
    assert_refused(shared("id").invoke(png, "image/png"), 415, "image_resize")
    assert "1 outputs, and 3 labels" in berth.fails(folder, "--image-mean=0", "--image-std=1")
    assert "224x224" in berth.fails(folder, "--image-resize=big")
    assert "cannot answer an image" in berth.fails(
        models.save("lin", folder / "other"), "--image-crop=8"
    )
