"""The OpenAPI document, against the server that it describes."""

import re
import shutil

import jsonschema
import openapi_spec_validator
import pytest
import requests
from support import decoders
from support.server import ROOT, answer, assert_refused


def follow(document, item):
    *_, kind, name = item["$ref"].split("/")
    return document["components"][kind][name]


@pytest.mark.parametrize("kind", ["tensors", "text"])
def test_each_example_gets_the_reply_that_is_described(berth, tmp_path, kind):
    folder, answered = tmp_path / "model", set()
    if kind == "text":
        decoders.save_adapter(decoders.save(folder) / "adapters/support")
    else:
        shutil.copytree(ROOT / "examples/iris", folder)
    server = berth.serve(folder)
    document = answer(server.get("/openapi.json"))
    openapi_spec_validator.validate(document)
    for path, operations in document["paths"].items():
        url = path.replace("/adapters/{name}", "/adapters/support").replace("{version}", "1")
        url = server.url + re.sub("{.*?}", "model", url)
        for method, operation in operations.items():
            body = operation.get("requestBody")
            body = body and follow(document, body)["content"].get("application/json", {}).get(
                "example"
            )
            reply = requests.request(method, url, json=body, timeout=60)
            assert (
                reply.status_code not in (405, 500) and "no route" not in reply.text
            ) or "{file}" in path
            responses = operation["responses"]
            described = follow(document, responses["200" if reply.ok else "default"])["content"]
            media_type = reply.headers["Content-Type"].split(";")[0]
            assert media_type in described or "*/*" in described, path
            if media_type == "application/json" and method != "head":
                schema = described[media_type]["schema"] | {"components": document["components"]}
                jsonschema.validate(reply.json(), schema)
            answered |= {path} if reply.ok else set()
    wanted = {
        "tensors": {"/invocations", "/v2/models/{name}/infer", "/v1/models/{name}:predict"},
        "text": {"/v1/chat/completions", "/v1/completions", "/v2/models/{name}/generate"},
    }
    assert wanted[kind] <= answered


def test_the_page_needs_no_other_host(shared):
    server = shared("lin")
    page = server.get("/docs")
    assert page.headers["Content-Type"].startswith("text/html") and "//" not in page.text
    addresses = re.findall(r'(?:href=|src=|url: )"(.*?)"', page.text)
    assert len(addresses) == 4 and all(
        len(server.get(f"/{one}").content) > 500 for one in addresses
    )
    assert "SwaggerUIBundle" in server.get("/docs/swagger-ui-bundle.js").text
    assert_refused(server.get("/docs/swagger-initializer.js"), 404)


def test_it_says_which_routes_need_the_key(berth):
    server = berth.model("lin", "--api-key=secret")
    assert server.get("/openapi.json").status_code == server.get("/docs").status_code == 401
    paths = answer(server.get("/openapi.json", headers={"Authorization": "Bearer secret"}))["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            reply = requests.request(method, server.url + re.sub("{.*?}", "1", path), timeout=60)
            assert (reply.status_code == 401) == ("security" in operation), path
