"""Code depends only on what lies below it."""

import re
import tomllib

from support.imports import CRATES, SOURCES, SRC, circles, imported_by, paths_in

BOTTOM = {"core", "config", "codec", "store", "checkpoint"}
MAY_USE = {
    "core": set(),
    "kernels": set(),
    "config": {"core"},
    "codec": {"core"},
    "store": {"core"},
    "checkpoint": {"core", "kernels"},
    "engine": {"core", "checkpoint", "kernels"},
    "runtime": BOTTOM | {"engine"},
    "serve": BOTTOM | {"engine", "runtime"},
    "api": {"core", "config", "codec", "serve"},
}
OWNERS = {"actix-web": "api", "tonic": "api", "tch": "engine"}


def dependencies(folder):
    return set(tomllib.loads((folder / "Cargo.toml").read_text())["dependencies"])


def test_no_crate_uses_a_higher_one():
    assert set(CRATES) == set(MAY_USE)
    for crate in CRATES:
        ours = {name[6:] for name in dependencies(SRC / crate) if name.startswith("berth-")}
        assert ours <= MAY_USE[crate], crate


def test_each_library_stays_in_its_crate():
    folders = [SRC.parent, *(SRC / crate for crate in CRATES)]
    for library, owner in OWNERS.items():
        users = [folder.name for folder in folders if library in dependencies(folder)]
        assert users == [owner], library


def test_imports_are_followed_to_the_file_that_defines_them():
    assert paths_in("a::{b as x, c::{d, e}}") == [("a", "b"), ("a", "c", "d"), ("a", "c", "e")]
    assert "engine/fault.rs" in imported_by("engine/layer.rs")


def test_no_files_import_one_another_in_a_circle():
    assert circles() == []


def test_dialects_never_call_one_another():
    def dialect(file):
        found = re.match(r"api/(?:dialects/(?!mod\.rs)(\w+)|(grpc))", file)
        return found and (found[1] or found[2])

    files = [file for file in SOURCES if dialect(file)]
    assert len({dialect(file) for file in files}) > 4
    for file in files:
        assert {dialect(used) for used in imported_by(file)} <= {None, dialect(file)}, file


def test_the_schedulers_read_no_clock():
    schedulers = [file for file in SOURCES if file.startswith("runtime/schedule/")]
    assert schedulers and not [file for file in schedulers if "::now()" in SOURCES[file]]


def test_the_fuzzer_uses_the_crates():
    sources = list((SRC.parent / "fuzz/src").glob("*.rs"))
    assert sources and not [path for path in sources if "#[path" in path.read_text()]
