from typing import Any

from . import Input


def decode(inputs: Input, content_type: str | None, key: str | None = None) -> Any:
    kind = (content_type or "application/json").partition(";")[0].strip().lower()
    if kind == "application/json":
        return inputs.get_as_json(key)
    if kind == "text/csv":
        return {"inputs": [row.get("inputs", row) for row in inputs.get_as_csv(key)]}
    if kind.startswith("text/"):
        return {"inputs": [inputs.get_as_string(key)]}
    return {
        "inputs": inputs.get_as_image(key)
        if kind.startswith("image/")
        else inputs.get_as_bytes(key)
    }
