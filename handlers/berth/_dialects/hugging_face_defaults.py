"""What SageMaker's Hugging Face container does for a hook that a script lacks."""

import base64
import contextlib
import csv
import io
import json
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from berth import Error, Request
from berth._dialect import Setup
from berth._replies import as_error
from berth._values import CSV, JSON, NPY, as_json, as_npy, choose, form_fields

from . import pipeline_batches, pytorch_defaults

# How a class's name ends, and its task.
TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
    "ForCTC": "automatic-speech-recognition",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForAudioClassification": "audio-classification",
    "Model": "feature-extraction",
}
# transformers 5 has no pipeline for these. Each with the key of its answer.
REWRITING = {
    "text2text": "generated_text",
    "summarization": "summary_text",
    "translation": "translation_text",
}
NUMBERS = re.compile(rb"\s*\[[\s\[]*-?\d")
TEXT_KEYS = ("question", "text", "candidate_labels", "content", "role", "type")
# Some pipelines take these in place of their inputs, or beside them.
FILE_PARAMETERS = ("image", "images", "audio", "audios", "video", "videos", "inputs", "text")
IMAGE_SIGNS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8")


class Rewriter:
    """Text in, and an encoder-decoder model's text out."""

    task = "text2text-generation"

    def __init__(self, task: str, key: str, folder: str, device: str, trusts: bool) -> None:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(folder, trust_remote_code=trusts).to(
            device
        )
        self.usual = dict(
            (getattr(self.model.config, "task_specific_params", None) or {}).get(task, {})
        )
        self.key, self.prefix = key, self.usual.pop("prefix", None) or ""

    def __call__(
        self, inputs: str | list[str], truncation: bool = False, batch_size: int = 1, **options: Any
    ) -> list[Any]:
        cleans = options.pop("clean_up_tokenization_spaces", False)
        given = [self.prefix + text for text in (inputs if isinstance(inputs, list) else [inputs])]
        answers = []
        for start in range(0, len(given), batch_size):
            batch = given[start : start + batch_size]
            ids = self.tokenizer(batch, truncation=truncation, padding=True, return_tensors="pt")
            output = self.model.generate(
                ids.input_ids.to(self.model.device),
                attention_mask=ids.attention_mask.to(self.model.device),
                **self.usual | options,
            )
            for own in output.chunk(len(batch)):
                texts = self.tokenizer.batch_decode(
                    own, skip_special_tokens=True, clean_up_tokenization_spaces=cleans
                )
                answers.append([{self.key: each} for each in texts])
        is_flat = not isinstance(inputs, list) or all(len(own) == 1 for own in answers)
        return [each for own in answers for each in own] if is_flat else answers


class Defaults:
    def __init__(self, setup: Setup) -> None:
        # A script beside a checkpoint may have been written for the PyTorch container.
        self.setup, self.for_arrays = setup, pytorch_defaults.Defaults(setup)
        self.task: str | None = None

    def load(self, folder: str) -> Any:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        config = json.loads(Path(folder, "config.json").read_bytes())
        saved = (config.get("architectures") or [""])[0]
        task = self.setup.task or task_of(saved)
        if task is None:
            raise Error(f"the task of {saved or 'this model'} is not known; set --task or HF_TASK")
        self.task = task
        device, trusts = self.setup.device, self.setup.trusts_remote_code
        if key := next((key for start, key in REWRITING.items() if task.startswith(start)), None):
            return Rewriter(task, key, folder, device, trusts)
        build: Any = transformers.pipeline
        dtype = {} if self.setup.has_gpu else {"model_kwargs": {"torch_dtype": "float32"}}
        with missing_weights() as missing:
            pipeline = build(task, folder, device=device, trust_remote_code=trusts, **dtype)
        if missing and not task.endswith("feature-extraction"):
            raise Error(
                f"{task} needs weights that this checkpoint lacks, such as {min(missing)}; "
                "set another --task"
            )
        if sampling_rate(pipeline) and not shutil.which("ffmpeg"):
            logging.getLogger("berth").warning("there is no ffmpeg, so only WAV files can be read")
        return pipeline

    def decode(self, request: Request) -> Any:
        kind, body = request.content_type, request.body
        if kind == NPY or (kind == JSON and NUMBERS.match(body)):
            return self.for_arrays.decode(request)
        if fields := form_fields(request):
            kind, body = next(iter(fields.values()))
        if kind.startswith(("image/", "application/x-image")) or body.startswith(IMAGE_SIGNS):
            return {"inputs": open_image(body)}
        if kind.startswith("audio/"):
            return {"inputs": body}
        if kind == CSV:
            rows = list(csv.reader(io.StringIO(request.text())))
            if rows and rows[0] != ["inputs"] and len(rows[0]) > 1:
                return {"inputs": [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]}
            return {"inputs": [",".join(row) for row in rows[rows[:1] == [["inputs"]] :]]}
        return {"inputs": request.text()} if kind == "text/plain" else request.json()

    def predict(self, inputs: list[Any], model: Any) -> list[Any]:
        calls = {}
        if len(inputs) > 1 and pipeline_batches.can_batch(model):
            for index, data in enumerate(inputs):
                with contextlib.suppress(Error):
                    calls[index] = call_of(data, model)
        answers = pipeline_batches.answer_together(model, calls)
        for index, data in enumerate(inputs):
            if index not in answers:
                answers[index] = data if isinstance(data, Exception) else self.alone(data, model)
        return [answers[index] for index in range(len(inputs))]

    def alone(self, data: Any, model: Any) -> Any:
        if hasattr(data, "shape") and hasattr(model, "state_dict"):
            return self.for_arrays.alone(data, model)
        try:
            inputs, parameters = call_of(data, model)
            return model(inputs, **parameters)
        except Exception as error:
            # As in that container, the input is taken to be at fault.
            known = as_error(error)
            return Error(known.message, 400 if known.status == 500 else known.status)

    def encode(self, prediction: Any, accept: str) -> tuple[bytes, str]:
        if (chosen := choose(accept, [JSON, CSV, NPY])) != CSV:
            return (as_npy if chosen == NPY else as_json)(prediction), chosen
        rows = prediction if isinstance(prediction, list) else [prediction]
        if not rows or not all(isinstance(row, dict) for row in rows):
            raise Error(f"this answer is no table; ask for {JSON}", 406)
        writer = csv.DictWriter(buffer := io.StringIO(), rows[0])
        writer.writeheader()
        writer.writerows(rows)
        return buffer.getvalue().encode(), chosen


