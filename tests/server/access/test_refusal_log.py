"""Refusals are logged with their cause, and no line holds a client's text."""

import json
import logging
import re
import sys

import grpc
import pytest
from support.access import INFER, bearer
from support.mock_openai import MockOpenAI
from support.routing import CHAT, COMPLETIONS, Router
from support.server import PATIENCE, wait_until

from stoker.server.middleware import request_log

SECRET = "zebra"  # as harmless as the name of a field
KSERVE = "/inference.GRPCInferenceService"
# Its /tokenize fails as a bug would, with the prompt in the exception and in its cause.
WITH_A_BUG = """
import stoker.cli.main, stoker.router.router
async def tokenize(self, *arguments):
    try:
        raise KeyError(repr(arguments))
    except KeyError as error:
        raise ExceptionGroup(str(error), [ValueError(repr(arguments))]) from error
stoker.router.router.Router.tokenize = tokenize
stoker.cli.main.main()
"""


@pytest.fixture(scope="module")
def router():
    flags = "--api-key", "k", "--grpc-port", 0, "--log-format", "json"
    program = [sys.executable, "-c", WITH_A_BUG]
    with MockOpenAI("m") as worker, Router([worker], *flags, program=program) as running:
        running.api_key, running.worker = "k", worker
        yield running
        assert SECRET not in running.log


def logged(router, **wanted):
    def find():
        entries = map(json.loads, router.log.splitlines())
        return next((each for each in entries if wanted.items() <= each.items()), None)

    entry = wait_until(find)
    assert SECRET not in router.log
    return entry


@pytest.mark.parametrize(
    ("path", "body", "route", "status", "field"),
    [
        (COMPLETIONS, {"prompt": SECRET, "temperature": SECRET}, COMPLETIONS, 400, "temperature"),
        (COMPLETIONS, {"prompt": "a", SECRET: 1}, COMPLETIONS, 400, "*"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, COMPLETIONS, 400, "best_of"),
        (COMPLETIONS, {"prompt": "a", "model": SECRET}, COMPLETIONS, 404, "model"),
        (CHAT, {"messages": [SECRET]}, CHAT, 400, "messages"),
        ("/v1/messages", f'{{"{SECRET}'.encode(), "/v1/messages", 400, None),
        (f"/v1/{SECRET}?{SECRET}", {}, "/v1/*", 404, None),
        (f"/v2/models/{SECRET}/infer", {}, "/v2/models/*/infer", 404, None),
    ],
)
def test_a_refusal_is_logged_without_its_text(router, path, body, route, status, field):
    reply = router.request("POST", path, body)
    assert reply.status == status
    entry = logged(router, request_id=reply.headers["x-request-id"], status=status)
    assert (entry["route"], entry["field"]) == (f"POST {route}", field)
    assert entry["message"].startswith(f"Refused POST {route} with {status}: {entry['error']}")


def test_a_wrong_key_and_a_huge_head_are_logged(router):
    router.request("GET", f"/v1/responses/{SECRET}", None, bearer(SECRET))
    logged(router, route="GET /v1/responses/*", status=401, error="Unauthorized")
    assert router.request("GET", "/", None, {"x": SECRET * 14_000}).status == 431
    logged(router, status=431)


@pytest.mark.parametrize("status", [400, 500])
def test_a_workers_error_reaches_the_client_and_not_the_log(router, status):
    error = {"error": {"message": SECRET, "param": SECRET, "code": SECRET}}
    router.worker.misbehave = lambda handler, body: handler.reply(status, error)
    reply = router.post(COMPLETIONS, prompt=SECRET, seed=status)
    assert SECRET in reply.text
    logged(router, request_id=reply.headers["x-request-id"], status=reply.status)


def test_a_traceback_has_frames_and_types_but_no_messages(router):
    assert router.post("/tokenize", prompt=SECRET).status == 500
    text = logged(router, level="ERROR")["exception"]
    kinds = re.findall(r"^(\w+) \(message withheld\)", text, re.MULTILINE)
    assert kinds == ["KeyError", "ValueError", "ExceptionGroup"]
    assert "in tokenize" in text


def test_grpc_refusals_are_logged(router):
    with grpc.insecure_channel(router.grpc_address) as channel:
        for method, key, route, status in (
            (f"/{SECRET}/{SECRET}", SECRET, "*", 401),
            (f"{KSERVE}/ModelMetadata", SECRET, f"{KSERVE}/ModelMetadata", 401),
            (f"{KSERVE}/ModelMetadata", "k", f"{KSERVE}/ModelMetadata", 404),
        ):
            named = b"\n%c%s" % (len(SECRET), SECRET.encode())
            with pytest.raises(grpc.RpcError):
                channel.unary_unary(method)(named, PATIENCE, [("authorization", f"Bearer {key}")])
            logged(router, route=f"gRPC {route}", status=status)


@pytest.fixture
def lines(caplog, monkeypatch):
    monkeypatch.setattr(request_log, "_rate_limit", request_log._RateLimit())
    caplog.set_level(logging.INFO, request_log.logger.name)
    return lambda: [each.message for each in caplog.records if each.name == request_log.logger.name]


def test_a_flood_is_counted_and_hides_no_other_kind(serve, lines):
    server = serve()
    for _ in range(50):
        server.post(INFER)
    server.request("POST", INFER, {}, {"Origin": "https://foe.example"})
    wait_until(lambda: len(lines()) > request_log.MAX_LINES_OF_A_KIND)
    assert lines()[request_log.MAX_LINES_OF_A_KIND :] == [
        "Refused POST /v2/models/*/infer with 403: ForeignOriginError "
        "(45 earlier refusals were not logged)"
    ]


def test_a_flood_of_every_kind_is_bounded_until_the_next_window(lines):
    for number in range(1000):
        request_log.log_refusal(f"GET /{number}", 404, request_log.Cause())
    assert len(lines()) == request_log.MAX_LINES
    request_log._rate_limit._ends_at -= request_log.WINDOW_SECONDS
    request_log.log_refusal("GET /0", 404, request_log.Cause())
    assert lines()[-1].endswith("(900 earlier refusals were not logged)")
