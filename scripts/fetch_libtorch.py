"""Put libtorch and its headers in a folder, from PyTorch's wheel on PyPI.

A CPU build keeps the few libraries that it loads: 440 MB against 5.4 GB.
A CUDA build keeps the whole installation.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CPU_LIBRARIES = ("libtorch_cpu.so", "libc10.so", "libgomp.so.1")
# libtorch_cpu.so links these two even when no GPU is used.
NVIDIA_LIBRARIES = ("libcudart.so.13", "libcupti.so.13")
NVIDIA_WHEELS = ("nvidia-cuda-runtime==13.0.*", "nvidia-cuda-cupti==13.0.*")


def pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments], check=True)


def fetch_cpu(version: str, scratch: Path) -> None:
    wheels = scratch / "wheels"
    pip("download", "--no-deps", "--dest", str(wheels), f"torch=={version}", *NVIDIA_WHEELS)
    lib = scratch / "torch" / "lib"
    lib.mkdir(parents=True)
    wanted = CPU_LIBRARIES + NVIDIA_LIBRARIES
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.namelist():
                name = Path(member).name
                if member.startswith("torch/include/"):
                    archive.extract(member, scratch)
                elif name in wanted:
                    with archive.open(member) as source, (lib / name).open("wb") as target:
                        shutil.copyfileobj(source, target)
    shutil.rmtree(wheels)
    if missing := [name for name in wanted if not (lib / name).exists()]:
        sys.exit(f"error: the wheels of torch {version} hold no {', '.join(missing)}")
    subprocess.run(["strip", "--strip-unneeded", lib / "libtorch_cpu.so"], check=True)
    # The wheel's libtorch.so only pulls in CUDA, and the linker only needs the name.
    empty_library = ["c++", "-shared", "-x", "c++", "/dev/null", "-o", str(lib / "libtorch.so")]
    subprocess.run(empty_library, check=True)


def fetch_cuda(version: str, scratch: Path) -> None:
    pip("install", "--no-compile", "--target", str(scratch), f"torch=={version}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("flavour", choices=["cpu", "cuda"])
    parser.add_argument("folder", type=Path, help="libtorch lands in FOLDER/torch")
    options = parser.parse_args()
    options.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.parent) as temporary:
        scratch = Path(temporary) / "libtorch"
        scratch.mkdir()
        fetch = fetch_cuda if options.flavour == "cuda" else fetch_cpu
        fetch(options.version, scratch)
        # Only a whole download gets the final name.
        scratch.rename(options.folder)


if __name__ == "__main__":
    main()
