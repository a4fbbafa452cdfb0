"""A chat's prompt equals what transformers renders, over generated templates and messages."""

import copy
import random

import pytest
from conftest import Berth
from support import decoders
from support.server import answer, assert_refused

TEXT_STEPS = [
    ".strip()", ".lstrip()", ".rstrip('!. ')", ".upper()", ".lower()", ".capitalize()",
    ".replace('a', 'ä')", ".split(' ')[0]", ".split('</think>')[-1]", ".rsplit(' ', 1)[0]",
    ".removeprefix('How')", ".removesuffix('.')", ".partition(' ')[2]", ".rpartition(',')[0]",
    ".ljust(9, '.')", ".zfill(5)", "[1:]", "[:-2]", "[::-1]", "|trim", "|upper", "|string",
    "|tojson", "|tojson(ensure_ascii=true)", "|replace('o', '0')", "|default('none', true)",
    "|indent(2)", ".splitlines()|join('/')", ".split()|join('_')",
]  # fmt: skip
TEXT_ENDS = [
    "", "", "|length", "|wordcount", ".startswith('How')", ".endswith(('.', '!'))", ".find('e')",
    ".count('e')", ".split(' ')", " is string", " is iterable", " is sequence", " ~ 1.5",
]  # fmt: skip
VALUES = [
    "extra", "extra|tojson", "extra|tojson(indent=2)", "extra|string", "extra.items()|list|length",
    "extra|tojson(separators=(',', ':'), sort_keys=true)", "extra.get('missing', 7)", "extra.z",
    "extra.keys()|join(',')", "extra.a[1]", "extra.a|join('+')", "extra.n is none", "extra.n",
    "tools is iterable and tools|length > 0", "tools is defined", "documents", "missing", "1e-7",
    "missing is iterable", "7 / 2", "7 // 2", "true", "loop.index0 % 2 == 0", "loop.last",
    "messages|selectattr('role', 'equalto', 'user')|list|length", "'%s=%d'|format('a', 2)",
    "'{}-{}'.format(1, 'b')", "messages|map(attribute='role')|join", "bos_token", "[1, 'a', none]",
]  # fmt: skip
CONTENTS = ["How are you.", "  padded, a lot \n", 'é "q" <b>&\'🙂', "", "a\nb</think> c!", "\x1cx"]
EXTRA = {"z": 1.0, "a": [1, "é", True], "n": None}
CASES = 300


def expression(chance):
    if chance.random() < 0.35:
        return chance.choice(VALUES)
    text = "message.content"
    for step in chance.choices(TEXT_STEPS, k=chance.randint(0, 3)):
        text = f"({text}{step})"
    return text + chance.choice(TEXT_ENDS)


def fragment(chance):
    def tag(inside, marks="%%"):
        before, after = (chance.choice(["", "-"]) for _ in range(2))
        space = chance.choice(["", " ", "\n", "\n  "])
        return f"{space}{{{marks[0]}{before} {inside} {after}{marks[1]}}}{space}"

    body = tag(expression(chance), "{}")
    body = chance.choice(
        [
            body,
            tag(f"if {expression(chance)}") + body + tag("else") + "no" + tag("endif"),
            tag("if loop.index > 1") + tag("break") + tag("endif") + body,
            tag("set state.count = state.count + 1") + body + tag("state.count", "{}"),
            tag("generation") + body + tag("endgeneration") + tag("a note", "##"),
        ]
    )
    return (
        tag("set state = namespace(count=0)")
        + tag("for message in messages")
        + body
        + tag("endfor")
    )


def prompt_of(server, messages, **fields):
    parameters = {"max_new_tokens": 1, "decoder_input_details": True, **fields}
    reply = answer(server.invoke({"inputs": messages, "parameters": parameters}))
    return [token["id"] for token in reply["details"]["prefill"]]


def serve_template(berth, folder, template):
    words = copy.deepcopy(decoders.tokenizer())
    words.chat_template = template
    words.save_pretrained(decoders.save(folder))
    return berth.serve(folder), words


def test_generated_templates(berth, tmp_path):
    fragments = [fragment(random.Random(case)) for case in range(CASES)]
    branches = (
        f"{{% if case == {case} %}}{text}{{% endif %}}" for case, text in enumerate(fragments)
    )
    server, words = serve_template(berth, tmp_path / "model", "start" + "".join(branches))
    differences = []
    for case, text in enumerate(fragments):
        chance, variables = random.Random(case), {"case": case, "extra": EXTRA}
        messages = [
            {"role": role, "content": chance.choice(CONTENTS)} for role in ("user", "assistant")
        ]
        wanted = words.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **variables
        )
        got = words.decode(prompt_of(server, messages, chat_template_kwargs=variables))
        if got != wanted:
            differences.append((text, got, wanted))
    assert not differences, "\n".join(map(repr, differences))


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    template = "{{ reasoning_effort }}{{ documents|tojson }}" + decoders.TEMPLATE
    with Berth(folder := tmp_path_factory.mktemp("thinker")) as runner:
        yield serve_template(runner, folder / "model", template)


BEGUN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The quick "}]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "low"},
        {"documents": [{"title": "a", "text": "b"}]},
        {"continue_final_message": True},
    ],
)
def test_fields_reach_the_template(thinker, fields):
    server, words = thinker
    usual = {"add_generation_prompt": "continue_final_message" not in fields}
    wanted = words.apply_chat_template(BEGUN, **usual, **fields)["input_ids"]
    assert prompt_of(server, BEGUN, **fields) == wanted
    assert prompt_of(server, BEGUN, chat_template_kwargs=fields) == wanted


@pytest.mark.parametrize("fields", [{"reasoning_effort": "low"}, {"documents": [{"text": "b"}]}])
def test_a_field_that_the_template_ignores_is_refused(llama, fields):
    reply = llama.post("/v1/chat/completions", json={"messages": BEGUN, **fields})
    assert_refused(reply, 400, *fields, "chat template")


# MiniJinja looks for constants again at each link of the first, which takes minutes for more.
@pytest.mark.parametrize(
    "chain", ["~1" * 10_000, *(link * 80_000 for link in ("|e", ".a", "[0]"))], ids=len
)
def test_a_long_chain_does_not_end_the_process(berth, tmp_path, chain):
    server, _ = serve_template(berth, tmp_path / "model", "{{ x" + chain + " }}")
    assert server.invoke({"messages": BEGUN}).status_code in (200, 400) and server.get("/ping").ok
