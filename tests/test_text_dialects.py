"""Each dialect's requests and replies for text, with its real client where there is one."""

import json

import numpy as np
import openai
import pytest
import transformers
import tritonclient.http as triton
from support import decoders, models
from support.decoders import generate, stream_events
from support.decoders import text_of as text
from support.server import answer, assert_refused

PROMPT, OTHER = "How is the weather", "The quick brown fox"
MESSAGES = [{"role": "system", "content": "It rains."}, {"role": "user", "content": PROMPT}]


def greedy(prompt, count, **options):
    return decoders.greedy(decoders.model(), prompt, count, **options)


def chat_ids():
    options = {"add_generation_prompt": True, "return_dict": False}
    return decoders.tokenizer().apply_chat_template(MESSAGES, **options)


@pytest.fixture
def client(llama):
    return openai.OpenAI(base_url=f"{llama.url}/v1", api_key="none", max_retries=0)


def test_lmi_answers_a_string_with_an_object_and_a_list_with_a_list(llama):
    assert answer(llama.invoke({"inputs": PROMPT})) == {"generated_text": greedy(PROMPT, 30)}
    assert answer(generate(llama, [PROMPT])) == [{"generated_text": greedy(PROMPT, 8)}]
    both = answer(generate(llama, [PROMPT, OTHER], return_full_text=True))
    assert both == [{"generated_text": each + greedy(each, 8)} for each in (PROMPT, OTHER)]
    assert text(llama.invoke(PROMPT, "text/plain")) == greedy(PROMPT, 30)
    assert text(llama.invoke({"inputs": PROMPT, "model": "anything"})) == greedy(PROMPT, 30)


def test_lmi_is_greedy_unless_asked(llama):
    assert text(generate(llama, temperature=5, do_sample=False)) == greedy(PROMPT, 8)
    assert text(generate(llama, temperature=0, do_sample=True)) == greedy(PROMPT, 8)
    assert text(generate(llama, temperature=5, seed=1)) != greedy(PROMPT, 8)


def test_lmi_details_and_stream(llama):
    details = answer(generate(llama, details=True, decoder_input_details=True))["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 8)
    prompt, tokens = decoders.tokenizer().encode(PROMPT), details["prefill"] + details["tokens"]
    assert [token["id"] for token in details["prefill"]] == prompt and details["inputs"] == PROMPT
    rows = decoders.logprobs(decoders.model(), prompt, [one["id"] for one in details["tokens"]])
    for token, row in zip(tokens[1:], rows, strict=True):
        assert token["log_prob"] == pytest.approx(row[token["id"]].item(), abs=1e-3)

    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}, "stream": True}
    for accept, media_type in ((None, "application/jsonlines"), ("text/event-stream",) * 2):
        reply = llama.invoke(body, accept=accept)
        *lines, last = stream_events(reply)
        assert reply.headers["Content-Type"].startswith(media_type)
        assert [set(line) for line in lines] == [{"token"}] * 7
        assert last["generated_text"] == greedy(PROMPT, 8)


def test_json_lines_get_a_line_each(llama):
    lines = "".join(json.dumps({"inputs": each}) + "\r\n" for each in (PROMPT, OTHER))
    for media_type in ("application/json", "application/jsonlines"):
        reply = llama.invoke(lines, media_type)
        texts = [json.loads(line)["generated_text"] for line in reply.content.split(b"\n")[:-1]]
        assert texts == [greedy(PROMPT, 30), greedy(OTHER, 30)]
    assert_refused(llama.invoke(lines + '{"inputs": ""}'), 400, "line 3", "empty")
    assert text(llama.invoke(json.dumps({"inputs": PROMPT}, indent=2))) == greedy(PROMPT, 30)


def test_the_hugging_face_containers_shapes(berth, tmp_path):
    folder = decoders.save(tmp_path / "m")
    decoders.edit_json(folder / "generation_config.json", repetition_penalty=1.5)
    server = berth.serve(folder, env={"HF_TASK": "text-generation"})
    assert server.events("huggingface format")
    pipeline = transformers.pipeline("text-generation", str(folder))
    for inputs, parameters in (
        (PROMPT, {"max_new_tokens": 40}),
        ([PROMPT, OTHER], {"max_new_tokens": 5, "return_full_text": False}),
        (MESSAGES, {"max_new_tokens": 5}),
    ):
        wanted = pipeline(inputs, do_sample=False, **parameters)
        assert answer(server.invoke({"inputs": inputs, "parameters": parameters})) == wanted
    assert "summarization" in berth.fails(folder, env={"HF_TASK": "summarization"})


