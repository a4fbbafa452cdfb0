"""Tools and reasoning in each family's own writing. Prompts and parses come from transformers."""

import copy
import json

import jsonschema
import openai
import pytest
from support import decoders, scripted
from support.server import answer, assert_refused
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where", "maxLength": 40},
        "days": {"type": "integer", "description": "How long", "minimum": 0, "maximum": 9},
        "units": {"type": "array", "items": {"enum": ["C", "F"]}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"weather": WEATHER, "clock": NOTHING}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Asks", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
CALLS = [("weather", {"city": "São <b>Paulo 😀", "days": 3, "units": ["C"]}), ("clock", {})]
QWEN3 = "Qwen-Qwen3-0.6B"
# With how many calls a turn may have, and whether it reasons.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": (2, False),
    QWEN3: (2, True),
    "Qwen3.5-4B": (2, True),
    "Qwen3-Coder": (2, False),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (2, False),
    "meta-llama-Llama-3.1-8B-Instruct": (1, False),
    "mistralai-Mistral-Nemo-Instruct-2407": (2, False),
    "mistralai-Ministral-3-14B-Reasoning-2512": (2, False),
    "Mistral-Small-3.2-24B-Instruct-2506": (2, False),
    "google-gemma-4-31B-it": (2, True),
    "ibm-granite-granite-4.0": (2, False),
    "openai-gpt-oss-120b": (1, True),
}


def asked(text):
    return [{"role": "user", "content": text}]


def calling(calls, thought=None, as_text=False):
    listed = [
        {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
        for name, arguments in calls
    ]
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": function}
        for index, function in enumerate(listed)
    ]
    reasoning = {"reasoning_content": thought, "thinking": thought} if thought else {}
    return {"role": "assistant", "content": "", "tool_calls": listed} | reasoning


def cue(words, text, **options):
    whole = scripted.prompt(words, asked(text), **{"tools": TOOLS} | options)
    return whole[whole.rindex(text) :]


