"""SageMaker's real-time contract, and bodies as people save them."""

import gzip
import json
import zlib
from functools import partial

import boto3
import numpy as np
import pytest
import torch
from support import models, wire
from support.models import assert_close, expected, rows
from support.s3 import KEY, SECRET
from support.server import answer, assert_refused, free_port, from_npy, npy, together

CSV, LINES, NPY = "text/csv", "application/jsonlines", "application/x-npy"
TABLE = [[1.5, 2, -3], [4, 0.25, 6000]]


def test_ping(shared):
    for reply in (shared("lin").get("/ping"), shared("lin").post("/ping")):
        assert answer(reply) == {"status": "Healthy"}


@pytest.mark.parametrize("body", [TABLE, {"instances": TABLE}, {"inputs": TABLE}, {"any": TABLE}])
def test_json_bodies(shared, body):
    assert answer(shared("id").invoke(body)) == TABLE


def test_json_numbers_are_those_of_the_pytorch_container(shared):
    assert answer(shared("id").invoke([[0.1, 1]])) == torch.tensor([[0.1, 1]]).tolist()


def test_a_bare_1d_array_is_answered_in_1d(shared):
    x = np.float32([1, 2, 3])
    assert_close(answer(shared("lin").invoke(x.tolist())), expected("lin", x))
    assert_close(from_npy(shared("lin").invoke(npy(x), NPY, NPY)), expected("lin", x))
    assert shared("id").invoke([1, 2], accept=CSV).text == "1.0\n2.0\n"


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (rows(2, 3), "<f8"),
        (rows(2, 3).astype(">f4"), "<f8"),
        (np.asfortranarray(rows(2, 3, 4)), "<f8"),
        (np.int32([[1, -2]]), "<i8"),
        (np.array([[True, False]]), "|b1"),
        (np.float64(2.5), "<f8"),
        (np.zeros((0, 3), np.float32), "<f8"),
    ],
)
def test_npy_both_ways(shared, array, dtype):
    reply = shared("id").invoke(npy(array), NPY, NPY)
    assert reply.headers["Content-Type"] == NPY
    np.testing.assert_array_equal(from_npy(reply), array.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (npy(np.array([{}], object)), "dtype"),
        (npy(np.zeros(1, "f4,i4")), "structured"),
        (npy(rows(2, 3))[:-1], "24 bytes"),
        (npy(rows(2, 3))[:20], "cut short"),
        (
            npy(rows(1, 1)).replace(
                b"(1, 1), }" + b" " * 20, b"(%d, %d), }" % (2**32, 2**32) + b"  "
            ),
            "too large",
        ),
        (b"PK\x03\x04", "not an npy"),
    ],
)
def test_bad_npy(shared, body, words):
    assert_refused(shared("id").invoke(body, NPY), 400, words)


def test_boto3s_own_client(shared):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    runtime = boto3.client("sagemaker-runtime", "us-east-1", endpoint_url=shared("lin").url, **keys)

    def as_the_platform_forwards_it(request, **_):
        request.url = shared("lin").url + "/invocations"

    runtime.meta.events.register("before-send.*.*", as_the_platform_forwards_it)
    reply = runtime.invoke_endpoint(
        EndpointName="e",
        Body=npy(rows(2, 3)),
        ContentType=NPY,
        Accept="application/json",
        CustomAttributes="trace=7",
        InferenceId="call-1",
    )
    assert_close(json.load(reply["Body"]), expected("lin", rows(2, 3)))
    assert reply["CustomAttributes"] == "trace=7"
    assert reply["ResponseMetadata"]["HTTPHeaders"]["x-request-id"] == "call-1"


def test_csv_is_always_2d(shared):
    assert_close(answer(shared("lin").invoke("1,2,3", CSV)), expected("lin", [[1, 2, 3]]))
    reply = shared("one_feature").invoke("1\n2\n3", CSV)
    assert_close(answer(reply), expected("one_feature", [[1], [2], [3]]))


def test_csv_has_one_line_for_each_row(shared):
    reply = shared("cube").invoke("1,2,3\n4,5,6\n7,8,9\n", CSV, CSV)
    assert reply.text.count("\n") == 3 and reply.text.endswith("\n")
    wanted = expected("cube", np.arange(1, 10).reshape(3, 3)).reshape(3, 4)
    assert_close(np.loadtxt(reply.text.splitlines(), delimiter=","), wanted)


