"""Runs `berth transform`."""

import json
import os

import pytest

from support import models
from support.server import Process


@pytest.fixture
def transform(berth, tmp_path):
    """Starts a job from `in` to `out`, with a folder or the name of a small model."""
    (tmp_path / "in").mkdir()

    def start(model, *flags, env=None):
        folder = model if isinstance(model, os.PathLike) else models.save(model, tmp_path / "m")
        paths = [f"--input={tmp_path}/in", f"--output={tmp_path}/out"]
        berth.started.append(Process(["transform", folder, *paths, *flags], env, berth.cache))
        return berth.started[-1]

    return start


def finished(process, status=0):
    assert process.wait() == status, process.output
    return process.output


def as_csv(table):
    return "".join(",".join(map(repr, row)) + "\n" for row in table.tolist()).encode()


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
