"""Shared batches: everyone gets their own answer, and only the guilty fail."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support import wire
from support.models import assert_close, expected, rows
from support.server import (
    answer,
    assert_refused,
    from_npy,
    npy,
    together,
    v2_outputs,
    wait_until,
)


def one_batch_of(count):
    """Flags that hold a batch until this many requests are in it."""
    return f"--max-batch-requests={count}", "--max-batch-delay=20s"


def invoke_together(server, bodies):
    return together([partial(server.invoke, np.asarray(body).tolist()) for body in bodies])


def test_each_caller_gets_its_own_id_and_rows(berth):
    server = berth.model("lin", *one_batch_of(5))
    inputs = [rows(count, 3, seed=seed) for seed, count in enumerate([1, 2, 3, 1, 4])]
    replies = together([partial(server.infer, {"x": x}, id=f"c{i}") for i, x in enumerate(inputs)])
    for index, (reply, x) in enumerate(zip(replies, inputs, strict=True)):
        assert reply.json()["id"] == f"c{index}"
        assert_close(v2_outputs(reply)["output_0"], expected("lin", x))
    assert (server.forward_calls(), server.metric("batch_rows_sum")) == (1, 11)


def test_formats_and_protocols_share_one_forward_call(berth):
    server = berth.model("lin", *one_batch_of(5))
    x = np.arange(21, dtype=np.float32).reshape(7, 3)
    json, csv, lines, binary, v2 = together(
        [
            partial(server.invoke, "[[0,1,2]]"),
            partial(server.invoke, "3,4,5\n6,7,8\n", "text/csv", "text/csv"),
            partial(server.invoke, "[9,10,11]\n", "application/jsonlines"),
            partial(server.invoke, npy(x[4:6]), "application/x-npy", "application/x-npy"),
            partial(server.infer, {"any": x[6:]}),
        ]
    )
    answers = [answer(json), np.loadtxt(csv.text.splitlines(), delimiter=","), [answer(lines)]]
    answers += [from_npy(binary), v2_outputs(v2)["output_0"]]
    assert_close(np.concatenate(answers), expected("lin", x))
    assert server.forward_calls() == 1


def test_the_model_itself_sees_the_merged_batch(berth):
    server = berth.model("BatchSize", "--batching=on", *one_batch_of(3))
    replies = invoke_together(server, [rows(1, 2), rows(2, 2), rows(3, 2)])
    assert [answer(reply) for reply in replies] == [[6], [6, 6], [6, 6, 6]]


def test_batching_off_never_merges_or_splits(berth):
    server = berth.model("BatchSize", "--batching=off", "--max-batch-size=2", *one_batch_of(3))
    replies = invoke_together(server, [rows(1, 2), rows(1, 2), rows(5, 2)])
    assert [answer(reply) for reply in replies] == [[1], [1], [5] * 5]


def test_shapes_and_datatypes_are_grouped_and_never_padded(berth):
    server = berth.model("id", *one_batch_of(2))
    kinds = [(3, np.float32), (5, np.float32), (3, np.float64)]
    inputs = [rows(2, width, seed=seed).astype(kind) for width, kind in kinds for seed in (0, 1)]
    replies = together([partial(server.infer, {"x": x}) for x in inputs])
    for reply, x in zip(replies, inputs, strict=True):
        np.testing.assert_array_equal(v2_outputs(reply)["output_0"], x, strict=True)
    assert server.forward_calls() == 3


def test_a_request_larger_than_the_batch_is_split_and_answered_whole(berth):
    server = berth.model("lin", "--max-batch-size=4")
    x = rows(9, 3)
    assert_close(answer(server.invoke(x.tolist())), expected("lin", x))
    assert (server.forward_calls(), server.metric("batch_rows_bucket", le="4.0")) == (3, 3)


@pytest.mark.parametrize("name", ["emb", "Gather"])
def test_a_bad_index_fails_alone(berth, name):
    server = berth.model(name, *one_batch_of(8))
    bad, *good = invoke_together(server, [[[99]]] + [[[1]]] * 7)
    assert_refused(bad, 400, "out of range")
    for reply in good:
        assert_close(answer(reply), expected(name, [[1]], torch.int64))


def test_an_exception_in_the_model_fails_only_its_request(berth):
    server = berth.model("Picky", *one_batch_of(16))
    for value, reply in enumerate(invoke_together(server, [[[value]] for value in range(16)])):
        if value == 13:
            assert_refused(reply, 400, "thirteen is unlucky")
        else:
            assert answer(reply) == [[value * 2]]


def test_a_model_that_has_never_answered_takes_the_blame(berth):
    server = berth.model("Picky")
    assert_refused(server.invoke([[13]]), 500, "thirteen is unlucky")
    assert answer(server.invoke([[1]])) == [[2]]
    assert_refused(server.invoke([[13]]), 400, "thirteen is unlucky")


@pytest.mark.parametrize("alike", [False, True], ids=["different rows", "alike rows"])
@pytest.mark.parametrize(
    "name",
    ["Centred", "RunningSum", "ScaledByMaximum", "ColumnSums", "Transposed", "Total", "Squeezed"],
)
def test_a_model_that_mixes_rows_is_served_unbatched(berth, name, alike):
    server = berth.model(name, "--max-batch-size=3", "--max-batch-delay=20s")
    inputs = [np.abs(rows(1, 3, seed=0 if alike else seed)) for seed in range(3)]
    for requests_ in (inputs, inputs, [np.abs(rows(7, 3))]):
        for reply, x in zip(invoke_together(server, requests_), requests_, strict=True):
            assert_close(answer(reply), expected(name, x))
    assert len(server.warnings("served unbatched")) == 1


def test_a_model_that_mixes_rows_is_noticed_before_a_split(berth):
    server = berth.model("Centred", "--max-batch-size=4")
    assert_close(answer(server.invoke(rows(9, 3).tolist())), expected("Centred", rows(9, 3)))


def test_a_missing_batch_axis_is_noticed_even_with_batching_on(berth):
    server = berth.model("ColumnSums", "--batching=on", *one_batch_of(2))
    assert [answer(reply) for reply in invoke_together(server, [[[1, 2, 3]], [[4, 5, 6]]])] == [
        [1, 2, 3],
        [4, 5, 6],
    ]


def test_callers_of_1d_inputs_do_not_end_batching_for_others(berth):
    server = berth.model("lin", *one_batch_of(2))
    flat = [rows(3, seed=seed) for seed in range(2)]
    for _ in range(4):
        replies = together([partial(server.infer, {"x": x}) for x in flat])
        for reply, x in zip(replies, flat, strict=True):
            assert_close(v2_outputs(reply)["output_0"], expected("lin", x))
    before = server.forward_calls()
    assert all(reply.ok for reply in invoke_together(server, [rows(1, 3), rows(2, 3)]))
    assert server.forward_calls() == before + 1


def test_each_caller_gets_the_outputs_that_it_asked_for(berth):
    server = berth.model("TwoOutputs", *one_batch_of(3))
    x = rows(2, 3)
    calls = [partial(server.infer, {"x": x}, outputs=[{"name": n}]) for n in ("logits", "probs")]
    logits, probs, nope = together([*calls, partial(calls[0], outputs=[{"name": "nope"}])])
    assert list(v2_outputs(logits)) == ["logits"] and list(v2_outputs(probs)) == ["probs"]
    assert_close(v2_outputs(logits)["logits"], x * 2)
    assert_close(v2_outputs(probs)["probs"], torch.from_numpy(x).softmax(1))
    assert_refused(nope, 400, "nope", "logits, probs")
    assert server.forward_calls() == 1


def test_a_model_may_change_its_input_in_place(berth):
    server = berth.model("InPlace", *one_batch_of(2))
    replies = invoke_together(server, [[[1.5]], [[2.5]]])
    assert [answer(reply) for reply in replies] == [[[3]], [[5]]]


def test_a_batch_that_runs_out_of_memory_is_halved(berth):
    server = berth.model("Hungry", "--batching=on", "--max-batch-size=8", "--max-batch-delay=20s")
    replies = invoke_together(server, [[[value]] for value in range(8)])
    assert [answer(reply) for reply in replies] == [[[value + 1]] for value in range(8)]
    assert answer(server.invoke([[value] for value in range(8)])) == [[v + 1] for v in range(8)]
    assert_refused(server.invoke([[-1]] * 8), 413, "memory")


def test_stale_work_never_runs(berth):
    server = berth.model("Slow", "--batching=off", "--max-queue=4", "--request-timeout=2s")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.invoke, [[3.5]])
        wait_until(lambda: server.forward_calls() == 1)
        expired = [pool.submit(server.invoke, [[0]]) for _ in range(2)]
        with wire.invoke(server, b"[[0]]"), wire.invoke(server, b"[[0]]"):
            wait_until(lambda: server.metric("queue_depth") == 4)
            overflow = [server.invoke([[0]]) for _ in range(15)]
    for call in (running, *expired):
        assert_refused(call.result(), 504, "2s", "--request-timeout")
    assert_refused(overflow[0], 503, "--max-queue")
    assert overflow[0].headers["Retry-After"] == "1"
    assert server.get("/ping").status_code == 200
    wait_until(lambda: server.metric("queue_depth") == 0)
    # Those that took the places of expired requests may have run. Nothing else has.
    served = sum(reply.ok for reply in overflow)
    assert answer(server.invoke([[0]])) == [[2 + served]]


def test_an_abandoned_request_never_runs(berth):
    server = berth.model("Slow", "--batching=off")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.invoke, [[2]])
        wait_until(lambda: server.forward_calls() == 1)
        with wire.invoke(server, b"[[0]]"), wire.invoke(server, b"[[0]]"):
            wait_until(lambda: server.metric("queue_depth") == 2)
    assert answer(server.invoke([[0]])) == [[2]]


def test_many_callers_are_never_crossed(berth):
    server = berth.model("lin", "--max-batch-size=16")

    def caller(number):
        for turn in range(25):
            x = rows(1 + (number + turn) % 20, 3, seed=number * 100 + turn)
            assert_close(answer(server.invoke(x.tolist())), expected("lin", x))

    together([partial(caller, number) for number in range(16)])


@pytest.mark.parametrize("first", [[1, 2], [255, 200]])
def test_a_branch_on_the_range_of_the_batch_is_noticed(berth, first):
    server = berth.model("ScaledIfLarge", "--max-batch-requests=2", "--max-batch-delay=20s")
    for pair in ([first, first], [[1, 2], [255, 200]]):
        replies = together([partial(server.invoke, [row]) for row in pair])
        for row, reply in zip(pair, replies, strict=True):
            assert_close(answer(reply), expected("ScaledIfLarge", [row]))
    assert server.warnings("unbatched")
