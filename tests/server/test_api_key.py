"""With a key set, every route but the probes needs it."""

import re

import openai
import pytest
from support.server import Server


@pytest.fixture(scope="module")
def locked(tiny_llama):
    with Server(tiny_llama, "--api-key", "first-key", "--api-key", "second-key\n") as running:
        yield running


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_route_but_the_probes_is_closed(locked):
    paths = locked.request("GET", "/openapi.json", headers=bearer("first-key")).json["paths"]
    routes = [(m.upper(), re.sub("{.*}", "x", path)) for path in paths for m in paths[path]]
    assert ("POST", "/tokenize") in routes
    routes += [("GET", path) for path in ("/docs", "/openapi.json", "/health/x", "//v1/models")]
    opened = {path for method, path in routes if locked.request(method, path).status != 401}
    assert opened == {"/health", "/metrics"}


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer first", "Bearer first-key2", "Basic first-key", "Bearer é"]
)
def test_a_wrong_key_gets_401(locked, header):
    reply = locked.request("GET", "/v1/models", headers={"Authorization": header})
    assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")


def test_each_key_works_in_the_client_and_none_is_logged(locked, tiny_llama):
    with pytest.raises(openai.AuthenticationError):
        locked.client.models.list()
    for key in ("first-key", "second-key"):
        client = locked.client.with_options(api_key=key)
        assert client.completions.create(model=str(tiny_llama), prompt="a").usage.completion_tokens
        assert key not in locked.log
