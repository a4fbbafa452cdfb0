"""The manual, against the product."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from support import decoders, models, s3, sound
from support.server import BINARY, ROOT, free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tests of images, installs and examples run what they can of these.
NOT_RUN = ("make", "docker", "cargo", "tar", "kubectl", "pip", "python", "grpcurl")


def commands_of(page):
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M))
    lines = (shlex.split(line, comments=True) for line in blocks.replace("\\\n", "").splitlines())
    return [words for words in lines if words]


@pytest.fixture(scope="module")
def files(tmp_path_factory, s3_endpoint):
    """What the manual's reader is taken to have."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples/iris", folder / "my-model")
    decoders.save(folder / "llama"), decoders.save_adapter(folder / "finetuned")
    models.save(models.tiny_vision_model(), folder / "resnet", "image_resize = 256")
    (folder / "resnet/index_to_name.json").write_text(json.dumps(dict(enumerate("abcd"))))
    Image.new("RGB", (300, 200)).save(folder / "cat.jpg")
    (folder / "requests.jsonl").write_text("[[5.1, 3.5, 1.4, 0.2]]\n")
    (folder / "recordings").mkdir()
    for name in "talk.wav", "recordings/a.wav":
        (folder / name).write_bytes(sound.spoken())
    (bucket := s3.connect(s3_endpoint)).create_bucket(Bucket="bucket")
    archive = shutil.make_archive(folder / "model", "gztar", folder / "resnet")
    bucket.upload_file(archive, "bucket", "resnet/model.tar.gz")
    bucket.put_object(Bucket="bucket", Key="rows/a.csv", Body=b"5.1,3.5,1.4,0.2\n")
    return folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [*filter(commands_of, PAGES)], ids=lambda page: page.name)
def test_the_commands_run(berth, files, s3_endpoint, monkeypatch, page):
    monkeypatch.chdir(files)
    usual = os.environ | s3.CREDENTIALS | {"AWS_ENDPOINT_URL": s3_endpoint}
    usual |= {"BERTH_PYTHON": sys.executable}
    # In place of `make run`, or of a cluster.
    server = berth.serve("my-model", "--model-name=classifier")
    for words in commands_of(page):
        env = dict(usual)
        while "=" in words[0]:
            env.update([words.pop(0).split("=", 1)])
        program, *arguments = (word.replace("8081", str(free_port())) for word in words)
        if program.endswith("berth") and arguments[0] == "serve":
            server.kill()
            server = berth.serve(*arguments[1:], env=env)
        elif program.endswith("berth"):
            env["BERTH_CACHE_DIR"] = str(berth.cache)
            done = subprocess.run([BINARY, *arguments], env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        elif program == "curl":
            arguments = [word.replace("localhost:8080", server.address) for word in arguments]
            done = subprocess.run(["curl", "--fail-with-body", *arguments], capture_output=True)
            assert done.returncode == 0 and json.loads(done.stdout), done.stdout
        else:
            assert program in NOT_RUN


def test_the_page_of_flags_is_current():
    written = subprocess.run([BINARY, "flags"], capture_output=True, text=True).stdout
    assert (ROOT / "docs/flags.md").read_text() == written, "run `make flags`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_names_exists(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
    targets = re.findall(r"^([a-z\d -]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^)make ([a-z\d-]+)", text, re.M)) <= set(" ".join(targets).split())
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests


def test_the_table_of_families_and_formats_is_what_berth_reads(berth, tmp_path):
    page = (ROOT / "docs/families.md").read_text()
    rows = page.split("\n\n")[2].splitlines()[2:]
    listed = {name for row in rows for name in re.findall(r"`(.+?)`", row.split("|")[2])}
    folder = decoders.save(tmp_path / "m")
    decoders.edit_json(folder / "config.json", quantization_config={"quant_method": "other"})
    formats = re.search(r"berth reads (.*)", berth.fails(folder))[1]
    decoders.edit_json(folder / "config.json", architectures=["Other"])
    classes = re.search(r"berth runs (.*)", berth.fails(folder))[1]
    assert listed == set(f"{formats}, {classes}".split(", "))