def test_tgis_shapes(berth, tmp_path):
    from huggingface_hub import InferenceClient

    server = berth.serve(decoders.save(tmp_path / "m"), "--invocations-format=tgi")
    assert answer(generate(server)) == [{"generated_text": greedy(PROMPT, 8)}]
    client = InferenceClient(f"{server.url}/invocations")
    reply = client.text_generation(PROMPT, max_new_tokens=8, details=True)
    assert reply.generated_text == greedy(PROMPT, 8) and len(reply.details.tokens) == 8
    events = list(client.text_generation(PROMPT, max_new_tokens=8, details=True, stream=True))
    assert "".join(event.token.text for event in events) == events[-1].generated_text
    assert [event.index for event in events] == list(range(1, 9))
    assert events[0].details is None and events[-1].details.finish_reason == "length"


DJL = """# As it was written for DJL
engine={engine}
option.enable_lora=true
minWorkers=1
gpu.maxWorkers = 1
job_queue_size=10
log_request_metric=true
"""


@pytest.mark.parametrize("engine", ["Python", "PyTorch"])
def test_a_djl_folder_runs_as_it_is(berth, tmp_path, engine):
    adapted = decoders.save_adapter(decoders.save(tmp_path / "m") / "adapters/model_gen")
    (tmp_path / "m/serving.properties").write_text(DJL.format(engine=engine))
    server = berth.serve(tmp_path / "m")
    reply = generate(server, [PROMPT], 25, "model_gen")
    assert answer(reply) == [{"generated_text": decoders.greedy(adapted, PROMPT, 25)}]
    [warning] = server.warnings()
    assert warning["message"].endswith("gpu.maxWorkers, log_request_metric, minWorkers")
    assert server.delete("/adapters/model_gen").ok


def test_serving_properties_beat_djls_variables_and_yield_to_berths(berth, tmp_path):
    decoders.save_adapter(tmp_path / "m/adapters/a")
    keys = f"option.model_id={decoders.save(tmp_path / 'base')}\noption.max_model_len=100\n"
    keys += "option.predict_timeout=7\noption.tgi_compat=true\njob_queue_size=10\n"
    (tmp_path / "m/serving.properties").write_text(keys, newline="\r\n", encoding="utf-8-sig")
    env = {"OPTION_MAX_MODEL_LEN": "50", "OPTION_DTYPE": "bf16", "BERTH_MAX_QUEUE": "3"}
    report = " ".join(berth.check(tmp_path / "m", env=env | {"HF_MODEL_ID": "/gone"}).split())
    for fact in ("100 tokens", "in BF16", "tgi format", "max-queue 3", "timeout 7s", "adapters a"):
        assert fact in report
    for key in ("option.quantize=awq", "option.entryPoint=mine.py"):
        (tmp_path / "m/serving.properties").write_text(keys + key)
        assert key.split("=")[0] in berth.fails(tmp_path / "m")


def test_chat_on_invocations(llama):
    body = {"messages": MESSAGES, "max_tokens": 8, "temperature": 0}
    assert answer(llama.invoke(body))["choices"][0]["message"]["content"] == greedy(chat_ids(), 8)
    chunks = stream_events(llama.invoke(body | {"stream": True}))
    assert "".join(one["choices"][0]["delta"]["content"] for one in chunks) == greedy(chat_ids(), 8)
    events = stream_events(llama.invoke(body | {"stream": True}, accept="text/event-stream"))
    assert len(events) == len(chunks) + 1 and events[-1] == "[DONE]"


