"""DJL's formatters, and the overrides of AWS's hosting standards, around native generation."""

import functools
import json

import openai
import pytest
from conftest import Berth
from support import decoders, encoders, wire
from support.decoders import generate, greedy, stream_events, text_of
from support.handlers import PYTHON, write
from support.server import Process, answer, assert_refused, together, wait_until

PROMPT = "How is the weather"
CHAT = [{"role": "user", "content": "Hi"}]
ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
FORMATTERS = """
    import os
    from djl_python.input_parser import input_formatter
    from djl_python.output_formatter import output_formatter

    @input_formatter
    def before(payload, tokenizer=None, **_):
        if "forbidden" in str(payload):
            raise ValueError("this is not allowed")
        if "crash" in payload:
            os._exit(3)
        while "hang" in payload:
            pass
        if "question" in payload:
            payload["inputs"] = payload.pop("question")
        return payload

    @output_formatter
    def after(output):
        if isinstance(output, str):
            return output.replace("<", "(")
        for choice in output.choices:
            if hasattr(choice, "text"):
                choice.text = choice.text.replace("<", "(")
            else:
                choice.message.content = choice.message.content.replace("<", "(")
        return output
"""
OWN_REPLY = """
    from djl_python.output_formatter import output_formatter

    @output_formatter
    def after(output):
        return {"own": output.choices[0].text, "tokens": output.usage.completion_tokens}
"""


def formatted(prompt=PROMPT, model=None):
    return greedy(model or decoders.model(), prompt, 8).replace("<", "(")


def serve(berth, files, *flags, kind="llama", env=None):
    folder = write(decoders.save(berth.folder / "model", kind), files)
    return berth.serve(folder, *flags, env=PYTHON | (env or {}))


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    with Berth(folder := tmp_path_factory.mktemp("hooks")) as runner:
        plain = decoders.save_adapter(folder / "model/adapters/plain")
        own = decoders.save_adapter(folder / "model/adapters/own", seed=2)
        server = serve(runner, {"model.py": FORMATTERS, "adapters/own/model.py": OWN_REPLY})
        server.adapted = {"plain": plain, "own": own}
        yield server


def test_formatters_run_on_invocations(hooked):
    body = {"question": PROMPT, "parameters": {"max_new_tokens": 8}}
    assert "(" in formatted() and answer(hooked.invoke(body)) == {"generated_text": formatted()}
    lines = stream_events(hooked.invoke(body | {"stream": True}))
    assert (
        "".join(line["token"]["text"] for line in lines)
        == lines[-1]["generated_text"]
        == formatted()
    )
    assert_refused(generate(hooked, "forbidden"), 424, "input formatter", "not allowed")
    assert_refused(generate(hooked, count=9999), 400, "--max-model-len")
    assert_refused(generate(hooked, count=9999, stream=True), 400, "--max-model-len")


def test_formatters_run_on_openais_routes(hooked):
    client = openai.OpenAI(base_url=f"{hooked.url}/v1", api_key="none", max_retries=0)
    chat = functools.partial(
        client.chat.completions.create, model="model", max_tokens=8, temperature=0
    )
    wanted = formatted(
        decoders.tokenizer().apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    )
    assert chat(messages=CHAT).choices[0].message.content == wanted
    assert (
        "".join(chunk.choices[0].delta.content for chunk in chat(messages=CHAT, stream=True))
        == wanted
    )
    with pytest.raises(openai.APIStatusError, match="not allowed"):
        client.completions.create(model="model", prompt="forbidden")


def test_no_route_goes_round_them(hooked):
    text = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["forbidden"]}
    for path, body in [
        ("/v2/models/model/generate", {"text_input": "forbidden"}),
        ("/v2/models/model/infer", {"inputs": [text]}),
        ("/v1/models/model:predict", {"instances": ["forbidden"]}),
        ("/invocations", {"inputs": ["a", "b"], "adapters": ["plain", "own"]}),
    ]:
        assert_refused(hooked.post(path, json=body), 400, "hooks")