def chat(server, text, **fields):
    """The reply's parts, which the stream must add up to."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    messages = asked(text) if isinstance(text, str) else text
    body = {"model": "model", "messages": messages, "seed": 1, "max_tokens": 600}
    body["extra_body"] = fields
    whole = client.chat.completions.create(**body)
    with client.chat.completions.stream(**body) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot

    def parts(completion):
        [choice] = completion.choices
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        found = {
            "reasoning": choice.message.model_extra.get("reasoning"),
            "content": choice.message.content,
            "calls": [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            "finish": choice.finish_reason,
        }
        assert choice.message.model_extra.get("reasoning_content") == found["reasoning"]
        return {key: value for key, value in found.items() if value}

    assert parts(whole) == parts(streamed)
    return parts(whole)


def assert_valid_calls(reply):
    assert reply["finish"] == "tool_calls" and "content" not in reply, reply
    for name, arguments in reply["calls"]:
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_model_that_writes_as_its_template_does(berth, tmp_path, name):
    words = scripted.tokenizer(scripted.template(name))
    count, thought = TEMPLATES[name][0], "Let me see.\nYes." if TEMPLATES[name][1] else None
    options = {"tools": TOOLS, "enable_thinking": True}
    turn = [*asked("Rain?"), calling(CALLS[:count], thought)]
    start = scripted.prompt(words, turn[:1], **options)
    written = scripted.prompt(words, turn, **options, add_generation_prompt=False)
    # Some templates move the tools once the user's message is not the last.
    written = written[written.rindex("Rain?") :].removeprefix(start[start.rindex("Rain?") :])
    scripts = {cue(words, "Rain?", **options): written}
    server = berth.serve(scripted.save(tmp_path / "m", words, scripts))

    wanted = {"calls": CALLS[:count], "finish": "tool_calls"}
    wanted |= {"reasoning": thought} if thought else {}
    assert chat(server, "Rain?", **options) == wanted
    single = chat(server, "Rain?", **options, parallel_tool_calls=False)
    assert single == wanted | {"calls": CALLS[:1]}

    # Left to itself, it writes nonsense.
    budget = {"thinking_token_budget": 5, "parallel_tool_calls": False}
    assert_valid_calls(chat(server, "Other", **options, **budget, tool_choice="required"))
    named = {"type": "function", "function": {"name": "weather"}}
    reply = chat(server, "Rain?", **options, tool_choice=named)
    assert_valid_calls(reply)
    assert [call[0] for call in reply["calls"]] == ["weather"]
    assert reply.get("reasoning") == thought
    only = chat(server, "Other", enable_thinking=True, **budget, guided_choice=[" a <think> ", "b"])
    assert only["content"] in (" a <think> ", "b") and only["finish"] == "stop"

    result = {"role": "tool", "tool_call_id": "abcdefgh0", "name": "weather", "content": "Dry"}
    history = [[*turn[:1], calling(CALLS[:1], thought, as_text), result] for as_text in (0, 1)]
    ids = words.encode(scripted.prompt(words, history[0], **options))
    body = {"temperature": 0, "max_tokens": 1, "logprobs": True} | options
    chatted = answer(server.post("/v1/chat/completions", json=body | {"messages": history[1]}))
    [plain] = decoders.complete(server, decoders.scored(ids, 1, echo=False))["choices"]
    assert chatted["usage"]["prompt_tokens"] == len(ids)
    [token] = chatted["choices"][0]["logprobs"]["content"]
    assert [token["logprob"]] == plain["logprobs"]["token_logprobs"]
    assert not server.warnings()


def of_transformers(model_type):
    [found] = [own for types, own in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types]
    return copy.deepcopy(found)


def own_template(tool_calls):
    fields = {"thinking": {"open": ["<<", "(("], "close": ">>"}, "content": {}}
    fields["tool_calls"] = {"repeats": True} | tool_calls
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


FLAT = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
PARSES = {
    "hermes": (
        of_transformers("qwen3"),
        '<think>\nHm\n</think>\n\nOne moment.\n<tool_call>\n{"name": "weather", "arguments": '
        '{"city": "7", "days": "2"}}\n</tool_call>',
    ),
    "xml": (
        of_transformers("qwen3_5"),
        "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n"
        '3.0\n</parameter>\n<parameter=units>\n["C"]\n</parameter>\n</function>\n</tool_call>',
    ),
    "lax": (
        of_transformers("gemma4") | {"start_anchor": "assistant\n"},
        '<|channel>thought\nHm<channel|><|tool_call>call:weather{city:<|"|>a, b: "c"\n<|"|>,'
        'days:1,units:[<|"|>F<|"|>]}<tool_call|>',
    ),
    "python": (
        own_template(
            {"open": "CALL", "close": "END", "content": "python-call-list", "repeats": False}
            | {"transform": EACH, "transform_each": True}
        ),
        """(( So >> Now CALL[weather(city='it\\'s "(x=True)"', days=2, more={'a': [None, True]}),"""
        " clock()]END",
    ),
    "lines": (
        own_template(
            {"open_pattern": r"@(?P<name>\w+)\n", "close": ";", "content": "kv-lines"}
            | {"transform": FLAT, "content_args": {"kv_sep": "="}}
        ),
        "@weather\ncity = a=b\ndays = 4;",
    ),
}


@pytest.mark.parametrize("name", PARSES)
def test_a_checkpoint_with_a_response_template(berth, tmp_path, name):
    template, text = PARSES[name]
    source = scripted.template("Qwen-Qwen2.5-7B-Instruct")
    words = scripted.tokenizer(source, response_template=template)
    server = berth.serve(scripted.save(tmp_path / "m", words, {cue(words, "Rain?"): text}))
    parsed = parse_response(text, template, prefix="", tools=TOOLS)
    wanted = {
        "reasoning": parsed.get("reasoning_content") or parsed.get("thinking"),
        "content": parsed.get("content"),
        "calls": [tuple(call["function"].values()) for call in parsed["tool_calls"]],
        "finish": "tool_calls",
    }
    assert chat(server, "Rain?", tools=TOOLS) == {key: own for key, own in wanted.items() if own}
    assert_valid_calls(chat(server, "Other", tools=TOOLS[1:], tool_choice="clock"))
    assert not server.warnings()


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SCRIPTS = {
    "Plain?": "  Just words, <tool or not. \n",
    "Broken?": 'Look: <tool_call>\n{"name": "weather", oops}\n</tool_call> done',
    "Nested?": hermes("weather", {"city": "</tool_call>", "days": 1}),
    "Wrong?": "First.\n" + hermes("weather", {"city": "A", "days": "many"}),
    "Think?": "<think>\nOne, two, three, four.\n</think>\n\nFive",
    "Json?": '<think>\nHm\n</think>\n\n{"city": "<think>", "days": 1}',
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    from conftest import Berth

    words = scripted.tokenizer(scripted.template(QWEN3))
    scripts = {cue(words, question): text for question, text in SCRIPTS.items()}
    with Berth(folder := tmp_path_factory.mktemp("qwen")) as runner:
        yield runner.serve(scripted.save(folder / "m", words, scripts))


def test_what_is_no_call_stays_text(qwen):
    for question in "Plain?", "Broken?":
        for tools in TOOLS, None:
            assert chat(qwen, question, tools=tools) == {
                "content": SCRIPTS[question],
                "finish": "stop",
            }
    assert chat(qwen, "Plain?", tools=STRICT)["content"] == SCRIPTS["Plain?"]
    assert chat(qwen, "Wrong?", tools=TOOLS, tool_choice="none")["content"] == SCRIPTS["Wrong?"]
    cut = chat(qwen, "Nested?", tools=TOOLS, max_tokens=9)
    assert cut == {"content": '<tool_call>\n{"name"', "finish": "length"}


def test_a_strict_call_fits_its_schema(qwen):
    assert chat(qwen, "Wrong?", tools=TOOLS)["calls"][0][1]["days"] == "many"
    reply = chat(qwen, "Wrong?", tools=STRICT, parallel_tool_calls=False)
    assert reply.pop("content") == "First."
    assert_valid_calls(reply)
    for fields in {"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}:
        wanted = [("weather", {"city": "</tool_call>", "days": 1})]
        assert chat(qwen, "Nested?", **fields)["calls"] == wanted


def test_only_an_allowed_tool_is_called(qwen):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    closing = scripted.tokenizer("").convert_tokens_to_ids("}")
    fields = {"logit_bias": {closing: 100}, "parallel_tool_calls": False}
    assert chat(qwen, "Nested?", tools=TOOLS, tool_choice=choice, **fields)["calls"] == CALLS[1:]


def test_calls_are_not_lost_in_a_table(berth, tmp_path):
    record = {"messages": asked("Hi"), "tools": TOOLS, "tool_choice": "clock"}
    (file := tmp_path / "a.jsonl").write_text(json.dumps(record))
    flags = ["--input", file, "--output", tmp_path / "out", "--output-format=csv"]
    job = berth.launch("transform", decoders.save(tmp_path / "m"), *flags)
    assert job.wait() == 1 and "cannot hold calls of tools" in job.output


def test_an_answer_is_a_call_or_has_the_format(qwen):
    fields = {"tools": STRICT, "guided_json": WEATHER}
    assert_valid_calls(chat(qwen, "Nested?", **fields))
    wanted = {"reasoning": "Hm", "content": '{"city": "<think>", "days": 1}', "finish": "stop"}
    assert chat(qwen, "Json?", **fields) == chat(qwen, "Json?", guided_json=WEATHER) == wanted


def test_reasoning_and_its_budget(qwen):
    whole = {"reasoning": "One, two, three, four.", "content": "Five", "finish": "stop"}
    assert chat(qwen, "Think?") == chat(qwen, "Think?", thinking_token_budget=99) == whole
    assert chat(qwen, "Think?", include_reasoning=False) == {"content": "Five", "finish": "stop"}
    assert chat(qwen, "Think?", thinking_token_budget=5, max_tokens=20)["reasoning"] == "One,"
    assert "reasoning" not in chat(qwen, "Think?", thinking_token_budget=0, max_tokens=20)
    for fields in {"enable_thinking": False}, {"reasoning_effort": "none"}:
        assert chat(qwen, "Think?", guided_regex="[a-c]{2}", **fields).keys() == {
            "content",
            "finish",
        }
    reply = answer(qwen.post("/v1/chat/completions", json={"messages": asked("Think?")}))
    thinking = len("\nOne, two, three, four.\n") + 2
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": thinking}
    # Other dialects have one text.
    parameters = {"max_new_tokens": 99}
    reply = answer(qwen.invoke({"inputs": asked("Think?"), "parameters": parameters}))
    assert reply["generated_text"] == SCRIPTS["Think?"]


def test_granite_and_a_template_for_tools_alone(berth, tmp_path):
    source = scripted.template("ibm-granite-granite-3.3-2B-Instruct")
    words = scripted.tokenizer(source)
    listed = [{"name": name, "arguments": arguments} for name, arguments in CALLS]
    scripts = {cue(words, "Rain?"): "<|tool_call|>" + json.dumps(listed)}
    words.chat_template = {"default": decoders.TEMPLATE, "tool_use": source}
    server = berth.serve(scripted.save(tmp_path / "m", words, scripts))
    for tools in TOOLS, STRICT:
        assert chat(server, "Rain?", tools=tools) == {"calls": CALLS, "finish": "tool_calls"}


def test_a_model_with_no_tools_of_its_own(llama):
    assert_valid_calls(chat(llama, "Hi", tools=TOOLS, tool_choice="weather", max_tokens=300))
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    unique = [*TOOLS, {"function": {"name": "sets", "parameters": unique}}]
    hosted = [{"type": "web_search"}]
    for fields, words in [
        ({"tools": TOOLS}, "tool_choice auto is not supported by this model's chat template"),
        ({"tools": TOOLS, "tool_choice": "other"}, "not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS * 2}, "two tools have the name"),
        ({"tools": unique, "tool_choice": "required"}, "sets"),
        ({"tools": hosted}, "hosts no tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0]: a name has"),
    ]:
        reply = llama.post("/v1/chat/completions", json={"messages": asked("Hi")} | fields)
        assert_refused(reply, 400, words)
