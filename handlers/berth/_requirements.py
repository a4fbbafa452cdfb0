"""Installs a model's requirements.txt into a folder, beside what the interpreter has already.

pip's own --target would install every dependency again, torch included. So pip is first asked what
is missing, and then given exactly that.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from ._frames import die_with

# The server and its workers share one libtorch, and these are built against it.
KEPT = ("torch", "torchvision", "torchaudio")
PIP = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--quiet",
    "--no-input",
    "--disable-pip-version-check",
]
# A line's option, if it has one, and what follows up to any extras, marker or comment.
PARTS = re.compile(r"\s*(?:(?P<option>--[a-z-]+|-[a-z])[\s=]*)?(?P<target>[^\s\[;#]*)(?P<rest>.*)")
INCLUDES = {"-r": "wanted", "--requirement": "wanted", "-c": "fixed", "--constraint": "fixed"}
INDEX_OPTION = re.compile(
    r"\s*(-[if]|--(extra-index-url|index-url|find-links|trusted-host|no-index|pre))"
)


def installed() -> dict[str, str]:
    return {own.name.lower(): own.version for own in metadata.distributions() if own.name}


class Requirements:
    """A file's lines, with those of the files that it names, and without those for torch."""

    def __init__(self, file: Path) -> None:
        self.kept = {name: version for name, version in installed().items() if name in KEPT}
        self.lines = {"wanted": [], "fixed": [f"{name}=={own}" for name, own in self.kept.items()]}
        # Each with the line's option, and the rest of the line.
        self.local: list[tuple[str, Path, str]] = []
        self.left_out: list[str] = []
        self.read(file, "wanted")

    def read(self, file: Path, kind: str) -> None:
        data = file.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        for line in map(str.strip, text.replace("\r\n", "\n").replace("\\\n", " ").splitlines()):
            option, target, rest = next(PARTS.finditer(line)).groups("")
            name = re.split(r"[^\w.-]", line, maxsplit=1)[0].lower()
            is_path = option in ("-f", "--find-links", *INCLUDES) or re.search(
                r"^\.|/|\.(whl|gz)$", target
            )
            places = [start / target for start in (file.parent, Path.cwd()) if is_path and target]
            path = next((Path(os.path.abspath(place)) for place in places if place.exists()), None)
            if path and option in INCLUDES:
                self.read(path, INCLUDES[option])
            elif path:
                self.local.append((option, path, rest))
            elif name not in self.kept:
                self.lines[kind].append(line)
            elif line not in (name, f"{name}=={self.kept[name]}"):
                self.left_out.append(f"{line} is left out, and {name} stays at {self.kept[name]}")


def describe() -> None:
    """Prints what an installation depends on, and then each line that is left out."""
    wanted, digest = Requirements(Path(sys.argv[1])), hashlib.sha256()
    for _, path, _ in wanted.local:
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            digest.update(file.name.encode(errors="replace") + file.read_bytes())
    local = [[option, rest] for option, _, rest in wanted.local], digest.hexdigest()
    print(json.dumps([sys.version, sys.prefix, sorted(installed().items()), wanted.lines, local]))
    for line in wanted.left_out:
        print(line)


def pin(item: dict[str, Any]) -> str:
    source = item["download_info"]
    if not item["is_direct"]:
        return f"{item['metadata']['name']}=={item['metadata']['version']}"
    origin = source.get("vcs_info")
    url = f"{origin['vcs']}+{source['url']}@{origin['commit_id']}" if origin else source["url"]
    return str(url) + (
        f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    )


def install() -> None:
    """Its arguments are the file and the folder."""
    die_with(0)
    file, target = map(Path, sys.argv[1:])
    requirements = Requirements(file)
    with tempfile.TemporaryDirectory() as folder:
        lines = requirements.lines["wanted"]
        for index, (option, path, rest) in enumerate(requirements.local):
            if option in ("-f", "--find-links"):
                lines.append(f"{option} {path.as_uri()}")
                continue
            # pip builds a project inside its folder, and the model's is not ours to write to.
            if path.is_dir():
                path = Path(
                    shutil.copytree(path, Path(folder, str(index)), copy_function=shutil.copyfile)
                )
            lines.append(f"{path}{rest}")
        wanted, fixed, report = (Path(folder, name) for name in ("wanted", "fixed", "report"))
        wanted.write_text("\n".join(lines))
        fixed.write_text("\n".join(requirements.lines["fixed"]))
        run(
            "--dry-run",
            "--break-system-packages",
            f"--report={report}",
            f"-r{wanted}",
            f"-c{fixed}",
        )
        if missing := [pin(item) for item in json.loads(report.read_bytes())["install"]]:
            wanted.write_text("\n".join([*filter(INDEX_OPTION.match, lines), *missing]))
            run("--no-deps", f"--target={target}", f"-r{wanted}")


def run(*options: str) -> None:
    if subprocess.run([*PIP, *options], stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        sys.exit(1)
