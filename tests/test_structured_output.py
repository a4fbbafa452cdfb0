"""Answers that follow a schema, a pattern or a grammar, from a model that writes nonsense."""

import datetime
import enum
import json
import random
import re
import subprocess
import sys
from functools import partial
from typing import Literal

import jsonschema
import pydantic
import pytest
from support import decoders
from support.decoders import assert_agrees, complete, ids_of, prompt_ids, scored, stream_events
from support.server import BINARY, ROOT, answer, assert_refused, together

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
HELLO = [{"role": "user", "content": "Hello"}]


def random_schema(chance, depth=2):
    least = chance.randint(-20, 20)
    leaves = [
        {"type": "string", "minLength": chance.randint(0, 2), "maxLength": chance.randint(2, 5)},
        {"type": "string", "pattern": "^[a-f]{2}-\\d$"},
        {"type": "string", "format": chance.choice(["date", "uuid", "ipv4"])},
        {"type": "integer", "minimum": least, "exclusiveMaximum": least + 9, "multipleOf": 3},
        {"type": ["boolean", "null"]},
        {"enum": ['é\n"', 1.5, None, "<s>", {"a": [1]}]},
        {"const": "</s> the lazy dog"},
        {"$ref": "#/$defs/person"},
    ]
    inner = partial(random_schema, chance, depth - 1)
    match chance.randrange(5) if depth else 0:
        case 0:
            return chance.choice(leaves)
        case 1:
            return {"type": "array", "items": inner(), "minItems": 1, "maxItems": 2}
        case 2:
            return {"anyOf": [inner(), inner()]}
    keys = chance.sample(["a", "ab", "日本", 'q"', "two words"], 3)
    properties = {key: inner() for key in keys}
    return PERSON | {"properties": properties, "required": keys[: chance.randint(0, 3)]}


def text(server, count=300, **fields):
    body = {"prompt": "Hi", "max_tokens": count} | fields
    [choice] = complete(server, body)["choices"]
    assert choice["finish_reason"] == "stop", choice
    return choice["text"]


def assert_person(text):
    jsonschema.validate(json.loads(text), PERSON)


@pytest.mark.parametrize("like_sentencepiece", [False, True])
def test_random_schemas_at_random_temperatures(berth, tmp_path, like_sentencepiece):
    server = berth.serve(decoders.save(tmp_path / "m", like_sentencepiece=like_sentencepiece))

    def one(seed):
        chance = random.Random(seed)
        schema = random_schema(chance) | {"$defs": {"person": PERSON}}
        fields = {"temperature": chance.choice([0, 0.7, 1.5, 30]), "seed": seed}
        written = json.loads(text(server, 500, guided_json=schema, **fields))
        jsonschema.validate(written, schema, format_checker=jsonschema.FormatChecker())

    together([partial(one, seed) for seed in range(60)])


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    born: datetime.date


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Household(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    rooms: dict[Colour, bool]
    id: pydantic.UUID4
    count: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    secret: pydantic.SecretStr = pydantic.Field(max_length=2)


def test_what_pydantic_describes_it_accepts(llama):
    for seed in range(8):
        written = text(llama, 400, guided_json=Household.model_json_schema(), seed=seed)
        Household.model_validate_json(written)
    digits = [str(id) for id in decoders.tokenizer().convert_tokens_to_ids(list("0296"))]
    moment = pydantic.TypeAdapter(datetime.datetime)
    for favourite in digits:
        moment.validate_json(
            text(
                llama,
                guided_json=moment.json_schema() | {"maxLength": 25},
                logit_bias={favourite: 50},
            )
        )
    leap_day = {"type": "string", "format": "date", "pattern": "^202[3-5]-02-29$"}
    assert text(llama, guided_json=leap_day) == '"2024-02-29"'
    wide = {f"p{index}": {"type": "null"} for index in range(1000)}
    json.loads(text(llama, guided_json=PERSON | {"properties": wide, "required": []}))


def test_every_way_of_asking(llama):
    named = {"name": "person", "schema": PERSON, "strict": True}
    for fields in [
        {"response_format": {"type": "json_schema", "json_schema": named}},
        {"response_format": {"type": "json_object", "value": PERSON}},
        {"structured_outputs": {"json": PERSON, "regex": None, "disable_fallback": False}},
        {"guided_json": json.dumps(PERSON)},
        {"grammar": {"type": "json", "value": PERSON}},
        {"grammar": {"type": "json_schema", "value": named}},
    ]:
        assert_person(text(llama, **fields))
    closing = {str(decoders.tokenizer().convert_tokens_to_ids("}")): 100}
    assert text(llama, response_format={"type": "json_object"}, logit_bias=closing) == "{}"
    for pattern, fields in [
        (r"\d{3}/[a-c]é?", {"guided_regex": r"^\d{3}/[a-c]é?$"}),
        (r"\d{3}", {"grammar": {"type": "regex", "value": r"\d{3}"}}),
        ("yes|yes, sir|no", {"structured_outputs": {"choice": ["yes", "yes, sir", "no"]}}),
        ("ab", {"grammar": 'root ::= "ab"'}),
        ("(ab){2}[0-9]", {"guided_grammar": 'start: "ab" "ab" DIGIT\nDIGIT: /[0-9]/'}),
        (
            r'\(*(1|[a/\]]{2}"|)\)*;',
            {
                "guided_grammar": '# A comment\nroot ::= one-pair ";"\n'
                'one-pair ::= "(" one-pair ")"\n  | leaf\nleaf ::= "1" | [a/\\]]{2} "\\"" | ""'
            },
        ),
    ]:
        for seed in range(4):
            assert re.fullmatch(pattern, text(llama, seed=seed, **fields), re.ASCII)


def test_every_dialect_whole_and_streamed(llama):
    parameters = {"guided_json": json.dumps(PERSON), "max_new_tokens": 99}
    body = {"inputs": "Hi", "parameters": parameters}
    assert_person(whole := answer(llama.invoke(body))["generated_text"])
    events = stream_events(llama.invoke(body | {"stream": True}))
    assert "".join(event["token"]["text"] for event in events) == whole
    body = {"text_input": "Hi", "parameters": parameters}
    assert answer(llama.post("/v2/models/model/generate", json=body))["text_output"] == whole
    body = {"instances": ["Hi"], "parameters": parameters}
    assert answer(llama.post("/v1/models/model:predict", json=body))["predictions"] == [whole]
    choices = answer(llama.invoke({"messages": HELLO, "n": 5} | parameters))["choices"]
    for choice in choices:
        assert_person(choice["message"]["content"])
    assert len({choice["message"]["content"] for choice in choices}) > 1


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", []),
        ("qwen3.5", ["--max-batch-tokens=7"]),
        pytest.param("llama", ["--gpu-kernels=emulated"], marks=pytest.mark.emulated),
    ],
    ids=["cpu", "states", "gpu"],
)
def test_forced_tokens_are_the_models_own_and_leave_others_alone(berth, tmp_path, kind, flags):
    """Each free token is the best that is allowed, and every one has transformers' score."""
    adapted = decoders.save_adapter(decoders.save(tmp_path / "m", kind) / "adapters/a", kind)
    server = berth.serve(tmp_path / "m", *flags, env=decoders.COMPILER)
    prompt, words = prompt_ids(9), decoders.tokenizer()
    pattern = "[0-9]; 4 AND THEN 5, OR ELSE: [0-9]"
    body = scored(prompt, 60, echo=False, guided_regex=pattern, model="a")
    guided, free = together([partial(complete, server, each) for each in (body, scored(prompt))])
    assert_agrees(free["choices"][0], decoders.model(kind), prompt)
    [choice] = guided["choices"]
    ids = ids_of(choice)
    rows = decoders.logprobs(adapted, prompt, ids)[len(prompt) - 1 :]
    wanted = [row[id].item() for row, id in zip(rows, ids, strict=True)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=decoders.TOLERANCE)
    digits = words.convert_tokens_to_ids(list("0123456789"))
    first, last = (str(row[digits].argmax().item()) for row in (rows[0], rows[-1]))
    assert choice["text"] == f"{first}; 4 AND THEN 5, OR ELSE: {last}"

    before = server.forward_calls()
    complete(server, body)
    assert server.forward_calls() - before < len(ids) / 2


