"""OpenVINO and CTranslate2. They run in this process, and so pay nothing for HTTP."""

import contextlib
import io
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import openvino
import openvino_genai

from benches.servers import CORES

# A model's inputs by name.
Feed = dict[str, Any]
# From a text's token ids to its tokens' states.
Encoder = Callable[[list[int]], Any]
# From prompts and a number of new tokens to the seconds that they took, and those tokens.
Generator = Callable[[list[list[int]], int], tuple[float, list[list[int]]]]


def has_bf16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def openvino_model(onnx_file: str, precision: str, example: Feed) -> Callable[[Feed], Any]:
    """With one stream for each core. It gives the first output."""
    options = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "NUM_STREAMS": str(CORES),
        "INFERENCE_PRECISION_HINT": precision,
    }
    model = openvino.Core().compile_model(onnx_file, "CPU", options)
    local = threading.local()

    def infer(inputs: Feed) -> Any:
        if not hasattr(local, "request"):
            local.request = model.create_infer_request()
        return local.request.infer(inputs)[0]

    # Its bindings deadlock if their first calls come from two threads at once.
    infer(example)
    return infer


def openvino_encoder(onnx_file: str, precision: str) -> Encoder:
    def feed(ids: list[int]) -> Feed:
        row = np.array([ids])
        return {"input_ids": row, "attention_mask": row * 0 + 1, "token_type_ids": row * 0}

    infer = openvino_model(onnx_file, precision, feed([0]))
    return lambda ids: infer(feed(ids))[0]


def to_ctranslate2(checkpoint: str, folder: Path, quantization: str = "int8") -> str:
    with contextlib.redirect_stderr(io.StringIO()):
        converter = ctranslate2.converters.TransformersConverter(
            checkpoint, copy_files=["tokenizer.json"]
        )
        return str(converter.convert(str(folder), quantization=quantization))


def ctranslate2_encoder(checkpoint: str, folder: Path) -> Encoder:
    converted = to_ctranslate2(checkpoint, folder)
    model = ctranslate2.Encoder(converted, inter_threads=CORES, intra_threads=1)
    return lambda ids: np.array(model.forward_batch([ids]).last_hidden_state)[0]


def ctranslate2_generator(checkpoint: str, folder: Path, words: Any) -> Generator:
    model = ctranslate2.Generator(to_ctranslate2(checkpoint, folder), intra_threads=CORES)

    def generate(prompts: list[list[int]], count: int) -> tuple[float, list[list[int]]]:
        tokens = [words.convert_ids_to_tokens(prompt) for prompt in prompts]
        started = time.monotonic()
        results = model.generate_batch(
            tokens, min_length=count, max_length=count, include_prompt_in_result=False
        )
        return time.monotonic() - started, [result.sequences_ids[0] for result in results]

    return generate


def openvino_generator(gguf_file: Path, precision: str | None = None) -> Generator:
    """Left to itself, it computes in BF16 on a CPU that can."""
    options = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1
    scheduler.max_num_batched_tokens = 512
    pipeline = openvino_genai.ContinuousBatchingPipeline(str(gguf_file), scheduler, "CPU", options)

    def generate(prompts: list[list[int]], count: int) -> tuple[float, list[list[int]]]:
        config = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        tensors = [openvino.Tensor(np.array([prompt])) for prompt in prompts]
        started = time.monotonic()
        results = pipeline.generate(tensors, [config] * len(prompts))
        return time.monotonic() - started, [result.m_generation_ids[0] for result in results]

    return generate
