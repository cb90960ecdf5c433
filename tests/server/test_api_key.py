"""Which keys open a server. limits/test_route_table.py checks which routes need one."""

import openai
import pytest
from support.server import Server


@pytest.fixture(scope="module")
def locked(tiny_llama):
    with Server(tiny_llama, "--api-key", "first-key", "--api-key", "second-key\n") as running:
        yield running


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
