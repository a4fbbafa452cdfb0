"""Take CUDA's 4 GB out of an installation of PyPI's torch, for an image that only runs on CPUs.

torch links NVIDIA's libraries, so it does not load without them. Each large one becomes a stand-in
with the same functions, all of which fail. pip's records stay, so that a model's own requirements
do not fetch the libraries again.
"""

import shutil
import subprocess
import sysconfig
import tempfile
from collections import defaultdict
from pathlib import Path

# libtorch calls the small ones, such as libcudart, while it loads.
LARGE_BYTES = 8 << 20


def symbols_by_version(library: Path) -> dict[str, list[str]]:
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    functions = defaultdict(list)
    # A is a version's own name. Data is never read without a GPU, so a function serves for it too.
    for _, kind, symbol in map(str.split, listing.splitlines()):
        name, _, version = symbol.partition("@@")
        if kind != "A" and name.isidentifier() and name not in ("_init", "_fini"):
            functions[version].append(name)
    return functions


def replace_with_stand_in(library: Path, scratch: Path) -> None:
    functions = symbols_by_version(library)
    source = scratch / "stand_in.c"
    # In each of these libraries, a status of 1 is an error.
    bodies = [f"int {name}(void) {{ return 1; }}" for own in functions.values() for name in own]
    source.write_text("\n".join(bodies))
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    if versions := {version: own for version, own in functions.items() if version}:
        script = scratch / "versions"
        script.write_text("".join(f"{v} {{ {'; '.join(own)}; }};" for v, own in versions.items()))
        options.append(f"-Wl,--version-script={script}")
    library.unlink()
    subprocess.run(["gcc", *options, source, "-o", library], check=True)


def main() -> None:
    packages = Path(sysconfig.get_path("platlib"))
    with tempfile.TemporaryDirectory() as scratch:
        for file in list(packages.glob("nvidia/*/lib/*")):
            if ".so" not in file.suffixes:
                file.unlink()
            elif file.stat().st_size > LARGE_BYTES:
                replace_with_stand_in(file, Path(scratch))
    # Triton compiles for GPUs, and the image has no compiler to read headers.
    for pattern in ("triton", "nvidia/*/include", "torch/include"):
        for folder in list(packages.glob(pattern)):
            shutil.rmtree(folder)
    for file in packages.glob("torch/lib/libtorch_cuda_linalg.so"):
        file.unlink()
    for library in packages.glob("torch/lib/libtorch_*.so"):
        subprocess.run(["strip", "--strip-unneeded", library], check=True)


if __name__ == "__main__":
    main()
