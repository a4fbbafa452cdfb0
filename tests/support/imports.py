"""Which of berth's Rust files import from which."""

import re
from pathlib import Path

SRC = Path(__file__).parents[2] / "src"
CRATES = sorted(manifest.parent.name for manifest in SRC.glob("*/Cargo.toml"))


def module_of(file):
    """Its path from its crate, such as ("serve", "registry", "load")."""
    parts = file.removesuffix(".rs").split("/")
    if parts[-1] in ("mod", "lib", "main"):
        parts.pop()
    return tuple(parts if parts and parts[0] in CRATES else ["berth", *parts])


# Without comments and without the unit tests at a file's end.
SOURCES = {
    str(path.relative_to(SRC)): re.sub(r"(?s)#\[cfg\(test\)\]\nmod \w+ \{.*", "", code)
    for path in SRC.rglob("*.rs")
    if not path.name.endswith(("tests.rs", "build.rs"))
    for code in [re.sub(r"//.*", "", path.read_text())]
}
FILES = {module_of(file): file for file in SOURCES}


def paths_in(tree):
    """`a::{b, c::d}` gives (a, b) and (a, c, d)."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = [item.strip() for item in group[2].split(",") if item.strip()]
        flat = ", ".join(group[1] + item for item in items)
        tree = tree[: group.start()] + flat + tree[group.end() :]
    return [tuple(path.split(" as ")[0].strip().split("::")) for path in tree.split(",")]


def absolute(path, module):
    if path[0] == "crate":
        return module[:1] + path[1:]
    while path[0] == "super":
        module = module[:-1]
        path = path[1:]
    return module + tuple(step for step in path if step != "self")


def uses(module, start):
    trees = re.findall(rf"(?m)^{start}use ([^;]+);", SOURCES[FILES[module]])
    return [absolute(path, module) for tree in trees for path in paths_in(tree)]


def home(path):
    """The module that defines an item, behind any re-exports."""
    depth = max(depth for depth in range(len(path) + 1) if path[:depth] in FILES)
    module = path[:depth]
    name = path[depth : depth + 1]
    for exported in uses(module, r"pub(?:\(\w+\))? "):
        if exported[-1:] == name and exported[:-1] != module:
            return home(exported)
    return module


def imported_by(file):
    """The files of its own crate whose items it names. A re-export alone is no use."""
    module = module_of(file)
    body = re.sub(r"(?m)^(pub\S* )?use [^;]+;", "", SOURCES[file])
    inline = [tuple(path.split("::")) for path in re.findall(r"\b\w+(?:::\w+)+", body)]
    exported = uses(module, r"pub(?:\(\w+\))? ")
    paths = uses(module, "") + [absolute(path, module) for path in inline]
    paths += [path for path in exported if re.search(rf"\b{path[-1]}\b", body)]
    return {FILES[home(path)] for path in paths} - {file}


def circles():
    """Each set of files that reach one another."""
    reached = {file: imported_by(file) for file in SOURCES}
    for step in SOURCES:
        for file in SOURCES:
            if step in reached[file]:
                reached[file] |= reached[step]
    sets = (frozenset(far for far in reached[file] if file in reached[far]) for file in SOURCES)
    return sorted(sorted(circle) for circle in set(sets) if circle)
