"""The status page in a real browser, and what else tells operators what is running."""

import hashlib
import shutil

import pytest
from playwright.sync_api import expect
from support import decoders
from support.server import answer, assert_refused, wait_until

MARKUP = "<img src=x onerror=alert(1)>"


def version_of(folder):
    files = [folder / "adapter_config.json", folder / "adapter_model.safetensors"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def test_the_page(berth, tmp_path, browser):
    folder = decoders.save(tmp_path / "m")
    decoders.save_adapter(folder / "adapters" / MARKUP)
    decoders.save_adapter(tmp_path / "more/cold")
    server = berth.serve(folder, "--api-key=secret", f"--adapters={tmp_path}/more")
    assert [server.get(path).status_code for path in ("/status", "/status.json")] == [401, 401]
    headers = {"Authorization": "Bearer secret", "X-Request-Id": MARKUP}
    assert server.invoke({"inputs": "a", "adapters": "private"}, headers=headers).status_code == 404

    expect.set_options(timeout=60_000)
    page, asked, faults = browser.new_page(), set(), []
    page.on("request", lambda request: asked.add(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(f"{server.url}/status")
    expect(page.locator("#state")).to_have_text("The API key is needed")
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#state")).to_have_text("Ready")
    expect(page.locator("#models")).to_contain_text("text-generation")
    expect(page.locator("#memory")).to_contain_text("KV cache")
    rows = page.locator("#adapters tr")
    expect(rows.filter(has_text="cold")).to_contain_text("Not loaded")
    expect(rows.filter(has_text=MARKUP)).to_contain_text(
        version_of(folder / "adapters" / MARKUP)[:12]
    )
    expect(page.locator("#errors")).to_contain_text(MARKUP)
    assert "private" not in page.inner_text("#errors")

    expect(page.get_by_label("Path")).to_have_value("/v1/chat/completions")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#outcome")).to_contain_text("200 in")
    page.get_by_label("Path").fill("/invocations")
    page.get_by_label("Body").fill(
        f'{{"inputs": "{MARKUP}", "parameters": {{"return_full_text": true}}}}'
    )
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#reply")).to_contain_text(MARKUP)
    expect(page.locator("figure", has_text="Mean latency")).not_to_contain_text("peak 0")
    assert not page.locator("img").count() and not faults
    assert all(url.startswith(server.url) for url in asked)
    page.screenshot(path=tmp_path / "status.png", full_page=True)
    server.kill()
    expect(page.locator("#state")).to_have_text("No answer from the server")


def test_an_adapters_live_version_and_its_series(berth, tmp_path):
    decoders.save_adapter(first := tmp_path / "all/a")
    for number in range(103):
        shutil.copytree(first, tmp_path / f"all/{number}")
    flags = [f"--adapters={tmp_path}/all", "--adapter-refresh=300ms"]
    server = berth.serve(decoders.save(tmp_path / "m"), *flags)
    assert "version" not in answer(server.get("/adapters/a"))
    for name in ["a", "a", "unknown", *map(str, range(103))]:
        decoders.generate(server, count=1, adapter=name)
    old = version_of(first)
    assert answer(server.get("/adapters/a"))["version"] == old
    decoders.save_adapter(first, seed=2)
    wait_until(lambda: answer(server.get("/adapters/a"))["version"] == version_of(first) != old)

    assert server.metric("adapter_requests_total", adapter="a", status=200) == 2
    assert server.metric("adapter_request_seconds_count", adapter="(others)") == 4
    text = server.get("/metrics").text
    assert text.count("berth_adapter_requests_total{") == 101 and "unknown" not in text


def test_a_request_that_fails_early_counts_under_its_model(berth):
    server = berth.model("InPlace", "--max-request-size=1KB")
    server.post("/v1/chat/completions", data="{")
    server.post("/v2/models/model/infer", data=" " * 2000)
    server.post("/v2/models/other/infer", json={})
    server.post("/nowhere")
    assert [server.metric("errors_total", model=name) for name in ("model", "")] == [2, 2]


@pytest.mark.parametrize(
    "path, wanted",
    [
        ("/invocation", "/invocations"),
        ("/v1/chat/completion", "/v1/chat/completions"),
        ("/chat/completions", "/v1/chat/completions"),
        ("/v2/model/iris/infer", "/v2/models/NAME/infer"),
        ("/Status/", "/status"),
        ("/zzz", "/invocations or /v2/models/NAME/infer"),
    ],
)
def test_a_404_suggests_the_nearest_route(shared, path, wanted):
    assert_refused(shared("InPlace").post(path), 404, f"try {wanted}")
