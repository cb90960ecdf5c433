"""The page at `/`, in Chromium. test_chat_page.py has more of its chat."""

import re
from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest
from support.browser import chromium, expect, last_posted, say, watched_page
from support.dashboard import infer
from support.embedders import save_pooled_model
from support.mock_openai import MockOpenAI
from support.repositories import write_common_models
from support.routing import COMPLETIONS, Router, Worker, fresh_tokens
from support.server import Server, read_reply, wait_until
from support.tiny import endless_copy

pytestmark = pytest.mark.outside

KEY = "open-sesame"
MARKUP = '<img src=x onerror="document.title=1"> & \\ <b>"bold"</b>'
LANGUAGE_TILES = ["Throughput", "Time to first token", "Requests", "Queue", "Cache use", "Hit rate"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page
        page.check()


@pytest.fixture(scope="module")
def worker(tiny_llama, tmp_path_factory):
    with Worker(endless_copy(tiny_llama, tmp_path_factory.mktemp("page") / "model")) as running:
        yield running


def tile(page, figure):
    return page.locator(f"#tiles [data-figure={figure}] .value")


def cell(page, name, figure):
    row = page.locator("#rows tr").filter(has=page.get_by_text(name, exact=True))
    return row.locator(f"[data-figure={figure}] .value")


def tile_titles(page):
    return page.locator("#tiles h2:visible")


def test_a_worker_and_its_router_show_the_traffic(page, worker):
    with Router([worker]) as router:
        for server, name in [(router, worker.url), (worker, "tiny")]:
            page.goto(server.url)
            expect(tile_titles(page)).to_have_text(LANGUAGE_TILES)
            expect(tile(page, "ttft")).to_have_text("–")

            # Of twice 80 tokens, two blocks are found the second time.
            prompt = fresh_tokens(80)
            for _ in range(2):
                server.complete(prompt=prompt, max_tokens=20, ignore_eos=True)
            expect(cell(page, name, "tokens")).to_have_text(re.compile("[1-9]"))
            expect(cell(page, name, "hits")).to_have_text("40%")
            expect(tile(page, "hits")).to_have_text("40%")
            expect(cell(page, name, "ttft")).to_have_text(re.compile(r"^[\d.]+ m?s$"))

            body = {"prompt": fresh_tokens(100), "max_tokens": 400, "ignore_eos": True}
            with worker.switched("slow"):
                with worker.switched("hold"):
                    sent = [server.send("POST", COMPLETIONS, body) for _ in range(3)]
                    expect(cell(page, name, "waiting")).to_have_text("3")
                expect(cell(page, name, "usage")).to_have_text(re.compile("[1-9].*%"))
            assert [read_reply(each).status for each in sent] == [200] * 3
            chart = page.locator("#tiles [data-figure=waiting] .line")
            assert chart.evaluate("line => line.getBBox().height") == pytest.approx(3 / 4)

        page.set_viewport_size({"width": 340, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_quantiles_cover_what_is_new_and_start_over_with_the_process(page, worker):
    name = 'a "b", c="\\}'
    registry = CollectorRegistry()
    started_at = Gauge("process_start_time_seconds", "", registry=registry)
    family = "vllm:time_to_first_token_seconds"
    times = Histogram(family, "", ["model_name"], registry=registry, buckets=[0.1, 0.5, 2.5])
    times.labels(name).observe(100)  # before the page was opened
    page.route("**/metrics", lambda route: route.fulfill(body=generate_latest(registry)))
    page.goto(worker.url)
    expect(cell(page, name, "ttft")).to_have_text("–")

    for seconds in [0.05] * 2 + [0.2] * 6 + [1] * 2:
        times.labels(name).observe(seconds)
    expect(cell(page, name, "ttft")).to_have_text("300 ms")  # halfway through the second bucket
    expect(page.get_by_text("median;")).to_have_text("median; p95 2 s")

    started_at.set(1)
    expect(cell(page, name, "ttft")).to_have_text("–")


def test_the_chat_box_streams_stops_and_shows_errors(page, worker):
    def num_aborted():
        return worker.metric("request_success_total", finished_reason="abort")

    before = num_aborted()
    page.goto(worker.url)
    with worker.switched("slow"):
        say(page, "Hello")
        expect(page.locator(".assistant .text")).not_to_be_empty()
        expect(page.get_by_role("button", name="Send")).to_be_disabled()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant .note")).to_contain_text("stopped")
        wait_until(lambda: num_aborted() == before + 1)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy answer").click()
    expect(page.get_by_role("button", name="Copy answer")).to_have_text("Copied")
    partial = page.evaluate("navigator.clipboard.readText()")

    too_long = "é" * 600
    say(page, too_long)
    expect(page.get_by_role("alert")).to_contain_text("512")
    expect(page.get_by_role("textbox", name="Message")).to_have_value(too_long)

    say(page, "Again")
    expect(page.locator(".assistant .note").nth(1)).to_contain_text("tokens in")
    expect(page.get_by_role("alert")).to_be_hidden()
    last = last_posted(page)
    assert [message["content"] for message in last["messages"]] == ["Hello", partial, "Again"]

    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("log")).to_be_empty()


def test_names_problems_and_answers_stay_text(page):
    def answer(handler, _):
        choice = {"index": 0, "delta": {"content": MARKUP}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        handler.stream([{"choices": [choice]}, {"choices": [], "usage": usage}])

    with MockOpenAI("plain") as plain, MockOpenAI(MARKUP) as odd, Router([plain, odd]) as router:
        odd.misbehave = answer
        page.goto(router.url)
        expect(page.locator("#rows .note")).to_have_text(["openai · plain", f"openai · {MARKUP}"])
        page.get_by_label("Model", exact=True).select_option(MARKUP)
        say(page, MARKUP)
        expect(page.locator(".assistant .note")).to_contain_text(odd.url)
        expect(page.locator(".user, .assistant .text")).to_have_text([MARKUP, MARKUP])

        workers = router.get("/workers").json
        workers["workers"][1] |= {"healthy": False, "problem": MARKUP}
        page.route("**/workers", lambda route: route.fulfill(json=workers))
        expect(page.locator("#rows .note").last).to_have_text(f"Out: {MARKUP}")
        expect(page.locator("#role")).to_contain_text("1 of 2 up")
        assert page.locator("img, b").count() == 0


def test_a_locked_server_that_loads_serves_and_goes_away(page, tiny_llama):
    locked = Worker(tiny_llama, "--api-key", KEY, wait=False)
    with ExitStack() as running:
        with locked.switched("hold-loading"):
            running.enter_context(locked)
            assert page.goto(locked.url).status == 401
            for key, problem in [("wrong", "wrong"), ("ключ", "cannot send")]:
                page.get_by_label("API key").fill(key)
                page.keyboard.press("Enter")
                expect(page.get_by_role("alert")).to_contain_text(problem)
            page.keyboard.type(KEY)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text("still loading")
            expect(page.locator("#chat")).to_be_hidden()
        expect(page.get_by_role("status")).to_have_text("Ready")
        say(page, "Hello")
        expect(page.locator(".assistant .note")).to_contain_text("tokens in")
    expect(page.get_by_role("status")).to_have_text("Unreachable")
    assert not any(KEY in request.url for request in page.requests)
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.parametrize("kind", ["tensor", "embedding"])
def test_a_server_without_a_language_model_shows_what_applies(page, tmp_path, kind):
    if kind == "tensor":
        write_common_models(tmp_path)
        flags = "--model-repository", tmp_path
    else:
        flags = save_pooled_model(tmp_path), "--served-model-name", "scores"
    with Server(*flags) as server:
        page.goto(server.url)
        expect(tile_titles(page)).to_have_text(["Requests", "Latency", "Queue"])
        if kind == "tensor":
            infer(server)
        else:
            assert server.post("/v1/embeddings", input="text").status == 200
        expect(cell(page, "scores", "latency")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
        expect(page.get_by_role("status")).to_have_text("Ready")
        expect(page.locator("#chat")).to_be_hidden()

        with Router([server]) as router:
            page.goto(router.url)
            expect(cell(page, server.url, "requests")).to_have_text("0")  # from the second poll on
            expect(tile_titles(page)).to_have_text(["Requests"])
            assert page.locator("#chat").is_hidden()