def test_several_outputs_in_each_format(shared):
    invoke = partial(shared("DictToDict").invoke, {"a": [[1], [2]], "b": [[3], [4]]})
    assert invoke(accept=CSV).text == "4.0,3.0\n6.0,8.0\n"
    lines = [json.loads(line) for line in invoke(accept=LINES).text.splitlines()]
    assert lines == [{"sum": [4], "product": [3]}, {"sum": [6], "product": [8]}]
    assert_refused(invoke(accept=NPY), 406, "application/json, application/jsonlines, text/csv")
    assert invoke(accept=f"{NPY}, {CSV};q=0.1").headers["Content-Type"] == CSV


@pytest.mark.parametrize("content_type", ["application/json", LINES, "application/x-ndjson"])
@pytest.mark.parametrize("body", ["[1,2]\n[3,4]\n", '{"inputs":[1,2]}\r\n{"inputs":[3,4]}\r\n\r\n'])
def test_json_lines_get_one_line_each(shared, body, content_type):
    assert shared("id").invoke(body, content_type).text == "[1.0,2.0]\n[3.0,4.0]\n"


@pytest.mark.parametrize("document", [TABLE, {"inputs": TABLE}])
def test_a_pretty_printed_document_is_not_records(shared, document):
    assert answer(shared("id").invoke(json.dumps(document, indent=2) + "\n")) == TABLE


@pytest.mark.parametrize(
    "body",
    [
        "1.5,2,-3\n4,0.25,6000",
        "\ufeff1.5,2,-3\r\n4,0.25,6000\r\n\r\n",
        "1.5,2,-3\r4,0.25,6000\r",
        " 1.5 , 2, -3 \n4,\t.25,6e3\n \n",
        '"1.5", "2","-3"\n"4","0.25","+6000"\n',
        "1,5;2;-3\n4;0,25;6000\n",
        "sep=;\n1.5;2;-3\n4;0.25;6000\n",
        '"1,5",2,-3\n4,"0,25",6000\n',
        "1.5\t2\t-3\n4\t0.25\t6000\n",
        "1.5,2,-3\n4,0.25,6000\n".encode("utf-16"),
        gzip.compress(b"1.5,2,-3\n4,0.25,6000\n"),
    ],
)
def test_csv_as_people_save_it(shared, body):
    assert answer(shared("id").invoke(body, CSV)) == TABLE


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1,2,3\n4,5\n7,8,9", ["line 2", "2 cells"]),
        ("1,2,3\n4,,6", ["line 2", "column 2", "empty"]),
        ("1,2,3,\n", ["line 1", "column 4", "empty"]),
        ("1,2,3\n\n4,5,6", ["line 2", "blank"]),
        ("a,b,c\n1,2,3", ["line 1", "header", "--csv-header"]),
        ("1,2,3\n4,NA,6", ["line 2", "column 2", '"NA"']),
        ('1,"1,234",3', ["line 1", "ambiguous"]),
        ("1,5;1.234;3", ["line 1", "ambiguous"]),
        ("1;1.234,5;3", ["line 1", "column 2"]),
        ("1,2,3\n4;5;6", ["line 2"]),
        (b"1,2,3\n4,5,\xe96", ["line 2", "UTF-8"]),
        ("\n", ["empty"]),
    ],
)
def test_ambiguous_csv_names_the_line_and_the_cause(shared, body, words):
    assert_refused(shared("id").invoke(body, CSV), 400, *words)


