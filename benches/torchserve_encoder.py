"""TorchServe's side: a sentence's mean state, at unit length."""

from typing import Any

import torch
import transformers
from ts.torch_handler.base_handler import BaseHandler

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Handler(BaseHandler):  # type: ignore[misc]
    def initialize(self, context: Any) -> None:
        self.words = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModel.from_pretrained(MODEL).eval()

    def handle(self, data: list[dict[str, Any]], context: object) -> list[list[list[float]]]:
        texts = [request["body"]["inputs"] for request in data]
        batch = self.words(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states = self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return [[vector] for vector in torch.nn.functional.normalize(states.sum(1)).tolist()]
