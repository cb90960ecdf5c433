"""Images' URLs, against a host on loopback. It is allowed as 127.0.0.1, and not as localhost."""

import asyncio
import time

import pytest
from support.image_files import ImageHost, data_url, linked, noise, said, saved

from stoker.config.media import checked_domains
from stoker.multimodal import fetch
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.request import ChatPrompt

FILE = saved(noise(0))


def endless(handler):
    handler.begin(200, {})
    while True:
        handler.wfile.write(bytes(2**20))


def trickling(handler):
    handler.begin(200, {})
    while True:
        handler.wfile.write(b"a")
        time.sleep(0.02)


@pytest.fixture(scope="module")
def host():
    pages = {"/a": FILE, "/moved": "a", "/loop": "/loop", "/local": "file:///a"}
    pages |= {"/endless": endless, "/slow": trickling, "/large": bytes(5 * 2**20)}
    pages["/cut"] = lambda handler: handler.begin(200, {"Content-Length": "9"})
    with ImageHost(pages) as running:
        pages["/away"] = f"http://localhost:{running.port}/secret"
        yield running


def inlined(*urls, domains=("127.0.0.1",)):
    prompt = ChatPrompt([said("user", *map(linked, urls))])
    fetched = asyncio.run(fetch.ImageFetcher(domains).inline(prompt))
    return [part["image_url"]["url"] for part in fetched.messages[0]["content"]]


def test_a_url_is_fetched_once_with_nothing_of_the_environment(host, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login a password b")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("http_proxy", host.url)  # a proxy would be asked for the whole URL
    monkeypatch.setenv("no_proxy", "")
    host.requests.clear()
    url = f"{host.url}/moved"
    assert inlined(url, "data:,kept", url) == [data_url(FILE), "data:,kept", data_url(FILE)]
    assert [path for path, _ in host.requests] == ["/moved", "/a"]
    assert not any(each["Cookie"] or each["Authorization"] for _, each in host.requests)


def test_without_domains_nothing_is_fetched(host):
    assert inlined(f"{host.url}/a", domains=()) == [f"{host.url}/a"]


@pytest.mark.parametrize(
    ("urls", "words"),
    [
        ("{own}/a http://localhost:{port}/secret", "image 2 is at 'localhost', which is not in"),
        ("http://127.0.0.1@localhost:{port}/secret", "is at 'localhost'"),
        ("http://localhost:{port}/secret#@127.0.0.1", "is at 'localhost'"),
        ("{own}/away", "is redirected to 'localhost', which is not in"),
        ("{own}/local", "is redirected to a URL that is not http"),
        ("file://127.0.0.1/a", "not http"),
        ("http://[", "not valid"),
        ("{own}/loop", "limit of 5 times"),
        ("{own}/none?key=secret", "127.0.0.1 answered 404"),
        ("{own}/cut", "cut off"),
        ("{own}/endless", "limit of .* bytes"),
        ("{own}/large " * 3, "limit of .* bytes"),
        ("{own}/a " * 101, "101 images to fetch"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_refused(host, urls, words):
    with pytest.raises(RequestError, match=words) as refusal:
        inlined(*urls.format(own=host.url, port=host.port).split())
    assert "secret" not in str(refusal.value)
    assert "/secret" not in [path for path, _ in host.requests]


def test_a_slow_host_is_given_up(host, monkeypatch):
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"within the limit of 0\.1 s"):
        inlined(f"{host.url}/slow")


def test_the_operators_list():
    assert checked_domains([" A.Example.", "[0::1]"]) == ("a.example", "::1")
    for wrong in (["https://a.example"], ["*.example"], ["a.example:80"], [""], "a.example"):
        with pytest.raises(StokerError, match="host names"):
            checked_domains(wrong)