def test_a_declared_header_gets_the_outputs_header(berth, shared):
    server = berth.model("id", settings='csv_header = ["a", "b"]')
    assert server.invoke("a;b\n1;2\n", CSV, CSV).text == "output_0_0,output_0_1\n1.0,2.0\n"
    assert server.invoke("1,2\n", CSV, CSV).text == "1.0,2.0\n"
    assert answer(server.invoke(" B,note,a\n1,x,2\n", CSV)) == [[2, 1]]
    assert_refused(server.invoke("c,a\n1,2\n", CSV), 400, "line 1", "a,b")
    assert answer(shared("id").invoke("x,y\n1,2\n", "text/csv; header=present")) == [[1, 2]]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[[1,2],[3]]", ["index [1]", "1 items"]),
        ("[[1,null]]", ["index [0, 1]", "null"]),
        ('[["1"]]', ["string"]),
        ("[[1,2]", ["ends"]),
        ("[1,,2]", ["missing"]),
        ("[1] [2]", ["follows"]),
        ("[" * 100_000, ["32 deep"]),
        ('{"inputs":' + "[" * 100_000, ["invalid JSON"]),
        ("[1,2]\n[3]\n", ["line 2", "shape"]),
        ("[1,2]\n\n[3,4]\n", ["line 2", "blank"]),
        ('{"x": [1], "x": [2]}', ["twice"]),
        ('{"inputs": [[1]], "parameters": {"top_k": 1}}', ["top_k"]),
        ('{"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}', ["/v2"]),
        ("{}", ["missing"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_json(shared, body, words):
    assert_refused(shared("id").invoke(body), 400, *words)


@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_content_encoding(shared, name, compress):
    body, headers = compress(json.dumps(TABLE).encode()), {"Content-Encoding": name}
    assert answer(shared("id").invoke(body, headers=headers)) == TABLE
    assert_refused(shared("id").invoke(body[:-9], headers=headers), 400, name)


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        (None, "application/json"),
        ("*/*", "application/json"),
        ("application/xml,text/csv;q=0.9", CSV),
        ("application/json;q=0.2, text/csv;q=0.8", CSV),
        ("text/csv, application/json", CSV),
        ("*/*, application/x-npy", NPY),
        ("text/*", CSV),
        ("Application/JSONLines", LINES),
        ("application/json;q=0, */*", LINES),
    ],
)
def test_accept(shared, accept, chosen):
    reply = shared("id").invoke(TABLE, "Application/JSON;charset=utf-8", accept)
    assert (reply.status_code, reply.headers["Content-Type"]) == (200, chosen)


def test_unknown_media_types_list_the_choices(shared):
    assert_refused(shared("id").invoke(TABLE, accept="application/xml"), 406, CSV, NPY)
    assert_refused(shared("id").invoke(TABLE, "image/png"), 415, CSV, NPY)
    assert_refused(shared("id").invoke("1,2", None), 415, "Content-Type")
    assert answer(shared("id").invoke(TABLE, "application/x-www-form-urlencoded")) == TABLE


def test_non_finite_numbers_are_null_and_counted(berth):
    server = berth.model("Log")
    assert answer(server.invoke([[-1, 0, 1]])) == [[None, None, 0]]
    assert answer(server.infer({"x": np.float32([-1, 1])}))["outputs"][0]["data"] == [None, 0]
    assert server.metric("non_finite_values_total") == 3
    assert server.invoke("[[NaN, 0, Infinity]]", accept=CSV).text == "nan,-inf,inf\n"


def test_replies_have_no_hidden_cap(shared):
    x = rows(2000, 2)
    assert_close(answer(shared("Wide").invoke(x.tolist())), expected("Wide", x))


def test_the_platforms_payload_limit(berth):
    server = berth.model("id", env={"SAGEMAKER_MAX_PAYLOAD_IN_MB": 10})
    nine, eleven = (b"[[1]]" + b" " * (size << 20) for size in (9, 11))
    assert answer(server.invoke(nine)) == [[1]]
    for body in (eleven, iter([eleven]), gzip.compress(eleven)):
        reply = server.post("/invocations", data=body)
        assert_refused(reply, 413, "10MB", "SAGEMAKER_MAX_PAYLOAD_IN_MB")


def test_the_platforms_timeout_is_in_seconds_and_does_not_limit_loading(berth):
    flags = ["--batching=off", "--sample=[[1.5]]"]
    server = berth.model("Slow", *flags, env={"SAGEMAKER_MODEL_SERVER_TIMEOUT": 2})
    assert server.invoke([[0.5]]).ok
    reply = server.invoke([[5]])
    assert_refused(reply, 504, "2s", "SAGEMAKER_MODEL_SERVER_TIMEOUT")
    assert reply.elapsed.total_seconds() >= 2


def test_the_platforms_other_variables(berth, tmp_path):
    models.save("BatchSize", tmp_path / "ml/model")
    port = free_port()
    env = {
        "SAGEMAKER_BASE_DIR": tmp_path / "ml",
        "SAGEMAKER_BIND_TO_PORT": port,
        "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": CSV,
        "SAGEMAKER_PROGRAM": "inference.py",
        "SAGEMAKER_SUBMIT_DIRECTORY": "",
        "SAGEMAKER_MODEL_SERVER_TIMEOUT": "__MAEVE_EMPTY_STRING_PLACEHOLDER__",
        "SAGEMAKER_MODEL_SERVER_WORKERS": 4,
        "SAGEMAKER_TS_BATCH_SIZE": 3,
        "SAGEMAKER_TS_MAX_BATCH_DELAY": 20000,
    }
    server = berth.launch("serve", "--batching=on", env=env).wait_until_ready()
    assert server.address == f"127.0.0.1:{port}"
    assert len(server.warnings("SAGEMAKER_PROGRAM")) == len(server.warnings("_WORKERS")) == 1
    replies = together([partial(server.invoke, [[1], [2]])] * 3)
    assert [reply.text for reply in replies] == ["6\n6\n"] * 3, "the batch size counts requests"


