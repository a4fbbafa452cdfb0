"""Put ONNX Runtime's library and its notices in a folder, from its wheel on PyPI."""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.parent.mkdir(parents=True, exist_ok=True)
    members = {
        f"capi/libonnxruntime.so.{options.version}": "libonnxruntime.so",
        "LICENSE": "LICENSE",
        "ThirdPartyNotices.txt": "ThirdPartyNotices.txt",
    }
    with tempfile.TemporaryDirectory(dir=options.folder.parent) as temporary:
        download = ["download", "--no-deps", "--dest", temporary, f"onnxruntime=={options.version}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        [wheel] = Path(temporary).glob("*.whl")
        scratch = Path(temporary) / "files"
        scratch.mkdir()
        with zipfile.ZipFile(wheel) as archive:
            for member, name in members.items():
                (scratch / name).write_bytes(archive.read(f"onnxruntime/{member}"))
        # Only a whole download gets the final name.
        scratch.rename(options.folder)


if __name__ == "__main__":
    main()
