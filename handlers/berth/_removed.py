"""Finds what a script uses of transformers 4, and transformers 5 has removed."""

import ast
import importlib.metadata
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

CALL_IT = "call the tokenizer itself"
QUANTIZE = "pass quantization_config=BitsAndBytesConfig(...)"
# Names, and what takes the place of each.
NAMES = {
    "encode_plus": CALL_IT,
    "batch_encode_plus": CALL_IT,
    "prepare_seq2seq_batch": CALL_IT + ", with text_target",
    "as_target_tokenizer": CALL_IT + ", with text_target",
    "additional_special_tokens": "use extra_special_tokens",
    "AutoModelWithLMHead": "use the class for its task, such as AutoModelForCausalLM",
    "AutoModelForVision2Seq": "use AutoModelForImageTextToText",
    "TFAutoModel": "use AutoModel",
    "FlaxAutoModel": "use AutoModel",
    "ViTFeatureExtractor": "use AutoImageProcessor",
    "CLIPFeatureExtractor": "use AutoImageProcessor",
}
# Arguments of from_pretrained.
KEYWORDS = {"load_in_8bit": QUANTIZE, "load_in_4bit": QUANTIZE, "use_auth_token": "pass token"}
TASKS = re.compile(
    "summarization|text2text-generation|image-to-text|question-answering|translation.*"
)
MAX_SCRIPTS = 200


def removed_in(tree: ast.AST) -> Iterator[tuple[int, str, str]]:
    """The line, the name and the remedy of each use."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in NAMES:
            yield node.lineno, node.attr, NAMES[node.attr]
        if isinstance(node, ast.alias) and node.name in NAMES:
            yield node.lineno, node.name, NAMES[node.name]
        if not isinstance(node, ast.Call):
            continue
        function = ast.unparse(node.func).rpartition(".")[2]
        named = {keyword.arg: keyword.value for keyword in node.keywords}
        if function == "from_pretrained":
            yield from ((node.lineno, key, KEYWORDS[key]) for key in KEYWORDS if key in named)
        task = node.args[0] if node.args else named.get("task")
        if (
            function == "pipeline"
            and isinstance(task, ast.Constant)
            and TASKS.fullmatch(str(task.value))
        ):
            yield node.lineno, f"the pipeline {task.value!r}", "call the model itself"


def warn_of_removed(folder: Path) -> None:
    scripts = itertools.chain(folder.glob("*.py"), (folder / "code").rglob("*.py"))
    found = []
    for script in itertools.islice(scripts, MAX_SCRIPTS):
        try:
            source = script.read_bytes()
            uses = removed_in(ast.parse(source)) if b"transformers" in source else iter(())
            found += [(script, *use) for use in uses]
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
    if not found or major_version() < 5:
        return
    for script, line, name, remedy in found:
        logging.getLogger("berth").warning(
            "%s:%d uses %s, which transformers 5 has removed: %s, or serve it with the "
            "berth-transformers4 image",
            *(script, line, name, remedy),
        )


def major_version() -> int:
    try:
        return int(importlib.metadata.version("transformers").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return 0