def test_an_adapter_has_its_own_or_its_models(hooked):
    assert text_of(generate(hooked, adapter="plain")) == formatted(model=hooked.adapted["plain"])
    body = {"question": PROMPT, "parameters": {"max_new_tokens": 8}}
    wanted = {"own": greedy(hooked.adapted["own"], PROMPT, 8), "tokens": 8}
    assert answer(hooked.invoke(body, headers={ADAPTER_HEADER: "own"})) == wanted
    assert answer(hooked.invoke(body | {"adapters": "own"})) == wanted
    completion = {"model": "own", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    assert answer(hooked.post("/v1/completions", json=completion)) == wanted


def test_answers_are_batched_and_never_crossed(hooked):
    prompts = decoders.STORY.split()
    replies = together([functools.partial(generate, hooked, prompt) for prompt in prompts])
    assert list(map(text_of, replies)) == list(map(formatted, prompts))


def test_a_batch_job_runs_them(berth, tmp_path):
    folder = write(decoders.save(tmp_path / "model"), {"model.py": FORMATTERS})
    records = [
        {"question": text, "parameters": {"max_new_tokens": 8}} for text in (PROMPT, "The dog")
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    paths = [f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/out"]
    job = Process(["transform", folder, *paths], PYTHON, berth.cache)
    assert job.wait() == 0, job.output
    lines = (tmp_path / "out/in.jsonl.out").read_text().split("\n")[:-1]
    assert [json.loads(line)["generated_text"] for line in lines] == [
        formatted(),
        formatted("The dog"),
    ]


def test_a_lost_worker_is_replaced(berth):
    server = serve(berth, {"model.py": FORMATTERS}, "--worker-timeout=2s")
    assert_refused(server.invoke({"crash": 1}), 500, "exit status 3")
    assert text_of(generate(server)) == formatted()
    assert_refused(server.invoke({"hang": 1}), 504, "--worker-timeout")
    assert text_of(generate(server)) == formatted()


def test_generation_ends_when_the_caller_leaves(berth):
    server = serve(berth, {"model.py": FORMATTERS}, kind="slow")
    for stream in False, True:
        body = {"prompt": PROMPT, "max_tokens": 16000, "ignore_eos": True, "stream": stream}
        with wire.invoke(server, json.dumps(body).encode()):
            wait_until(lambda: server.metric("running_sequences") == 1)
        wait_until(lambda: server.metric("running_sequences") == 0)
    assert server.metric("generated_tokens_total") < 8000


def test_the_formatters_of_a_rolling_batch(berth):
    script = """
        import json
        from djl_python.encode_decode import decode
        from djl_python.input_parser import input_formatter
        from djl_python.output_formatter import TextGenerationOutput, output_formatter
        from djl_python.request_io import TextInput

        @input_formatter
        def before(item, **given):
            body = decode(item, item.get_property("Content-Type"))
            request = TextInput()
            request.input_text = given["tokenizer"].decode(body["ids"])
            request.parameters, request.tag = {"max_new_tokens": 8}, body["tag"]
            return request

        @output_formatter
        def after(output: TextGenerationOutput):
            sequence = output.sequences[output.best_sequence_index]
            token, is_first, is_last = sequence.get_next_token()
            return json.dumps([token.text, output.input.tag, is_first, is_last]) + "\\n"
    """
    ids = decoders.tokenizer().encode(PROMPT, add_special_tokens=False)
    reply = serve(berth, {"model.py": script}).invoke({"ids": ids, "tag": "t"})
    texts, *rest = zip(*map(json.loads, reply.text.splitlines()), strict=True)
    assert "".join(texts) == greedy(decoders.model(), PROMPT, 8)
    assert rest == [("t",) * 8, (True,) + (False,) * 7, (False,) * 7 + (True,)]


def test_an_adapters_code_must_be_trusted_if_anyone_can_store_it(berth, tmp_path):
    adapted = decoders.save_adapter(tmp_path / "store/own")
    write(tmp_path / "store/own", {"model.py": OWN_REPLY})
    source = f"--adapters={tmp_path}/store"
    assert_refused(generate(serve(berth, {}, source), adapter="own"), 500, "--trust-remote-code")
    # The folder is among the allowed sources, and is named another way.
    flags = [f"--adapters={tmp_path}/store/../store", f"--allow-source={tmp_path}"]
    body = {"name": "new", "src": f"{tmp_path}/store/own"}
    reply = serve(berth, {}, *flags, "--enable-management").post("/adapters", json=body)
    assert_refused(reply, 400, "--trust-remote-code")
    server = serve(berth, {}, source, "--trust-remote-code")
    assert answer(generate(server, adapter="own"))["own"] == greedy(adapted, PROMPT, 8)
    assert text_of(generate(server)) == greedy(decoders.model(), PROMPT, 8)


def test_the_standards_handlers(berth):
    script = """
        import model_hosting_container_standards.sagemaker as standards
        from fastapi import Request
        from vllm import SamplingParams

        @standards.custom_ping_handler
        async def ping(request: Request):
            await request.app.state.engine_client.check_health()
            return {"own": "ping"}

        async def custom_sagemaker_invocation_handler(request: Request):
            text, engine = (await request.json())["text"], request.app.state.engine_client
            parameters = SamplingParams(temperature=0, max_tokens=8)
            async for result in engine.generate(text, parameters, "id"):
                pass
            return {"text": result.outputs[0].text, "prompt": result.prompt_token_ids}
    """
    server = serve(berth, {"model.py": script})
    assert answer(server.get("/ping")) == {"own": "ping"}
    wanted = {
        "text": greedy(decoders.model(), PROMPT, 8),
        "prompt": decoders.tokenizer().encode(PROMPT),
    }
    assert answer(server.invoke({"text": PROMPT})) == wanted
    assert_refused(server.invoke({}), 500, "KeyError")


def test_the_standards_pre_and_post_processing(berth):
    script = """
        import json

        async def before(request):
            body = await request.json()
            request._body = json.dumps(body | {"prompt": body["prompt"] + " weather"}).encode()
            return request

        async def after(response):
            response.headers["x-checked"] = "yes"
            return response
    """
    env = {"CUSTOM_PRE_PROCESS": "guard.py:before", "CUSTOM_POST_PROCESS": "guard.py:after"}
    server, wanted = (
        serve(berth, {"guard.py": script}, env=env),
        greedy(decoders.model(), PROMPT, 8),
    )
    body = {"prompt": "How is the", "max_tokens": 8, "temperature": 0}
    for path in "/invocations", "/v1/completions":
        reply = server.post(path, json=body)
        assert (answer(reply)["choices"][0]["text"], reply.headers["x-checked"]) == (wanted, "yes")
    *events, end = stream_events(server.post("/v1/completions", json=body | {"stream": True}))
    assert ("".join(event["choices"][0]["text"] for event in events), end) == (wanted, "[DONE]")
    assert server.get("/ping").ok and not server.warnings()
    env["CUSTOM_PRE_PROCESS"] = "guard.py:mistyped"
    assert "mistyped" in berth.fails(berth.folder / "model", env=PYTHON | env)


def test_hooks_that_cannot_run_fail_the_start(berth, tmp_path):
    folder = write(decoders.save(tmp_path / "model"), {"model.py": FORMATTERS})
    assert "berth-python" in berth.fails(folder, env={"BERTH_PYTHON": "no-python"})
    write(folder, {"model.py": "def output_formatter(text): return text"})
    assert "@output_formatter" in berth.fails(folder, env=PYTHON)
    classifier = encoders.save(tmp_path / "classifier", encoders.model())
    assert "CUSTOM_PRE_PROCESS" in berth.fails(classifier, env={"CUSTOM_PRE_PROCESS": "a.py:b"})
    assert "model.py" in berth.fails(write(classifier, {"model.py": FORMATTERS}), env=PYTHON)


def test_sagemakers_functions_in_model_py_run(berth):
    script = """
        def model_fn(folder): return "loaded"
        def transform_fn(model, body, content_type, accept): return {"model": model}
    """
    assert answer(serve(berth, {"model.py": script}).invoke({})) == {"model": "loaded"}


def test_each_line_is_a_request_of_its_own(hooked):
    line = json.dumps({"question": PROMPT, "parameters": {"max_new_tokens": 8}}) + "\n"
    lines = stream_events(hooked.invoke(line * 2, "application/jsonlines"))
    assert lines == [{"generated_text": formatted()}] * 2


def test_details_do_not_give_away_what_a_formatter_has_changed(hooked):
    for stream in False, True:
        reply = generate(hooked, details=True, top_n_tokens=1, stream=stream)
        assert reply.ok and "(" in reply.text and "<" not in reply.text


def test_both_kinds_in_one_script_and_those_that_cannot_run(berth):
    script = """
        from djl_python.output_formatter import output_formatter
        from model_hosting_container_standards.common.fastapi import middleware

        @middleware.custom_middleware("pre_post_process")
        async def around(request, call_next):
            return await call_next(request)

        @middleware.input_formatter
        async def hidden(request): ...

        # It never reads output.sequences.
        @output_formatter
        def first(output): return {"text": output.choices[0].text}

        @output_formatter
        def second(output): ...
    """
    server = serve(berth, {"model.py": script})
    assert answer(generate(server)) == {"text": greedy(decoders.model(), PROMPT, 8)}
    wait_until(lambda: len(server.warnings("does not run")) == 2)
    assert "model.py" in berth.check(berth.folder / "model", env=PYTHON)


def test_a_platform_cannot_run_code_from_just_any_folder(berth, tmp_path):
    for name in "allowed", "other":
        decoders.save_adapter(write(tmp_path / name, {"model.py": OWN_REPLY}))
    server = serve(
        berth, {}, f"--allow-source={tmp_path}/allowed", env={"OPTION_ENABLE_LORA": "true"}
    )
    reply = server.post("/adapters", json={"name": "a", "src": f"{tmp_path}/other"})
    assert_refused(reply, 400, "--trust-remote-code")
    assert server.post("/adapters", json={"name": "a", "src": f"{tmp_path}/allowed"}).ok
    assert answer(generate(server, adapter="a"))["tokens"] == 8
