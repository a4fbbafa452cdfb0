"""Code depends only on what lies below it."""

import re

from support.server import ROOT

# From the bottom. Modules of one layer may use one another.
LAYERS = [
    {"error"},
    {"health", "metrics", "schedule", "tensor", "text"},
    {"adapter", "checkpoint", "codec", "config", "generation", "hosted", "servable", "store"}
    | {"task", "workflow"},
    {"engine"},
    {"handler"},
    {"registry"},
    {"api"},
    {"cli"},
    {"main"},
]
HEIGHT = {module: height for height, layer in enumerate(LAYERS) for module in layer}
# Mapping a file is `unsafe`, which only the engine holds.
UPWARD = {("checkpoint/weights.rs", "engine")}
OWNERS = {"actix_web::": "api", "tonic::": "api", "tch::": "engine", "unsafe ": "engine"}
DIALECTS = {"adapters", "grpc", "kserve", "kserve_v1", "multi_model", "openai", "sagemaker"}

SOURCES = {
    str(path.relative_to(ROOT / "src")): re.sub(r"//.*", "", path.read_text())
    for path in (ROOT / "src").rglob("*.rs")
}


def module_of(file):
    return re.split(r"[/.]", file)[0]


def used_under(root, code):
    """The first step of each path that starts with `root`."""
    used = set(re.findall(rf"\b{root}::(\w+)", code))
    for group in re.findall(rf"use {root}::\{{(.*?)\}};", code, re.S):
        while "{" in group:
            group = re.sub(r"\{[^{}]*\}", "", group)
        used |= set(re.findall(r"(?:^|,)\s*(\w+)", group))
    return used


def test_no_module_uses_a_higher_layer():
    uses = {(file, used) for file, code in SOURCES.items() for used in used_under("crate", code)}
    assert ("cli/serve.rs", "api") in uses and {module_of(file) for file in SOURCES} == set(HEIGHT)
    upward = {(file, used) for file, used in uses if HEIGHT.get(used, 0) > HEIGHT[module_of(file)]}
    assert upward == UPWARD


def test_each_library_stays_in_its_layer():
    for mark, owner in OWNERS.items():
        users = {module_of(file) for file, code in SOURCES.items() if re.search(rf"\b{mark}", code)}
        assert users == {owner}, mark


def test_dialects_never_call_one_another():
    for file, code in SOURCES.items():
        if file.startswith("api/") and (own := module_of(file[4:])) in DIALECTS:
            assert (used_under("super", code) | used_under("api", code)) & DIALECTS <= {own}, file


def test_the_schedulers_read_no_clock():
    schedulers = [file for file in SOURCES if file.startswith("schedule/") and "tests" not in file]
    assert schedulers and not [file for file in schedulers if "::now()" in SOURCES[file]]
