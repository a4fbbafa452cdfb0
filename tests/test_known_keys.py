"""Each key that the installed libraries define is honoured, harmless or refused. A new one fails
here until berth has placed it."""

import dataclasses
import inspect
import json
import re

import huggingface_hub
import openai.types
import peft
import pytest
import transformers
from huggingface_hub.inference._generated import types as hub_types
from sentence_transformers.sentence_transformer import modules
from support import decoders, encoders
from support.decoders import edit_json
from support.handlers import write
from support.server import assert_refused

UNKNOWN = "does not know"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def fields_of(kind):
    return [field.name for field in dataclasses.fields(kind)]


def arguments_of(function):
    usual = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind == usual and each.name != "self"]


def add_keys(path, keys):
    """Each gets a value that switches nothing on, unless the file has one."""
    path.write_text(json.dumps(dict.fromkeys(keys, None) | json.loads(path.read_text())))


def test_request_fields(berth, tmp_path):
    server = berth.serve(decoders.save(tmp_path / "model"))
    chat = openai.types.chat.completion_create_params.CompletionCreateParamsStreaming
    completion = openai.types.completion_create_params.CompletionCreateParamsStreaming
    stream = openai.types.chat.ChatCompletionStreamOptionsParam
    pipeline = transformers.TextGenerationPipeline._sanitize_parameters
    generation = [key for key in transformers.GenerationConfig().to_dict() if key[0] != "_"]
    parameters = [*fields_of(hub_types.TextGenerationInputGenerateParameters), *generation]
    in_chat = [
        *chat.__annotations__,
        *stream.__annotations__,
        *fields_of(huggingface_hub.ChatCompletionInput),
    ]
    for body, keys in [
        (CHAT, in_chat),
        ({"prompt": "Hi"}, completion.__annotations__),
        ({"inputs": "Hi"}, parameters),
        ({"inputs": CHAT["messages"]}, arguments_of(pipeline)),
    ]:
        for key in keys:
            assert server.invoke({key: 1} | body).status_code in (200, 400)
    assert server.invoke(CHAT | {"mistyped": 1}).ok and server.invoke(CHAT | {"mistyped": 2}).ok
    server.wait_for_log(UNKNOWN)
    assert [event["parameter"] for event in server.warnings(UNKNOWN)] == ['"mistyped"']


@pytest.mark.parametrize(
    "field",
    [
        {"prompt_logprobs": 0},
        {"web_search_options": {}},
        {"sequence_bias": [[[5], 1.0]]},
        {"echo": True},
        {"top_h": 0.4},
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(llama, field):
    assert_refused(llama.post("/v1/chat/completions", json=CHAT | field), 400, *field)


def test_a_decoders_files(berth, tmp_path):
    folder = decoders.save(tmp_path / "model")
    decoders.save_adapter(folder / "adapters/a")
    add_keys(folder / "generation_config.json", transformers.GenerationConfig().to_dict())
    add_keys(folder / "adapters/a/adapter_config.json", fields_of(peft.LoraConfig))
    classes = ["Bert", "DistilBert", "Gemma", "GPT2", "Llama", "Qwen2", "Roberta", "XLMRoberta"]
    keys = [
        key
        for name in classes
        for key in arguments_of(getattr(transformers, f"{name}Tokenizer").__init__)
    ]
    source = inspect.getsource(transformers.PreTrainedTokenizerBase.__init__)
    add_keys(
        folder / "tokenizer_config.json",
        keys + re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source),
    )
    assert not berth.serve(folder).warnings()

    files = ["generation_config.json", "tokenizer_config.json", "adapters/a/adapter_config.json"]
    for name in files:
        edit_json(folder / name, mistyped=1)
    warnings = [event["message"] for event in berth.serve(folder).warnings("mistyped")]
    assert [sum(name in warning for warning in warnings) for name in files] == [1, 1, 1]


def test_sentence_transformers_files(berth, tmp_path):
    from sentence_transformers import SentenceTransformer

    encoder = modules.Transformer(
        str(encoders.save(tmp_path / "base", encoders.model(task="feature-extraction")))
    )
    chain = [encoder, modules.Pooling(32), modules.Dense(32, 8)]
    SentenceTransformer(modules=chain, device="cpu").save(
        str(folder := tmp_path / "model"), create_model_card=False
    )
    files = ["sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/config.json"]
    for name, module in zip(files, chain, strict=True):
        add_keys(folder / name, module.config_keys)
    assert not berth.serve(folder).warnings()
    edit_json(folder / files[0], processing_kwargs={"text": {"add_special_tokens": False}})
    assert "processing_kwargs" in berth.fails(folder)


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "SM_VLLM_API_KEY"])
def test_vllms_key_guards(berth, variable):
    server = berth.model("Identity", env={variable: "secret"})
    assert server.invoke([[1]]).status_code == 401
    assert server.invoke([[1]], headers={"Authorization": "Bearer secret"}).ok
    assert "secret" not in server.output and not server.warnings(variable)


def test_other_servers_variables_are_reported(berth):
    reported = ["API_KEY", "POOLING", "DEFAULT_PROMPT", "VLLM_NEW", "TS_NEW", "SAGEMAKER_NEW"]
    quiet = ["SAGEMAKER_REGION", "VLLM_SERVICE_HOST", "EDITOR"]
    server = berth.model("Identity", env=dict.fromkeys(reported + quiet, "secret"))
    assert sorted(event["message"].split()[0] for event in server.warnings("no effect")) == sorted(
        reported
    )
    assert "secret" not in server.output


def test_a_script_that_is_not_run_is_reported(berth, tmp_path):
    folder = write(
        decoders.save(tmp_path / "model"), dict.fromkeys(["guard.py", "train.py"], "x = 1")
    )
    [warning] = berth.serve(folder).warnings()
    assert "guard.py" in warning["message"] and "train.py" not in warning["message"]
