"""Finding models in folders, files and archives."""

import gzip
import io
import os
import shutil
import subprocess
import tarfile
import zipfile

import pytest
import torch
from support import decoders, models
from support.models import assert_close, expected
from support.server import answer, assert_refused


@pytest.fixture
def lin(tmp_path):
    return models.save("lin", tmp_path / "work/mymodel")


def assert_serves_lin(server):
    assert_close(answer(server.invoke([[1, 2, 3]])), expected("lin", [[1, 2, 3]]))
    assert answer(server.get("/v2/models")) == {"models": ["model"]}


def make_tar(path, *members):
    """A member is a name and its bytes, or a name, a kind of link and its target."""
    with tarfile.open(path, "w:gz") as archive:
        for name, *rest in members:
            info, data = tarfile.TarInfo(name), b""
            if len(rest) == 1:
                info.size, data = len(rest[0]), rest[0]
            else:
                info.type, info.linkname = rest
            archive.addfile(info, io.BytesIO(data))
    return path


def test_a_file_and_a_folder(berth, lin):
    assert_serves_lin(berth.serve(lin / "model.pt"))
    (lin / "model.pt").rename(lin / "weights.pth")
    (lin / "._weights.pth").write_text("litter")
    models.save("id", lin / "not-searched")
    assert_serves_lin(berth.serve(lin))


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
@pytest.mark.parametrize("wrapped", [False, True], ids=["flat", "in a folder"])
def test_archives(berth, lin, tmp_path, kind, wrapped):
    (lin.parent / "__MACOSX").mkdir()
    (lin.parent / "__MACOSX/model.pt").write_text("litter")
    archive = shutil.make_archive(tmp_path / "source/model", kind, lin.parent if wrapped else lin)
    assert_serves_lin(berth.serve(archive))
    assert_serves_lin(berth.serve(tmp_path / "source"))
    assert len(os.listdir(tmp_path / "source")) == 1, "a source is never written to"


def test_a_replaced_archive_is_unpacked_again(berth, lin, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "tar", models.save("id", tmp_path / "id"))
    assert answer(berth.serve(archive).invoke([[1]])) == [[1]]
    assert_serves_lin(berth.serve(shutil.make_archive(tmp_path / "model", "tar", lin)))


def test_a_link_within_an_archive_is_followed(berth, lin, tmp_path):
    blob = ("blobs/abc", (lin / "model.pt").read_bytes())
    link = ("snapshot/model.pt", tarfile.SYMTYPE, "../blobs/abc")
    assert_serves_lin(berth.serve(make_tar(tmp_path / "model.tar.gz", link, blob)))


@pytest.mark.parametrize("way", ["dots", "absolute", "symlink", "hard link", "zip", "fifo"])
def test_an_archive_cannot_write_outside_its_folder(berth, tmp_path, way):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("mine")
    climb = "../" * 4 + "outside/file"
    members = {
        "dots": [(climb, b"x")],
        "absolute": [(str(outside / "file"), b"x")],
        "symlink": [("door", tarfile.SYMTYPE, str(outside)), ("door/file", b"x")],
        "hard link": [("door", tarfile.LNKTYPE, climb), ("door", b"x")],
        "fifo": [("model.pt", tarfile.FIFOTYPE, "")],
    }
    if way == "zip":
        with zipfile.ZipFile(archive := tmp_path / "model.zip", "w") as writer:
            writer.writestr(climb, "x")
    else:
        archive = make_tar(tmp_path / "model.tar.gz", *members[way])
    assert f"cannot unpack {archive}" in berth.fails(archive)
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("file", "mine")]
    assert not list((berth.cache / "sources-v1").iterdir())


def test_an_archive_cannot_fill_the_disk(berth, tmp_path):
    header = tarfile.TarInfo("model.pt")
    header.size = 4 << 30
    (tmp_path / "bomb.tar.gz").write_bytes(gzip.compress(header.tobuf() + bytes(1 << 20)))
    assert "100 times its size" in berth.fails(tmp_path / "bomb.tar.gz")
    large = make_tar(tmp_path / "large.tar.gz", *[(f"{n}", bytes(1 << 20)) for n in range(3)])
    assert "--cache-size" in berth.fails(large, "--cache-size=2MB")
    assert not list((berth.cache / "sources-v1").iterdir())


def test_the_cache_drops_what_was_used_least_recently(berth, lin, tmp_path):
    model = ("model.pt", (lin / "model.pt").read_bytes())
    for name in "abac":
        archive = tmp_path / f"{name}.tar.gz"
        if not archive.exists():
            make_tar(archive, model, (f"{name}.padding", bytes(1 << 20)))
        berth.check(archive, "--cache-size=2.5MB")
    assert sorted(file.stem for file in berth.cache.rglob("*.padding")) == ["a", "c"]