def test_openai_chat(client):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "It rains."}]}, MESSAGES[1]]
    ask = {"model": "model", "messages": parts, "temperature": 0, "max_completion_tokens": 8}
    reply = client.chat.completions.create(**ask, logprobs=True, top_logprobs=3, tools=[])
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (greedy(chat_ids(), 8), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(chat_ids()), 8)
    best = decoders.logprobs(decoders.model(), chat_ids(), [0])[-1].topk(3).values.tolist()
    first = choice.logprobs.content[0]
    assert [rival.logprob for rival in first.top_logprobs] == pytest.approx(best, abs=1e-3)

    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**ask, n=2, stream=True, **usage)
    for index in range(2):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
    assert last.choices == [] and last.usage.total_tokens == len(chat_ids()) + 16


def test_openai_completions(client, llama):
    ask = {"model": "model", "temperature": 0}
    reply = client.completions.create(**ask, prompt=[PROMPT, OTHER], n=2, echo=True)
    wanted = [each + greedy(each, 16) for each in (PROMPT, PROMPT, OTHER, OTHER)]
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(wanted))
    chunks = list(client.completions.create(**ask, prompt=PROMPT, stream=True, logprobs=1))
    assert "".join(chunk.choices[0].text for chunk in chunks) == greedy(PROMPT, 16)
    assert [len(chunk.choices[0].logprobs.tokens) for chunk in chunks] == [1] * 16
    sampled = client.completions.create(model="model", prompt=PROMPT, n=4, seed=1)
    assert len({choice.text for choice in sampled.choices}) == 4
    assert [model.id for model in client.models.list()] == ["model"]
    assert answer(llama.get("/openai/v1/models"))["models"] == ["model"]


def test_openai_errors(client):
    create = client.chat.completions.create
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        create(model="gpt-4", messages=MESSAGES)
    tools = [{"type": "function", "function": {"name": "f"}}]
    for name, value in (("tools", tools), ("response_format", {"type": "xml"})):
        with pytest.raises(openai.BadRequestError, match=name) as caught:
            create(model="model", messages=MESSAGES, stream=True, **{name: value})
        assert caught.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="unknown role"):
        create(model="model", messages=[{"role": "pirate", "content": "Arr"}])


def test_v2_generate(llama):
    body = {"id": "7", "text_input": PROMPT, "parameters": {"details": True}}
    reply = answer(llama.post("/v2/models/model/generate", json=body))
    assert (reply["id"], reply["model_name"]) == ("7", "model")
    assert reply["text_output"] == greedy(PROMPT, 20) and len(reply["details"]["logprobs"]) == 20
    body = {"text_input": PROMPT, "max_tokens": 5}
    events = stream_events(llama.post("/v2/models/model/generate_stream", json=body))
    assert "".join(event["text_output"] for event in events) == greedy(PROMPT, 5)
    assert_refused(llama.post("/v2/models/model/generate_stream", json={}), 400, "text_input")


@pytest.mark.parametrize("binary", [False, True])
def test_v2_infer_with_tritonclient(llama, binary):
    client = triton.InferenceServerClient(llama.address)
    assert client.get_model_metadata("model")["inputs"][0]["datatype"] == "BYTES"
    prompts = triton.InferInput("text_input", [2], "BYTES")
    prompts.set_data_from_numpy(np.array([PROMPT, "café"], dtype=object), binary_data=binary)
    outputs = [triton.InferRequestedOutput("text_output", binary_data=binary)]
    result = client.infer("model", [prompts], outputs=outputs, parameters={"max_tokens": 6})
    texts = [each.decode() if binary else each for each in result.as_numpy("text_output")]
    assert texts == [greedy(PROMPT, 6), greedy("café", 6)]
    assert_refused(llama.infer({"x": np.ones(2)}), 400, "BYTES")


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ({}, "inputs"),
        ({"inputs": ""}, "empty"),
        ({"inputs": []}, "empty"),
        ({"inputs": [PROMPT, ""]}, "prompt 1"),
        ({"inputs": [[1, 2]]}, "string"),
        ({"inputs": "a", "parameters": []}, "parameters"),
        ({"inputs": "a", "parameters": {"max_new_tokens": 0}}, "max_new_tokens"),
        ({"inputs": "a", "parameters": {"max_new_tokens": "9"}}, "max_new_tokens"),
        ({"inputs": "a", "parameters": {"temperature": -1}}, "temperature"),
        ({"inputs": "a", "parameters": {"top_p": 1.5}}, "top_p"),
        ({"inputs": "a", "parameters": {"num_beams": 33}}, "num_beams"),
        ({"inputs": "a", "parameters": {"grammar": {"type": "json"}}}, "grammar"),
        ({"inputs": "a", "parameters": {"max_length": 2}}, "max_length"),
        ({"inputs": ["a"] * 100, "parameters": {"n": 100}}, "4096"),
        ({"inputs": "a" * 2_000_000, "parameters": {"n": 100, "truncate": 1}}, "times n"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"eos_token": "x"}}, "eos_token"),
        ({"prompt": [5, 384]}, "384"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": "a", "logit_bias": {"9999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "content"),
        ({"messages": MESSAGES, "lora_path": "a"}, "lora_path"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "not text"),
    ],
)
def test_bad_requests_name_their_cause(llama, body, word):
    reply = llama.invoke(body)
    assert_refused(reply, 400, word)
    assert reply.json()["error"] == reply.json()["message"]


