"""Input that a schema suggests, and input of ten times the usual size."""

import io
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import media
import numpy as np
import pytest
from PIL import Image
from support import decoders, encoders, models
from support.server import npy

JSON = "application/json"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["affine", "writer", "mood", *media.NAMES])
def test_schemathesis_finds_no_500(serve, berth, tmp_path, name):
    serve().kill()
    server = berth.serve(tmp_path / "models" / name, "--request-timeout=20s", "--enable-management")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "model"')
    tool = [Path(sys.executable).with_name("uv"), "tool", "run", "schemathesis@4", "run"]
    options = ["--checks=not_a_server_error", "--max-examples=10", "--seed=0", "--no-color"]
    options += ["--phases=coverage,fuzzing", "--suppress-health-check=all"]
    # These would leave nothing to test.
    options += ["--exclude-name-regex=DELETE /models/.name.$|/unload$"]
    command = [*tool, f"{server.url}/openapi.json", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and not server.metric("errors_total", status=500), done.stdout
    print("\n ", name, re.search(r"\d+ generated.*", done.stdout)[0])
    assert server.metric("requests_total", status=200) > 0


def table(scale):
    return np.random.default_rng(0).normal(size=(5000 * scale, 32)).astype("f4")


def jpeg(scale):
    side = int(1200 * scale**0.5)
    Image.effect_noise((side, side), 20).convert("RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def lines(rows):
    return "\n".join(json.dumps(row) for row in rows.tolist())


BODIES = {
    "JSON": ("id", JSON, lambda scale: json.dumps(table(scale).tolist())),
    "JSON Lines": ("id", "application/jsonlines", lambda scale: lines(table(scale))),
    "CSV": ("id", "text/csv", lambda scale: re.sub(r"[][ ]", "", lines(table(scale)))),
    "npy": ("id", "application/x-npy", lambda scale: npy(table(scale))),
    "texts": ("mood", JSON, lambda scale: json.dumps({"inputs": encoders.TEXTS * 250 * scale})),
    "prompts": ("writer", JSON, lambda scale: json.dumps({"inputs": ["How is"] * 50 * scale})),
    "an image": ("images", "image/jpeg", jpeg),
}


@pytest.mark.parametrize("form", BODIES)
def test_ten_times_the_size_costs_ten_times_as_much(berth, tmp_path, form):
    name, content_type, make = BODIES[form]
    models.save("id", tmp_path / "id"), decoders.save(tmp_path / "writer")
    models.save(
        models.tiny_vision_model(), tmp_path / "images", "task = 'image-feature-extraction'"
    )
    encoders.save(tmp_path / "mood", encoders.model())

    def cost(scale):
        server, body, seconds = berth.serve(tmp_path / name), make(scale), []
        before = server.megabytes()
        for _ in range(3):
            started = time.monotonic()
            assert server.invoke(body, content_type).ok
            seconds.append(time.monotonic() - started)
        return np.array([min(seconds), server.megabytes("VmHWM") - before])

    usual, large = cost(1), cost(10)
    print(f"\n  {form}: time x{large[0] / usual[0]:.1f}, memory x{large[1] / usual[1]:.1f}")
    assert all(large < 15 * usual)
