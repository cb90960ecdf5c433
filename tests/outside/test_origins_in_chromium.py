"""What pages of other origins can do to a server without a key, in Chromium."""

import json
import shutil
import socket

import pytest
from support.mock_openai import MockOpenAI
from support.routing import CHAT, Router, Worker
from support.server import PATIENCE, wait_until

pytestmark = pytest.mark.outside

BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "ignore_eos": True}
OWN_NAMES = "127.0.0.1", "localhost", "127.0.0.2", socket.gethostname()
FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-quic"),
    "--no-proxy-server",
    "--host-resolver-rules="
    + "".join(f"MAP {name} 127.0.0.1, " for name in ("*.test", *OWN_NAMES))
    + "MAP * ~NOTFOUND",
]
STREAM = """async ([url, body]) => {
  const headers = { "Content-Type": "application/json", Authorization: "Bearer none" };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
  let text = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) text += piece;
  return { status: response.status, id: response.headers.get("x-request-id"), text };
}"""
# These need no preflight, so the browser sends them whatever CORS says.
BLIND = """async ([url, body]) => {
  await fetch(url, { method: "POST", mode: "no-cors", body: JSON.stringify(body), ...OPTIONS });
}"""
FORM = """([url, body]) => {
  const form = Object.assign(document.createElement("form"), {
    action: url, method: "POST", enctype: "text/plain",
  });
  // Sent as NAME=VALUE, which is the body's JSON with "user": "=".
  const name = JSON.stringify({ ...body, user: "" }).slice(0, -2);
  form.append(Object.assign(document.createElement("input"), { name, value: '"}' }));
  document.body.append(form);
  form.submit();
}"""


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


@pytest.fixture(scope="module")
def site():
    """The port of a web site, to which every name under .test leads."""
    with MockOpenAI("none", pages={"/": {}}) as running:
        yield running.url.rpartition(":")[2]


@pytest.fixture(scope="module")
def servers(tiny_llama, site):
    flags = "--allowed-origins", json.dumps([f"http://friend.test:{site}"])
    with Worker(tiny_llama, *flags) as worker, Router([worker], *flags) as router:
        yield {"worker": worker, "router": router}


@pytest.fixture(params=["worker", "router"])
def server(request, servers):
    return servers[request.param]


@pytest.fixture
def new_tokens(servers):
    """How many the worker has generated during the test."""
    before = servers["worker"].metric("generation_tokens_total")
    return lambda: servers["worker"].metric("generation_tokens_total") - before


def send_blindly(page, url):
    """Three requests. Without a referrer, the second has `Origin: null`."""
    for options in ("{}", '{ referrerPolicy: "no-referrer" }'):
        page.evaluate(BLIND.replace("OPTIONS", options), [url, BODY])
    with page.expect_response(url) as posted:
        page.evaluate(FORM, [url, BODY])
    posted.value.finished()
    return posted.value.status


def test_a_page_on_an_allowed_origin_streams_a_chat(page, server, site, new_tokens):
    page.goto(f"http://friend.test:{site}")
    answer = page.evaluate(STREAM, [server.url + CHAT, BODY | {"stream": True}])
    assert (answer["status"], len(answer["id"])) == (200, 32)
    assert answer["text"].count("chat.completion.chunk") > 2
    assert answer["text"].endswith("data: [DONE]\n\n")
    wait_until(lambda: new_tokens() == 20)
    refused = page.evaluate(STREAM, [server.url + CHAT, BODY | {"n": 0}])
    assert json.loads(refused["text"])["error"]["param"] == "n"


def test_a_page_on_another_origin_cannot_start_one(page, server, site, new_tokens):
    from playwright.sync_api import Error

    page.goto(f"http://foe.test:{site}")
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate(STREAM, [server.url + CHAT, BODY])
    assert send_blindly(page, server.url + CHAT) == 403
    assert new_tokens() == 0


def test_the_same_page_starts_three_where_every_origin_is_allowed(page, servers, site, new_tokens):
    with Router([servers["worker"]], "--allowed-origins", "*") as router:
        page.goto(f"http://foe.test:{site}")
        assert send_blindly(page, router.url + CHAT) == 200
        wait_until(lambda: new_tokens() == 60)


def test_a_rebound_name_is_refused(page, server, new_tokens):
    origin = f"http://foe.test:{server.port}"
    page.goto(f"{origin}/version")  # to the browser, the site's page and the server are one origin
    answer = page.evaluate(STREAM, [CHAT, BODY])
    assert answer["status"] == 403
    assert f"--allowed-origins {origin}" in answer["text"]
    assert send_blindly(page, origin + CHAT) == 403
    assert new_tokens() == 0


@pytest.mark.parametrize("name", OWN_NAMES)
def test_the_status_page_chats_under_the_servers_own_names(page, server, name):
    page.goto(f"http://{name}:{server.port}")
    page.get_by_role("textbox", name="Message").fill("Hi")
    with page.expect_response(f"**{CHAT}") as chat:
        page.keyboard.press("Enter")
    assert chat.value.status == 200
