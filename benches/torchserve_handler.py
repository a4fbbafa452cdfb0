"""TorchServe's side: one real forward call for each batch, and compact JSON."""

import json
from typing import Any

import torch
from ts.torch_handler.base_handler import BaseHandler


class Handler(BaseHandler):  # type: ignore[misc]
    def handle(self, data: list[dict[str, Any]], context: object) -> list[str]:
        bodies = [request["body"] for request in data]
        with torch.inference_mode():
            rows = self.model(torch.tensor([row for body in bodies for row in body]))
        answers = rows.split([len(body) for body in bodies])
        return [json.dumps(answer.tolist(), separators=(",", ":")) for answer in answers]
