"""A fleet in the middle of an upgrade."""

import sys

from support.embedders import save_reranker
from support.gateway import Exchange, PickingRouter, endpoint_of
from support.image_files import noise, said
from support.routing import CHAT, Router
from support.server import Server

# It has the first release's version and refuses presets, but serves all else it must not be sent.
AS_FIRST_RELEASE = [
    sys.executable,
    "-c",
    "import stoker.version as v; v.VERSION = '0.1.0'; import stoker.protocol.request as r; "
    "r.PRESETS = (); import stoker.cli.main as m; m.main()",
]
BODY = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}


def test_a_request_goes_only_to_workers_whose_release_knows_its_parameters(tiny_llama):
    with (
        Server(tiny_llama, program=AS_FIRST_RELEASE) as old,
        Server(tiny_llama) as new,
        Router([old, new], "--policy", "round-robin") as router,
    ):

        def workers(**fields):
            return {router.post(CHAT, **BODY, **fields).headers["x-stoker-worker"] for _ in "abcd"}

        assert workers() == {old.url, new.url}
        assert workers(bad_words=["b"]) == workers(truncate_prompt_tokens=4) == {new.url}
        assert workers(priority=-1) == {new.url}
        assert workers(priority=0, presence_penalty=0) == {old.url, new.url}
        new.process.kill()
        router.wait_for(new, healthy=False)
        reply = router.post(CHAT, messages=[said("user", noise(0))])
        assert "workers do not support images" in reply.error["message"]


def test_a_new_route_goes_only_to_workers_that_have_it(tmp_path):
    body = {"model": save_reranker(tmp_path).name, "input": "a"}
    flags = tmp_path, "--served-model-name", body["model"]
    with (
        Server(*flags, program=AS_FIRST_RELEASE) as old,
        Server(*flags) as new,
        PickingRouter([old, new]) as router,
    ):
        for _ in "abcd":
            assert router.post("/classify", **body).headers["x-stoker-worker"] == new.url
            with Exchange(router) as exchange:
                assert exchange.request("/classify", body).endpoints == [endpoint_of(new)]