def test_an_archive_that_is_cut_short(berth, lin, tmp_path):
    whole = make_tar(tmp_path / "model.tar.gz", ("model.pt", (lin / "model.pt").read_bytes()))
    for length in (100, whole.stat().st_size - 4):
        (tmp_path / "cut.tar.gz").write_bytes(whole.read_bytes()[:length])
        assert "cut short" in berth.fails(tmp_path / "cut.tar.gz")


def test_several_models_are_named_after_their_folders(berth, tmp_path):
    models.save("id", tmp_path / "m/same")
    models.save("InPlace", tmp_path / "m/double/1")
    for ignored in (".hidden", "lost+found"):
        models.save("id", tmp_path / "m" / ignored)
    server = berth.serve(tmp_path / "m")
    assert answer(server.get("/v2/models")) == {"models": ["double", "same"]}
    assert_refused(server.invoke([[1]]), 400, "double, same", "--default-model")
    assert answer(server.invoke([[1]], headers={"X-Amzn-SageMaker-Target-Model": "same"})) == [[1]]
    assert answer(berth.serve(tmp_path / "m", "--default-model=double").invoke([[1]])) == [[2]]
    assert "double, same" in berth.fails(tmp_path / "m", "--default-model=other")


def test_one_broken_model_among_several_ends_the_process(berth, lin):
    (models.save("id", lin.parent / "other") / "model.pt").write_text("broken")
    assert "other/model.pt" in berth.fails(lin.parent)


def test_several_candidates_are_not_guessed_between(berth, lin):
    (lin / "model.pt").rename(lin / "a.pt")
    shutil.copy(lin / "a.pt", lin / "b.pt")
    assert "a.pt, b.pt" in berth.fails(lin)


def test_a_state_dict_is_refused_with_the_fix(berth, lin):
    torch.save(models.module("lin").state_dict(), lin / "model.pt")
    message = berth.fails(lin)
    assert "state dict" in message and "torch.jit.trace" in message


@pytest.mark.parametrize(
    "file", ["code/inference.py", "model.py", "MAR-INF/MANIFEST.json", "../code/inference.py"]
)
def test_a_handler_script_is_never_skipped(berth, lin, file):
    (lin / file).parent.mkdir(exist_ok=True)
    (lin / file).write_text("def handle(inputs): ...")
    assert file.removeprefix("../") in berth.fails(lin.parent, "--python=/bin/false")


def test_a_named_script_that_is_missing(berth, lin):
    assert "mine.py" in berth.fails(lin, env={"SAGEMAKER_PROGRAM": "mine.py"})


def test_weights_elsewhere_keep_the_folders_settings_and_scripts(berth, lin, tmp_path):
    folder, env = tmp_path / "settings", {"HF_MODEL_ID": lin}
    (folder / "code").mkdir(parents=True)
    (folder / "berth.toml").write_text("max_batch_size = 7")
    assert_serves_lin(berth.serve(env=env))
    assert f"max_batch_size in {folder}" in berth.check(folder, env=env)
    (folder / "code/inference.py").touch()
    assert "inference.py" in berth.fails(folder, "--python=/bin/false", env=env)


def test_no_model_says_where_it_looked(berth, tmp_path):
    assert "/opt/ml/model, /mnt/models" in berth.fails()
    assert str(tmp_path / "gone") in berth.fails(tmp_path / "gone")
    (tmp_path / "empty").mkdir()
    assert "no model in" in berth.fails(tmp_path / "empty", "--example-if-empty")


def test_the_example_is_served_only_where_nothing_is_configured(berth):
    server = berth.serve("--example-if-empty")
    assert answer(server.get("/v2/models")) == {"models": ["example"]}
    assert answer(server.invoke([[5.1, 3.5, 1.4, 0.2]]))[0][0] > 0.9
    for variable in ("KUBERNETES_SERVICE_HOST", "INFERENCE_SERVICE_NAME", "SAGEMAKER_REGION"):
        assert variable in berth.fails("--example-if-empty", env={variable: "x"})


def test_the_cache_needs_no_home(berth, tmp_path):
    berth.serve("--example-if-empty", env={"BERTH_CACHE_DIR": None, "TMPDIR": tmp_path})
    assert list((tmp_path / f"berth-{os.geteuid()}").rglob("model.pt"))


def test_a_link_into_the_root_of_a_modelcar(berth, tmp_path):
    """As KServe mounts oci:// models. Only the other process sees the folder."""
    adapted = decoders.save_adapter(decoders.save(tmp_path / "image") / "adapters/a")
    (inside := tmp_path / "inside").mkdir()
    mount = f"mount --bind {tmp_path}/image {inside} && echo mounted && exec cat"
    command = ["unshare", "--mount", "sh", "-c", mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as modelcar:
        if not modelcar.stdout.readline():
            pytest.skip("a view of the disk of its own needs root")
        (tmp_path / "models").symlink_to(f"/proc/{modelcar.pid}/root{inside}")
        server = berth.serve(tmp_path / "models", env={"MODEL_INIT_MODE": "async"})
        reply = decoders.generate(server, adapter="a")
        assert decoders.text_of(reply) == decoders.greedy(adapted, "How is the weather", 8)
