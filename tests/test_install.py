"""berth outside its checkout."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import server as servers
from support.server import BINARY, ROOT, answer

SENTIMENT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def serves_from(berth, monkeypatch):
    """Serves a real model with that binary, and returns the files that it has mapped."""

    def serve(binary):
        monkeypatch.setattr(servers, "BINARY", binary)
        server = berth.serve(SENTIMENT, env=os.environ | {"LD_LIBRARY_PATH": None})
        assert answer(server.invoke({"inputs": "I love it"}))[0]["label"] == "POSITIVE"
        return Path(f"/proc/{server.process.pid}/maps").read_text()

    return serve


def assert_stands_alone(maps, folder):
    assert f"{folder}/lib/berth/libtorch_cpu.so" in maps
    assert str(ROOT) not in maps and os.environ["LIBTORCH"] not in maps


@pytest.mark.release
def test_make_install(serves_from, tmp_path):
    run("make", "install", f"PREFIX={tmp_path}/prefix", cwd=ROOT)
    assert_stands_alone(serves_from(tmp_path / "prefix/bin/berth"), tmp_path / "prefix")
    assert (tmp_path / "prefix/share/bash-completion/completions/berth").exists()


@pytest.mark.release
def test_the_archive_runs_wherever_it_is_unpacked(serves_from, tmp_path):
    run("make", "dist", f"DIST={tmp_path}", cwd=ROOT)
    [archive] = tmp_path.glob("berth-*.tar.gz")
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    [folder] = (tmp_path / "unpacked").iterdir()
    folder = folder.rename(tmp_path / "another place")
    assert_stands_alone(serves_from(folder / "bin/berth"), folder)


@pytest.mark.release
@pytest.mark.timeout(3600)
def test_cargo_install(serves_from, tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    install = ["cargo", "install", "--locked", "--git", f"file://{tmp_path}/clone", "berth"]
    install += ["--root", tmp_path / "root"]
    # In the checkout's target folder, cargo would take the binary that is there.
    run(*install, "--target-dir", tmp_path / "target", cwd=tmp_path)
    shutil.rmtree(tmp_path / "target")
    shutil.rmtree(tmp_path / "clone")
    assert str(ROOT) not in serves_from(tmp_path / "root/bin/berth")


def test_completions():
    script = run(BINARY, "completions", "bash")
    ask = "COMP_WORDS=(berth serve --max-q) COMP_CWORD=2; _berth berth --max-q serve"
    assert run("bash", input=f"{script}\n{ask}; echo $COMPREPLY").strip() == "--max-queue"
    for shell in ("zsh", "fish"):
        assert "max-queue" in run(BINARY, "completions", shell)
