"""Runs llama.cpp's converter on each FOLDER:TYPE, and writes FOLDER.gguf."""

import json
import os
import runpy
import sys
from pathlib import Path

SOURCE = Path(os.environ["LLAMA_CPP"], "llama.cpp")
sys.path[:1] = [str(SOURCE), str(SOURCE / "gguf-py")]

import conversion  # noqa: E402
from conversion.base import ModelBase, TextModel  # noqa: E402


def with_our_tokenizer(family):
    """The converter knows only published tokenizers."""
    if "set_vocab" in vars(family) and "impl" not in vars(family).get("__annotations__", {}):
        family.set_vocab = TextModel._set_vocab_gpt2
    family.get_vocab_base_pre = lambda *_: "gpt-2"
    for child in family.__subclasses__():
        with_our_tokenizer(child)


def with_older_keys(folder, *args, load=ModelBase.load_hparams, **options):
    """It reads some keys that transformers now drops."""
    return json.loads((folder / "config.json").read_text()) | load(folder, *args, **options)


ModelBase.load_hparams = staticmethod(with_older_keys)
conversion.load_all_models()
with_our_tokenizer(TextModel)
for job in sys.argv[1:]:
    folder, kind = job.rsplit(":", 1)
    sys.argv = ["", folder, f"--outtype={kind}", f"--outfile={folder}.gguf"]
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