def test_an_answer_that_is_cut_short_never_says_stop(llama):
    body = {"prompt": "Hi", "guided_json": PERSON, "max_tokens": 99}
    for fields in {"max_tokens": 5}, {"stop": ["age"]}:
        assert complete(llama, body | fields)["choices"][0]["finish_reason"] == "length"
    comma = decoders.tokenizer().convert_tokens_to_ids(",")
    for fields in {"min_tokens": 90}, {"ignore_eos": True}, {"stop_token_ids": [comma]}:
        assert_person(text(llama, guided_json=PERSON, **fields))
    digits = decoders.tokenizer().convert_tokens_to_ids(list("0123456789"))
    assert len(text(llama, guided_regex="[0-9]{5}", stop_token_ids=digits)) == 5
    assert_person(text(llama, guided_json=PERSON, logit_bias={"2": 100}))
    assert text(llama, guided_regex="a+", logit_bias={"2": 100}, min_tokens=3) == "aaa"


def test_what_cannot_be_enforced_is_named(llama):
    def schema(**keywords):
        return {"guided_json": {"type": "object", "properties": {"a": keywords}}}

    chain = "\n".join(f"r{index} ::= r{index + 1} | r0" for index in range(15_000))
    for fields, words in [
        (schema(type="array", uniqueItems=True), "uniqueItems"),
        (schema(**{"not": {"type": "null"}}), "not"),
        (schema(type="string", format="colour"), "colour"),
        (schema(oneOf=[{"type": "integer"}, {"type": "number"}]), "oneOf"),
        (schema(**{"$ref": "#/$defs/none"}), "none"),
        (schema(description="x" * 600_000), "the limit is"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "(?=a)b"}, "look-around"),
        (schema(type="string", pattern="(?=a)b"), "look-around"),
        (schema(enum=[2**53 + 1]), "enum with a number beyond"),
        (schema(type="object", minProperties=2), "minProperties"),
        ({"guided_json": {"$ref": "#"}}, "allows no answer"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "cannot both be set"),
        ({"guided_grammar": "root ::= other"}, "has no rule"),
        ({"guided_grammar": f"root ::= r0\n{chain}\nr15000 ::= r0"}, "cannot be enforced"),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
    ]:
        assert_refused(llama.post("/v1/completions", json={"prompt": "Hi"} | fields), 400, words)
    assert_person(text(llama, guided_json=PERSON))


def test_the_example_turns_a_table_into_records(tmp_path):
    folder = ROOT / "examples/extraction"
    command = [sys.executable, folder / "extract.py", folder / "reviews.csv", "--berth", BINARY]
    command += ["--model=hf://HuggingFaceTB/SmolLM2-135M-Instruct"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record.pop("id") for record in records] == ["001", "002", "003", "004"]
    for record in records:
        jsonschema.validate(record, json.loads((folder / "schema.json").read_text()))
