"""Adapters at scale: loading on first use, refreshing, residency, and the routes."""

import shutil
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import decoders, s3
from support.decoders import generate, greedy
from support.decoders import text_of as text
from support.server import answer, assert_refused, together, wait_until

PROMPT = "How is the weather"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A base, and six adapters with the text that each gives."""
    folder = tmp_path_factory.mktemp("stock")
    decoders.save(folder / "base")
    adapters = [decoders.save_adapter(folder / str(n), seed=n + 1) for n in range(6)]
    texts = [greedy(adapted, PROMPT, 8) for adapted in adapters]
    assert len(set(texts)) == 6
    return folder, texts


class Shelf:
    """Where adapters are stored: a folder, or an S3 prefix."""

    def __init__(self, stock, folder, client=None, bucket=None, endpoint=None):
        (self.stock, self.texts), self.folder = stock, folder
        self.base, self.client, self.bucket = self.stock / "base", client, bucket
        self.source = f"s3://{bucket}/lora" if client else str(folder)
        self.env = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint}
        folder.mkdir()

    def write(self, key, data):
        if self.client:
            self.client.put_object(Bucket=self.bucket, Key=f"lora/{key}", Body=data)
        else:
            (self.folder / key).parent.mkdir(exist_ok=True)
            (self.folder / key).write_bytes(data)

    def put(self, name, number):
        for file in (self.stock / str(number)).glob("adapter_*"):
            self.write(f"{name}/{file.name}", file.read_bytes())

    def delete(self, name):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        for file in ("adapter_config.json", "adapter_model.safetensors") * bool(self.client):
            self.client.delete_object(Bucket=self.bucket, Key=f"lora/{name}/{file}")

    def serve(self, berth, *flags, endpoint=None):
        env = self.env | ({"AWS_ENDPOINT_URL": endpoint} if endpoint else {})
        return berth.serve(self.base, f"--adapters={self.source}", *flags, env=env)


@pytest.fixture
def on_disk(stock, tmp_path):
    return Shelf(stock, tmp_path / "shelf")


@pytest.fixture
def in_s3(stock, tmp_path, s3_endpoint):
    client, bucket = s3.connect(s3_endpoint), f"adapters-{time.monotonic_ns()}"
    client.create_bucket(Bucket=bucket)
    return Shelf(stock, tmp_path / "unused", client, bucket, s3_endpoint)


@pytest.fixture(params=["on_disk", "in_s3"])
def shelf(request):
    return request.getfixturevalue(request.param)


def test_each_is_fetched_once_on_first_use(berth, shelf):
    shelf.put("a", 0)
    shelf.put("a1", 1)
    shelf.write("broken/adapter_config.json", b"{")
    server = shelf.serve(berth)
    assert server.metric("adapter_loads_total") == 0
    listed = [entry["id"] for entry in answer(server.get("/v1/models"))["data"]]
    assert listed == ["model", "a", "a1", "broken"]
    names = ["a", "a1", "broken"] * 4
    replies = together([partial(generate, server, adapter=name) for name in names])
    for first, second, broken in zip(*[iter(replies)] * 3, strict=True):
        assert [text(first), text(second)] == shelf.texts[:2]
        assert_refused(broken, 500, '"broken"', "adapter_config.json")
    assert server.metric("adapter_loads_total") == 2
    assert server.metric("adapter_load_failures_total") == 1


def test_a_new_upload_is_found_once_its_miss_is_forgotten(berth, shelf):
    server = shelf.serve(berth)
    shelf.put("fresh", 1)
    assert text(generate(server, adapter="fresh")) == shelf.texts[1]
    missed = time.monotonic()
    assert_refused(generate(server, adapter="late"), 404, '"late"')
    shelf.put("late", 0)
    wait_until(lambda: generate(server, adapter="late").status_code != 404)
    assert time.monotonic() - missed >= 5
    assert text(generate(server, adapter="late")) == shelf.texts[0]


def test_a_replacement_is_picked_up_whole_and_fails_no_request(berth, shelf):
    shelf.put("a", 0)
    server = shelf.serve(berth, "--adapter-refresh=200ms")
    seen = [text(generate(server, adapter="a"))]
    shelf.write("a/adapter_model.safetensors", b"half an upload")
    wait_until(lambda: server.warnings("could not be refreshed"))
    seen.append(text(generate(server, adapter="a")))
    shelf.put("a", 1)
    wait_until(lambda: seen.append(text(generate(server, adapter="a"))) or seen[-1] != seen[0])
    assert seen == [shelf.texts[0]] * (len(seen) - 1) + [shelf.texts[1]]
    shelf.delete("a")
    wait_until(lambda: generate(server, adapter="a").status_code == 404)


def test_a_name_is_never_a_path(berth, shelf):
    shelf.put("a", 0)
    server = shelf.serve(berth)
    for name in ("a/", "./a", "../shelf/a", "../lora/a", str(shelf.stock / "0"), "a\0", "x" * 999):
        assert generate(server, adapter=name).status_code == 404


def test_when_s3_is_down_resident_adapters_serve_and_cold_ones_get_503(berth, in_s3):
    in_s3.put("warm", 0)
    in_s3.put("cold", 1)
    is_down = threading.Event()

    def respond(handler):
        handler.reply(500) if is_down.is_set() else handler.forward(in_s3.env["AWS_ENDPOINT_URL"])

    with s3.stand_in(respond) as proxy:
        server = in_s3.serve(berth, "--adapter-refresh=200ms", endpoint=proxy.url)
        assert len(proxy.seen) == 1
        assert generate(server, adapter="warm").ok
        is_down.set()
        wait_until(lambda: server.warnings("could not be refreshed"))
        assert text(generate(server, adapter="warm")) == in_s3.texts[0]
        for name in ("cold", "unheard-of"):
            assert_refused(generate(server, adapter=name), 503, name)
        assert server.post("/v1/completions", json={"prompt": "a", "model": "x"}).status_code == 503
        assert server.get("/ping").ok
        is_down.clear()
        assert text(generate(server, adapter="cold")) == in_s3.texts[1]


def test_a_cold_load_stalls_nobody_else(berth, in_s3):
    in_s3.put("slow", 0)
    in_s3.put("quick", 1)
    has_asked, may_answer = threading.Event(), threading.Event()

    def respond(handler):
        if "/slow/" in handler.path:
            has_asked.set()
            may_answer.wait(60)
        handler.forward(in_s3.env["AWS_ENDPOINT_URL"])

    with s3.stand_in(respond) as proxy, ThreadPoolExecutor() as pool:
        server = in_s3.serve(berth, endpoint=proxy.url)
        slow = pool.submit(generate, server, adapter="slow")
        assert has_asked.wait(60)
        assert generate(server).ok and text(generate(server, adapter="quick")) == in_s3.texts[1]
        assert not slow.done()
        may_answer.set()
        assert text(slow.result()) == in_s3.texts[0]


def test_an_s3_that_hangs_is_down_too(berth, in_s3):
    is_over = threading.Event()

    def respond(handler):
        if "/a/" in urllib.parse.unquote(handler.path):
            is_over.wait(100)
        handler.forward(in_s3.env["AWS_ENDPOINT_URL"])

    with s3.stand_in(respond) as proxy:
        assert_refused(generate(in_s3.serve(berth, endpoint=proxy.url), adapter="a"), 503, "10s")
        is_over.set()


def test_a_source_that_cannot_be_listed_is_fatal(berth, on_disk):
    denied = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    with s3.stand_in(lambda handler: handler.reply(403, denied)) as store:
        env = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": store.url}
        assert "s3:ListBucket" in berth.fails(on_disk.base, "--adapters=s3://b/lora", env=env)
    assert "/gone" in berth.fails(on_disk.base, "--adapters=/gone")


def test_a_volume_that_has_gone_is_not_a_404(berth, on_disk):
    server = on_disk.serve(berth)
    on_disk.folder.rmdir()
    assert_refused(generate(server, adapter="a"), 503, "missing")


def test_the_least_recently_used_goes_first_and_pinned_ones_stay(berth, on_disk):
    for number, name in enumerate("pabc"):
        on_disk.put(name, number)
    server = on_disk.serve(berth, "--max-adapters=3", "--pin-adapters=p")
    loads = []
    for name in "abacabp":
        assert text(generate(server, adapter=name)) == on_disk.texts["pabc".index(name)]
        loads.append(server.metric("adapter_loads_total"))
    assert loads == [2, 3, 3, 4, 4, 5, 5]
    assert server.metric("adapter_evictions_total") == 2
    assert server.metric("adapters_resident") == 3


@pytest.mark.parametrize("limit", ["--max-adapters=2", "--adapter-memory=50KB"])
def test_more_adapters_at_once_than_fit(berth, on_disk, limit):
    for number in range(6):
        on_disk.put(f"n{number}", number)
    server, names = on_disk.serve(berth, limit), [f"n{number % 6}" for number in range(24)]
    replies = together([partial(generate, server, adapter=name) for name in names])
    assert [text(reply) for reply in replies] == on_disk.texts * 4
    in_one_list = answer(generate(server, [PROMPT] * 24, adapter=names))
    assert [each["generated_text"] for each in in_one_list] == on_disk.texts * 4
    assert server.metric("adapters_resident") == 2


def test_no_room(berth, on_disk):
    on_disk.put("a", 0)
    on_disk.put("b", 1)
    server = on_disk.serve(berth, "--max-adapters=1", "--pin-adapters=a")
    assert_refused(generate(server, adapter="b"), 507, "pinned", "--max-adapters")
    flags = [f"--adapter=a={on_disk.source}/a", "--adapter-memory=1KB"]
    assert "--adapter-memory" in berth.fails(on_disk.base, *flags)


def test_start_up_adapters_add_up_and_may_be_archives(berth, in_s3, tmp_path):
    in_s3.put("a", 0)
    archive = shutil.make_archive(tmp_path / "b", "gztar", in_s3.stock, "1")
    in_s3.client.upload_file(archive, in_s3.bucket, "b.tar.gz")
    flags = [f"--adapter=a={in_s3.source}/a", f"--adapter=b=s3://{in_s3.bucket}/b.tar.gz"]
    env = in_s3.env | {"BERTH_ADAPTER": f"c={archive},d={in_s3.stock}/2"}
    server = berth.serve(in_s3.base, *flags, env=env)
    texts = [text(generate(server, adapter=name)) for name in "abcd"]
    assert texts == [in_s3.texts[number] for number in (0, 1, 1, 2)]
    assert "/gone" in berth.fails(in_s3.base, "--adapter=a=/gone")


def test_sagemakers_and_djls_routes(berth, stock):
    folder, texts = stock
    server = berth.serve(folder / "base", env={"OPTION_ENABLE_LORA": "true"})
    alias = {"X-Amzn-SageMaker-Adapter-Alias": "Support"}
    reply = server.post("/adapters", json={"name": "a", "src": f"{folder}/0"}, headers=alias)
    assert answer(reply) == {"status": "Adapter Support registered"}
    query = {"name": "b", "src": f"{folder}/1", "preload": "false"}
    assert answer(server.post("/models/model/adapters", params=query))
    assert server.metric("adapter_loads_total") == 1
    assert [text(generate(server, adapter=name)) for name in "ab"] == texts[:2]

    first = answer(server.get("/adapters", params={"limit": 1}))
    assert first["adapters"] == [{"name": "a", "src": f"{folder}/0", "preload": True, "pin": False}]
    rest = answer(server.get("/adapters", params={"next_page_token": first["nextPageToken"]}))
    assert list(rest) == ["adapters"] and [each["name"] for each in rest["adapters"]] == ["b"]
    assert rest["adapters"][0].items() <= answer(server.get("/adapters/b")).items()

    assert_refused(server.post("/adapters", params=query), 409, '"b"')
    assert_refused(server.post("/adapters", params=query | {"name": "model"}), 409, "model")
    assert_refused(server.post("/adapters", json={"name": "c"}), 400, "src")
    assert_refused(server.post("/adapters", json={"name": "c", "src": "/gone"}), 400, "/gone")
    assert_refused(server.post("/adapters", params=query | {"name": "c", "pin": "true"}), 400)
    assert_refused(server.post("/adapters/a/update", json={"src": f"{folder}/base"}), 400)
    assert text(generate(server, adapter="a")) == texts[0]
    assert answer(server.post("/adapters/a/update", json={"src": f"{folder}/2", "pin": True}))
    assert text(generate(server, adapter="a")) == texts[2]
    assert answer(server.get("/adapters/a"))["pin"]

    assert answer(server.delete("/adapters/a")) == {"status": "Adapter a unregistered"}
    for reply in (generate(server, adapter="a"), server.get("/adapters/a")):
        assert_refused(reply, 404, '"a"')
    assert server.delete("/adapters/a").status_code == 404
    assert server.post("/adapters/a/update").status_code == 404


def test_vllms_routes(berth, stock):
    folder, texts = stock
    server = berth.serve(folder / "base", env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"})
    load = partial(server.post, "/v1/load_lora_adapter")
    body = {"lora_name": "org/a", "lora_path": f"{folder}/0"}
    assert load(json=body).text == "Success: LoRA adapter 'org/a' added successfully."
    assert_refused(load(json=body), 409, "org/a")
    assert load(json=body | {"lora_path": f"{folder}/1", "load_inplace": True}).ok
    assert text(generate(server, adapter="org/a")) == texts[1]
    entry = answer(server.get("/v1/models"))["data"][1]
    assert (entry["id"], entry["root"], entry["parent"]) == ("org/a", f"{folder}/1", "model")
    assert answer(server.get("/adapters/org%2Fa"))["name"] == "org/a"
    unload = partial(server.post, "/v1/unload_lora_adapter", json={"lora_name": "org/a"})
    assert unload().text == "Success: LoRA adapter 'org/a' removed successfully."
    assert_refused(unload(), 404, "org/a")


def test_management_is_off_and_then_confined(berth, on_disk, tmp_path):
    on_disk.put("a", 0)
    outside = on_disk.stock / "1"
    server = on_disk.serve(berth)
    for path in ("/adapters", "/adapters/a/update", "/v1/load_lora_adapter"):
        assert_refused(server.post(path, json={}), 403, "--enable-management")
    assert server.delete("/adapters/a").status_code == 403

    shutil.copytree(outside, tmp_path / "shelf2")
    (on_disk.folder / "link").symlink_to(outside)
    allowed = [f"--allow-source={on_disk.folder}", "--allow-source=s3://bucket/ok"]
    server = berth.serve(on_disk.base, "--enable-management", *allowed)
    for source in (
        outside,
        tmp_path / "shelf2",
        on_disk.folder / "link",
        on_disk.folder / "../shelf2",
        on_disk.folder / "gone/../../shelf2",
        "/gone",
        "s3://bucket/okay",
        "s3://bucket/ok@private",
        "s3://bucket/ok/../secret",
        "hf://org/name",
    ):
        reply = server.post("/adapters", json={"name": "x", "src": str(source)})
        assert_refused(reply, 403, "--allow-source")
    assert answer(server.post("/adapters", json={"name": "x", "src": f"{on_disk.folder}/a"}))


def test_a_long_request_on_an_old_version_holds_up_no_load(berth, tmp_path):
    for seed, name in enumerate("abc"):
        decoders.save_adapter(tmp_path / "shelf" / name, "slow", seed)
    flags = [f"--adapters={tmp_path}/shelf", "--max-adapters=3", "--enable-management"]
    server = berth.serve(decoders.save(tmp_path / "m", "slow"), *flags)
    parameters = {"max_new_tokens": 16000, "ignore_eos": True}
    body = {"inputs": PROMPT, "parameters": parameters, "adapters": "a", "stream": True}
    with server.invoke(body, stream=True):
        answer(server.post("/adapters/a/update"))
        assert generate(server, adapter="b").ok and generate(server, adapter="c").ok
        assert server.metric("generated_tokens_total") < 8000


def test_a_name_that_is_given_again_never_gets_its_old_weights(berth, in_s3):
    in_s3.put("old", 0)
    has_asked, may_answer = threading.Event(), threading.Event()

    def respond(handler):
        if "adapter_model" in handler.path:
            has_asked.set()
            may_answer.wait(60)
        handler.forward(in_s3.env["AWS_ENDPOINT_URL"])

    with s3.stand_in(respond) as proxy, ThreadPoolExecutor() as pool:
        flags = ["--enable-management", f"--allow-source={in_s3.stock}"]
        server = in_s3.serve(berth, *flags, endpoint=proxy.url)
        early = pool.submit(generate, server, adapter="old")
        assert has_asked.wait(60)
        answer(server.post("/adapters/old/update", json={"src": f"{in_s3.stock}/1"}))
        assert text(generate(server, adapter="old")) == in_s3.texts[1]
        may_answer.set()
        assert text(early.result()) == in_s3.texts[0]
        assert text(generate(server, adapter="old")) == in_s3.texts[1]