def task_of(architecture: str) -> str | None:
    from transformers.models.auto import modeling_auto

    # Most of these are named like classifiers of text.
    if architecture in modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES.values():
        return "audio-classification"
    return next((task for end, task in TASKS.items() if architecture.endswith(end)), None)


def call_of(data: Any, model: Any) -> pipeline_batches.Call:
    data = dict(data) if isinstance(data, dict) else {"inputs": data}
    parameters = data.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise Error("parameters must be an object")
    inputs = data.get("inputs", data)
    # A pipeline would take such a string for a path or a URL, and open it.
    if getattr(model, "image_processor", None) or getattr(model, "feature_extractor", None):
        are_images = getattr(model, "image_processor", None) is not None
        inputs = with_files(inputs, are_images)
        files = {name: parameters[name] for name in FILE_PARAMETERS if name in parameters}
        parameters = {**parameters, **with_files(files, are_images)}
    if (rate := sampling_rate(model)) and not shutil.which("ffmpeg"):
        is_list = isinstance(inputs, list)
        inputs = [read_wav(each, rate) for each in inputs] if is_list else read_wav(inputs, rate)
    return inputs, parameters


def open_image(file: bytes) -> Any:
    from PIL import Image, ImageOps

    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    except Exception as error:
        raise Error(f"the image cannot be decoded: {type(error).__name__}") from None


@contextlib.contextmanager
def missing_weights() -> Iterator[list[str]]:
    """The names of those that transformers makes up meanwhile. A pipeline does not tell them."""
    from transformers import PreTrainedModel

    missing: list[str] = []
    load = vars(PreTrainedModel)["from_pretrained"].__func__

    def record(kind: Any, *arguments: Any, **options: Any) -> Any:
        model, report = load(kind, *arguments, **options | {"output_loading_info": True})
        missing.extend(report["missing_keys"])
        return model

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(record)):
        yield missing


def sampling_rate(pipeline: Any) -> int | None:
    return getattr(getattr(pipeline, "feature_extractor", None), "sampling_rate", None)


def read_wav(file: Any, rate: int) -> Any:
    """Its samples at this rate, as transformers gets them from ffmpeg."""
    if not isinstance(file, bytes):
        return file
    import numpy
    from scipy import signal
    from scipy.io import wavfile

    try:
        own_rate, samples = wavfile.read(io.BytesIO(file))
    except Exception as error:
        raise Error(f"without ffmpeg, a recording must be a WAV file: {error}") from None
    if samples.dtype.kind in "iu":
        limits = numpy.iinfo(samples.dtype)
        half = (int(limits.max) - int(limits.min) + 1) / 2
        samples = (samples - (limits.min + half)) / half
    samples = samples.reshape(len(samples), -1).mean(1)
    return signal.resample_poly(samples, rate, own_rate).astype("float32")


def is_text(value: Any) -> bool:
    """A chat can stand where a text does, and may name files."""
    return all(map(is_text, value)) if isinstance(value, list) else not isinstance(value, dict)


def with_files(inputs: Any, are_images: bool) -> Any:
    """Each string that stands for a file must be its base64."""
    if isinstance(inputs, list):
        return [with_files(each, are_images) for each in inputs]
    if isinstance(inputs, dict):
        if list(inputs) == ["b64"]:
            return with_files(inputs["b64"], are_images)
        return {
            key: each if key in TEXT_KEYS and is_text(each) else with_files(each, are_images)
            for key, each in inputs.items()
        }
    if not isinstance(inputs, str):
        return inputs
    try:
        file = base64.b64decode("".join(inputs.rpartition(";base64,")[2].split()), validate=True)
    except ValueError:
        raise Error("a file is expected, as base64; berth opens no paths or URLs") from None
    return open_image(file) if are_images else file
