"""The clients that agents are written with, as their own quick starts use them."""

import json
import os
import re
from typing import Literal

import agents
import anthropic
import instructor
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from support import scripted
from support.server import assert_refused

agents.set_tracing_disabled(True)

KEY = "secret"
QUESTION = "What is the weather in Paris?"
ASKED = [{"role": "user", "content": QUESTION}]
ANSWER = "It is sunny."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Review(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    mood: Literal["good", "bad"]
    stars: int = pydantic.Field(ge=1, le=5)


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It calls get_weather, thinking first if it may, and then answers."""
    from conftest import Berth

    words = scripted.tokenizer(scripted.template("Qwen-Qwen3-0.6B"))
    call = json.dumps({"name": "get_weather", "arguments": {"city": "Paris"}})
    opening, no_thought = "<|im_end|>\n<|im_start|>assistant\n", "<think>\n\n</think>\n\n"
    scripts = {}
    for cue, text in [
        (QUESTION, f"<tool_call>\n{call}\n</tool_call>"),
        ("Sunny in Paris\n</tool_response>", ANSWER),
    ]:
        scripts[cue + opening] = f"<think>\nHm\n</think>\n\n{text}"
        scripts[cue + opening + no_thought] = text
    scripts[f"Rate it{opening}"] = "x"
    with Berth(folder := tmp_path_factory.mktemp("agents")) as runner:
        yield runner.serve(scripted.save(folder / "m", words, scripts), f"--api-key={KEY}")


def options(server):
    return {"base_url": f"{server.url}/v1", "api_key": KEY, "max_retries": 0}


def test_openai_parses_and_instructor_extracts(server):
    client = openai.OpenAI(**options(server))
    asked = {"model": "model", "messages": [{"role": "user", "content": "Rate it"}]}
    [choice] = client.chat.completions.parse(**asked, response_format=Review).choices
    assert isinstance(choice.message.parsed, Review)
    response = client.responses.parse(model="model", input="Rate it", text_format=Review)
    assert isinstance(response.output_parsed, Review)
    extractor = instructor.from_openai(client).chat.completions
    assert isinstance(extractor.create(**asked, response_model=Review, max_retries=0), Review)


@pytest.mark.parametrize("uses_responses", [False, True])
def test_langchain(server, uses_responses):
    model = ChatOpenAI(model="model", use_responses_api=uses_responses, **options(server))
    with_tools = model.bind_tools([get_weather])
    first, *chunks = with_tools.stream(ASKED)
    [call] = (reply := sum(chunks, first)).tool_calls
    result = {"role": "tool", "tool_call_id": call["id"], "content": get_weather(**call["args"])}
    assert with_tools.invoke([*ASKED, reply, result]).text == ANSWER
    for method in "json_schema", "function_calling":
        assert isinstance(
            model.with_structured_output(Review, method=method).invoke("Rate it"), Review
        )


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai(server, kind):
    def model():
        provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(**options(server)))
        return kind("model", provider=provider)

    assert pydantic_ai.Agent(model(), tools=[get_weather]).run_sync(QUESTION).output == ANSWER
    settings = {"parallel_tool_calls": False}
    agent = pydantic_ai.Agent(model(), output_type=Review, model_settings=settings)
    assert isinstance(agent.run_sync("Rate it").output, Review)


def run_agent(server, question, **settings):
    model = agents.OpenAIResponsesModel("model", openai.AsyncOpenAI(**options(server)))
    agent = agents.Agent(name="Assistant", model=model, **settings)
    return agents.Runner.run_sync(agent, question)


def test_the_agents_sdk(server):
    tools = [agents.function_tool(get_weather)]
    assert run_agent(server, QUESTION, instructions="Help.", tools=tools).final_output == ANSWER
    assert isinstance(run_agent(server, "Rate it", output_type=Review).final_output, Review)


def test_a_response_whole_and_streamed(server):
    client = openai.OpenAI(**options(server))
    tools = [{"type": "function", "name": "get_weather", "parameters": CITY}]
    asked = {"model": "model", "input": ASKED, "tools": tools}

    def both(asked):
        whole = client.responses.create(**asked)
        with client.responses.stream(**asked) as stream:
            events = list(stream)
        texts = "".join(event.delta for event in events if event.type.endswith(".delta"))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].response.output_text == whole.output_text
        return whole, texts

    first, texts = both(asked)
    thought, call = first.output
    assert (thought.content[0].text, call.name) == ("Hm", "get_weather")
    assert texts == "Hm" + call.arguments and json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny in Paris"}
    second, texts = both(asked | {"input": [*ASKED, *first.output, result]})
    assert (second.output_text, second.status, texts) == (ANSWER, "completed", "Hm" + ANSWER)
    cut, _ = both(asked | {"max_output_tokens": 3})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    lengths = [
        client.responses.create(model="model", max_output_tokens=1, **fields).usage.input_tokens
        for fields in (
            {"instructions": "A\nB", "input": ASKED},
            {"instructions": "A", "input": [{"role": "developer", "content": "B"}, *ASKED]},
        )
    ]
    assert lengths[0] == lengths[1]

    headers = {"Authorization": f"Bearer {KEY}"}
    checker = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for body in asked, asked | {"tool_choice": "none"}:
        reply = server.post("/v1/responses", json=body | {"stream": True}, headers=headers)
        for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", reply.text):
            assert checker.validate_json(data).type == name
        assert name == "response.completed"
    for fields, words in [
        ({"previous_response_id": "resp_1"}, "keeps no state"),
        ({"tools": [{"type": "web_search"}]}, "hosts no tools"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
    ]:
        reply = server.post("/v1/responses", json=asked | fields, headers=headers)
        assert_refused(reply, 400, words)


def test_anthropic(server):
    client = anthropic.Anthropic(**options(server) | {"base_url": server.url})
    tools = [{"name": "get_weather", "description": "Asks", "input_schema": CITY}]
    asked = {"model": "model", "max_tokens": 200, "messages": ASKED, "tools": tools}

    def both(**changes):
        whole = client.messages.create(**asked | changes)
        with client.messages.stream(**asked | changes) as stream:
            streamed = stream.get_final_message()
        kept = {"type", "text", "thinking", "name", "input"}
        told = [
            ([block.model_dump(include=kept) for block in own.content], own.stop_reason)
            for own in (whole, streamed)
        ]
        assert told[0] == told[1] and whole.usage.output_tokens == streamed.usage.output_tokens
        return whole

    first = both(system="Help.", thinking={"type": "enabled", "budget_tokens": 99})
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == (
        "Hm",
        {"city": "Paris"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny in Paris"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = both(messages=[*ASKED, *turns])
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    stopped = both(messages=[*ASKED, *turns], stop_sequences=["x", "sun"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("It is ", "sun")
    assert both(max_tokens=2).stop_reason == "max_tokens"

    asked["messages"] = [{"role": "user", "content": "Rate it"}]
    asked["tools"] = [{"name": "rate", "input_schema": Review.model_json_schema()}]
    Review(
        **both(tool_choice={"type": "tool", "name": "rate"}, extra_body={"seed": 1})
        .content[0]
        .input
    )
    with pytest.raises(anthropic.BadRequestError, match="hosts no tools"):
        client.messages.create(**asked | {"tools": [{"type": "bash_20250124", "name": "bash"}]})
    del asked["tools"]
    format_ = {"type": "json_schema", "schema": Review.model_json_schema()}
    reply = client.messages.create(**asked, output_config={"format": format_})
    Review.model_validate_json(reply.content[0].text)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="other").messages.create(**asked)
    assert not server.warnings("does not know")


@pytest.mark.release
@pytest.mark.timeout(1200)
def test_a_whole_loop_on_granite(berth):
    network = {key: value for key, value in os.environ.items() if re.search("SSL|PROXY|^HF_", key)}
    server = berth.serve("hf://ibm-granite/granite-3.1-1b-a400m-instruct", env=network)
    tools, cold = [agents.function_tool(get_weather)], agents.ModelSettings(temperature=0)
    result = run_agent(server, QUESTION, tools=tools, model_settings=cold)
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert outputs == ["Sunny in Paris"] and "sunny" in result.final_output.lower()