def test_media_types_and_unknown_parameters(llama):
    assert_refused(llama.invoke("a", "application/x-npy"), 415, "application/json")
    assert_refused(llama.invoke({"inputs": "a"}, accept="text/csv"), 406, "application/json")
    assert generate(llama, max_new_tokenz=3).ok and generate(llama, max_new_tokenz=3).ok
    assert ["max_new_tokenz" in event["parameter"] for event in llama.warnings("know")] == [True]


def test_text_and_tensor_models_side_by_side(berth, tmp_path):
    decoders.save(tmp_path / "m/writer")
    models.save("id", tmp_path / "m/numbers")
    adapted = decoders.save_adapter(tmp_path / "a")
    server = berth.serve(tmp_path / "m", f"--adapter=a={tmp_path}/a")
    assert answer(server.post("/predictions/numbers", json=[[1]])) == [[1]]
    reply = server.post("/v1/completions", json={"model": "a", "prompt": PROMPT, "temperature": 0})
    assert answer(reply)["choices"][0]["text"] == decoders.greedy(adapted, PROMPT, 16)
    reply = server.post("/v1/completions", json={"model": "numbers", "prompt": PROMPT})
    assert_refused(reply, 400, "takes tensors")


def test_tokens_that_hold_part_of_a_character(client):
    ask = {"model": "model", "prompt": "the🦊a", "echo": True, "logprobs": 20, "max_tokens": 1}
    logprobs = client.completions.create(**ask).choices[0].logprobs
    assert logprobs.tokens[2:7] == [*(f"bytes:\\x{byte:x}" for byte in "🦊".encode()), "a"]
    assert logprobs.text_offset[:8] == [0, 0, 3, 4, 4, 4, 4, 5]
    assert all(len(rivals) >= 19 for rivals in logprobs.top_logprobs[1:])


def test_other_servers_ways_of_asking(berth, tmp_path):
    wanted = decoders.greedy(decoders.save_adapter(tmp_path / "a"), PROMPT, 5)
    env = {"LORA_ADAPTERS": f"x={tmp_path}/a", "BERTH_PARAMETERS": '{"max_new_tokens": 9}'}
    server = berth.serve(decoders.save(tmp_path / "m"), env=env)
    body = {"inputs": PROMPT, "parameters": {"adapter_id": "x", "max_new_tokens": 5}}
    assert text(server.invoke(body, "text/plain;charset=UTF-8")) == wanted
    body = {"text_input": PROMPT, "sampling_parameters": '{"lora_name": "x", "max_tokens": 5}'}
    assert answer(server.post("/v2/models/model/generate", json=body))["text_output"] == wanted
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "data": [PROMPT]}
    reply = server.infer([tensor | {"parameters": {"adapter": "x", "max_tokens": 5}}])
    assert answer(reply)["outputs"][0]["data"] == [wanted]
    outputs = [{"name": "text_output", "parameters": {"shared_memory_region": "a"}}]
    reply = server.post("/v2/models/model/infer", json={"inputs": [tensor], "outputs": outputs})
    assert_refused(reply, 400, "shared_memory_region")
