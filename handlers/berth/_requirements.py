"""Installs a model's requirements.txt into a folder, beside what the interpreter has already.

pip's own --target would install every dependency again, torch included. So pip is first asked what
is missing, and then given exactly that.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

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
NAMES_PATH = re.compile(
    r"^\s*(?P<option>-[rcf]|--requirement|--constraint|--find-links)[\s=]*(?P<path>\S+)"
)
INDEX_OPTION = re.compile(
    r"\s*(-[if]|--(extra-index-url|index-url|find-links|trusted-host|no-index|pre))"
)


def installed() -> dict[str, str]:
    return {own.name.lower(): own.version for own in metadata.distributions() if own.name}


def describe() -> None:
    """Prints what an installation depends on. It also shows that this interpreter works."""
    print(json.dumps([sys.version, sys.prefix, sorted(installed().items())]))


def pin(item: dict[str, Any]) -> str:
    source = item["download_info"]
    if not item["is_direct"]:
        return f"{item['metadata']['name']}=={item['metadata']['version']}"
    origin = source.get("vcs_info")
    url = f"{origin['vcs']}+{source['url']}@{origin['commit_id']}" if origin else source["url"]
    return str(url) + (
        f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    )


def beside(file: Path, found: re.Match[str]) -> str:
    """pip looks for a path in the folder of the file that names it, and is given a copy."""
    path = file.parent / found["path"]
    return f'{found["option"]} "{path}"' if path.exists() else found[0]


def install() -> None:
    """Its arguments are the file and the folder. It prints each line that it has left out."""
    file, target = map(Path, sys.argv[1:])
    data, versions = file.read_bytes(), installed()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    kept = {name: versions[name] for name in KEPT if name in versions}
    lines = []
    for line in text.replace("\\\n", " ").splitlines():
        name = re.split(r"[^\w.-]", line.strip(), maxsplit=1)[0].lower()
        if name not in kept:
            lines.append(NAMES_PATH.sub(lambda found: beside(file, found), line))
        elif line.strip() not in (name, f"{name}=={kept[name]}"):
            print(f"{line.strip()} is left out, and {name} stays at {kept[name]}")
    with tempfile.TemporaryDirectory() as folder:
        wanted, fixed, report = (Path(folder, name) for name in ("wanted", "fixed", "report"))
        wanted.write_text("\n".join(lines))
        fixed.write_text("\n".join(f"{name}=={version}" for name, version in kept.items()))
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
    if subprocess.run([*PIP, *options], stdout=sys.stderr).returncode:
        sys.exit(1)
