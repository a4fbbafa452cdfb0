"""A causal model that the server has no code for. This gives logits, and the server does the rest:
templates, sampling, stopping and streaming."""

import os
from typing import Any

import torch
import transformers

from berth import Error
from berth._dialect import Dialect, Setup

# What a model's output may call its memory of earlier tokens. It takes that back by the same name.
CACHES = ["cache", "past_key_values", "cache_params", "state", "mems"]
LENGTHS = ["max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length"]
# For a model whose config sets no limit.
USUAL_LENGTH = 2048


class CausalLM(Dialect):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trust = {"trust_remote_code": setup.trusts_remote_code}
        dtype = setup.options.get("dtype", "auto" if setup.has_gpu else "float32")
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            setup.weights, dtype=dtype, output_loading_info=True, **trust
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise Error(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
        self.model: Any = model.to(setup.device).eval()
        # As its class has built it, which may differ from its files. A restart has no such folder.
        if os.path.isdir(folder := setup.options["tokenizer"]):
            words = transformers.AutoTokenizer.from_pretrained(setup.weights, **trust)
            words.save_pretrained(folder)
        self.caches: dict[int, dict[str, Any]] = {}

    def facts(self) -> dict[str, Any]:
        config = self.model.config.get_text_config()
        lengths = (getattr(config, key, None) for key in LENGTHS)
        return {
            "class": type(self.model).__name__,
            "vocabulary": self.model.get_input_embeddings().weight.shape[0],
            "max_length": next((each for each in lengths if each and each > 0), USUAL_LENGTH),
        }

    @torch.inference_mode()
    def step(self, parameters: dict[str, Any]) -> Any:
        """The logits of a sequence's last few tokens, in FP32."""
        running = parameters["running"]
        self.caches = {number: self.caches[number] for number in running if number in self.caches}
        tokens = parameters["tokens"]
        cache = self.caches.pop(parameters["sequence"], None)
        # Not every model can add several tokens to its cache.
        if cache and parameters["new"] == 1:
            tokens = tokens[-1:]
        else:
            cache = {}
        ids = torch.tensor([tokens], device=self.setup.device)
        output = self.model(input_ids=ids, use_cache=True, **cache)
        kept = [name for name in CACHES if output.get(name) is not None]
        self.caches[parameters["sequence"]] = {name: output[name] for name in kept[:1]}
        return output.logits[0, -parameters["logits"] :].float().cpu().numpy()


load = CausalLM
