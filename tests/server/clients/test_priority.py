import pytest

MESSAGES = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": MESSAGES,
    "/v1/messages": MESSAGES,
    "/v1/responses": {"input": "a", "max_output_tokens": 16},
}


@pytest.mark.parametrize("path", BODIES)
def test_every_api_takes_a_priority(server, path):
    assert server.post(path, model="tiny", **BODIES[path], priority=-5).status == 200
    refused = server.post(path, model="tiny", **BODIES[path], priority=2**31)
    assert refused.status == 400
    assert "priority must be an integer of at most 32 bits" in refused.text
