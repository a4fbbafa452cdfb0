"""JSON Lines with ids, models and adapters, and OpenAI's batch format."""

import json

import torch
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from support import decoders, encoders, models
from support.jobs import as_lines, finished, json_lines
from support.models import assert_close, expected
from support.server import answer

MARK, PROMPT = "--on-bad-record=mark", "How is the weather"
CHAT = [{"role": "user", "content": PROMPT}]


def run(transform, tmp_path, model, records, *flags):
    (tmp_path / "in/a.jsonl").write_text(as_lines(records))
    finished(transform(model, *flags))
    return json_lines(tmp_path / "out/a.jsonl.out")


def test_ids_are_carried_as_they_were_written(transform, tmp_path):
    ids = ["007", 2**70, None, {"a": [1.5]}]
    records = [{"inputs": [index, 1], "id": name} for index, name in enumerate(ids)]
    records += [{"inputs": [9, 9]}, {"id": "bad", "inputs": "x"}]
    *answers, bad = run(transform, tmp_path, "id", records, "--id-columns=id", MARK)
    wanted = [{"id": each.get("id"), "output": each["inputs"]} for each in records[:-1]]
    assert answers == wanted and (bad["id"], bad["line"]) == ("bad", 6)


def test_keys_are_chosen_as_columns_are(transform, tmp_path):
    records = [{"b": 2, "note": "x", "id": "k", "a": 1}]
    answers = run(transform, tmp_path, "id", records, "--id-columns=id", "--input-columns=a,b")
    assert answers == [{"id": "k", "output": [1, 2]}]


def test_records_without_the_ids_are_answered_as_before(transform, tmp_path):
    assert run(transform, tmp_path, "id", [[1, 2]], "--id-columns=id") == [[1, 2]]


def test_an_array_of_records_is_not_taken_for_one(transform, tmp_path):
    (tmp_path / "in/a.json").write_text(json.dumps([{"id": 1, "x": 2}, {"id": 2, "x": 3}]))
    assert "lines=True" in finished(transform("id", "--id-columns=id"), 1)
    (tmp_path / "in/a.json").write_text((json.dumps({"inputs": [1]}, indent=2) + "\n") * 2)
    assert "jq -c" in finished(transform("id"), 1)


def test_each_record_picks_its_model(transform, tmp_path):
    folder = tmp_path / "many"
    models.save("lin", folder / "lin"), models.save("InPlace", folder / "twice")
    adapted = decoders.save_adapter(decoders.save(folder / "text") / "adapters/mine")
    records = [{"model": name, "inputs": [1, 2, 3]} for name in ("twice", "lin", "none", None)]
    records += [{"model": name, "inputs": PROMPT} for name in ("mine", "text")]
    twice, lin, unknown, unnamed, *texts = run(transform, tmp_path, folder, records, MARK)
    assert twice == [2, 4, 6]
    assert_close(lin, expected("lin", [1, 2, 3]))
    assert '"none"' in unknown["error"] and "--default-model" in unnamed["error"]
    wanted = [decoders.greedy(each, PROMPT, 30) for each in (adapted, decoders.model())]
    assert [each["generated_text"] for each in texts] == wanted


def test_parameters_are_a_generators_defaults(transform, tmp_path, berth):
    folder = decoders.save(tmp_path / "text")
    flag = '--parameters={"max_new_tokens": 4, "temperature": 0}'
    records = [{"inputs": PROMPT}, {"inputs": PROMPT, "parameters": {"max_tokens": 7}}]
    *plain, first, second = run(
        transform, tmp_path, folder, records + [{"messages": CHAT}] * 2, flag
    )
    wanted = [decoders.greedy(decoders.model(), PROMPT, count) for count in (4, 7)]
    assert [each["generated_text"] for each in plain] == wanted
    assert first["usage"]["completion_tokens"] == 4 and first["choices"] == second["choices"]
    assert first["id"] != second["id"] and " " not in first["id"]

    server = berth.serve(folder, flag)
    reply = answer(server.post("/v1/completions", json={"prompt": PROMPT}))
    assert reply["choices"][0]["text"] == wanted[0]
    reply = answer(server.post("/v2/models/model/generate", json={"text_input": PROMPT}))
    assert reply["text_output"] == wanted[0]
    assert "max_tokens" in berth.fails(folder, '--parameters={"max_tokens": "many"}')


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def test_openais_batch_format(transform, tmp_path):
    folder = tmp_path / "many"
    adapted = decoders.save_adapter(decoders.save(folder / "text") / "adapters/mine")
    encoder = encoders.model("bert", "feature-extraction")
    encoders.save(folder / "vectors", encoder)
    short = {"max_tokens": 5, "temperature": 0}
    records = [
        request("a", "/v1/completions", model="mine", prompt=PROMPT, **short),
        request("b", "/v1/chat/completions", model="text", messages=CHAT, **short),
        request("c", "/v1/embeddings", model="vectors", input="no"),
        request("d", "/v1/chat/completions", model="gpt-4o", messages=CHAT),
        request("e", "/v1/chat/completions", model="vectors", messages=CHAT),
        request("f", "/v1/moderations", model="text", input="no"),
        request("g", "/v1/completions", model="text", prompt=PROMPT, stream=True),
    ]
    answers = run(transform, tmp_path, folder, records)
    assert [each["custom_id"] for each in answers] == list("abcdefg")
    assert len({each["id"] for each in answers}) == len(records)
    statuses = [each["response"]["status_code"] for each in answers]
    assert statuses == [200, 200, 200, 404, 400, 400, 400]
    assert [each["error"] is None for each in answers] == [status == 200 for status in statuses]

    bodies = [each["response"]["body"] for each in answers]
    assert Completion(**bodies[0]).choices[0].text == decoders.greedy(adapted, PROMPT, 5)
    assert ChatCompletion(**bodies[1]).usage.completion_tokens == 5
    vector = torch.tensor(CreateEmbeddingResponse(**bodies[2]).data[0].embedding)
    states = encoder(**encoders.tokenizer("bert")("no", return_tensors="pt")).last_hidden_state
    assert torch.cosine_similarity(vector, states[0].mean(0), dim=0) > 0.9999
    assert "gpt-4o" in json.dumps(bodies[3]["error"])