def test_an_adapter_is_never_answered_by_the_base(shared):
    server = shared("id")
    replies = [
        server.invoke(TABLE, headers={"X-Amzn-SageMaker-Adapter-Identifier": "support"}),
        server.invoke(TABLE, params={"adapter": "support"}),
        server.invoke({"inputs": TABLE, "adapters": "support"}),
        server.infer({"x": rows(1, 1)}, parameters={"adapter": "support"}),
    ]
    for reply in replies:
        assert_refused(reply, 404, "support")


def test_unknown_routes_and_methods(shared):
    assert_refused(shared("id").get("/nowhere"), 404, "/invocations")
    assert_refused(shared("id").get("/invocations"), 405, "GET")


def test_a_body_must_match_the_declared_header(berth):
    server = berth.model("id", "--csv-header=a,b,c")
    assert_refused(server.invoke("d,b,a\n1,2,3", "text/csv;header=present"), 400, "a,b,c")
    assert_refused(server.invoke("1,2", CSV), 400, "line 1", "declared header has 3")


def test_points_beside_semicolons_may_group_thousands(shared):
    assert_refused(shared("id").invoke("7;1\n1.200;45.000", CSV), 400, "line 2", "ambiguous")
    assert answer(shared("id").invoke("1.250;0.5", CSV)) == [[1.25, 0.5]]


def test_lines_that_would_not_match_the_records_are_refused(shared):
    server = shared("Transposed")
    assert_refused(server.invoke("1,2,3\n4,5,6", CSV, CSV), 400, "2 records", "3 rows")
    assert answer(server.invoke("1,2,3\n4,5,6", CSV)) == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize("value", ["NaN", "Infinity", "-Infinity"])
def test_a_number_that_is_not_finite_is_read_wherever_a_tensor_is(shared, value):
    wanted = np.array([[float(value), 1]])
    for body in "[[%s, 1]]", '{"instances": [[%s, 1]]}', '{"instances": [{"x": [%s, 1]}]}':
        np.testing.assert_equal(from_npy(shared("id").invoke(body % value, accept=NPY)), wanted)
    body = json.dumps({"instances": wanted.tolist()})
    reply = shared("id").post("/v1/models/model:predict", data=body)
    assert answer(reply) == {"predictions": [[None, 1]]}
    for cell in float(value), None:
        tensor = {"name": "x", "datatype": "FP32", "shape": [2], "data": [cell, 1]}
        reply = shared("id").post("/v2/models/model/infer", data=json.dumps({"inputs": [tensor]}))
        assert answer(reply)["outputs"][0]["data"] == [None, 1]


def test_messages_name_the_real_cause(shared):
    assert_refused(shared("id").invoke({"x": [[1]], "maks": [[1]]}), 400, 'no input "maks"')
    assert_refused(shared("lin").invoke(npy(np.ones((1, 3))), NPY), 400, "datatype", "--inputs")


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Content-Type": "image/png"}, 415),
        ({"Content-Type": CSV, "Accept": "application/xml"}, 406),
        ({"Content-Type": CSV, "X-Amzn-SageMaker-Adapter-Identifier": "other"}, 404),
    ],
)
def test_what_the_headers_rule_out_is_refused_before_the_body_comes(shared, headers, status):
    with wire.connect(shared("id")) as link:
        link.sendall(wire.head("/invocations", 50_000, headers))
        assert link.makefile("rb").readline().split()[1] == b"%d" % status


@pytest.mark.parametrize(
    "path", ["/invocations", "/v1/models/model:predict", "/v2/models/model/infer"]
)
def test_an_unknown_adapter_is_named_before_a_bad_body(shared, path):
    reply = shared("id").post(f"{path}?adapter=other", json={"inputs": "no"})
    assert_refused(reply, 404, '"other"')
