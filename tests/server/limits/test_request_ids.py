"""Request ids, in answers and in JSON logs."""

import json
import re
from datetime import datetime

import pytest
from support.full_fleet import ADMIN_KEY, KEY
from support.server import run_stoker, wait_until


def entries(server):
    lines = server.log.split("\n")[:-1]  # the last may be half written
    return [json.loads(line) for line in lines if not line.startswith(("route ", "method "))]


def logged(server, request_id):
    return wait_until(lambda: [e for e in entries(server) if e.get("request_id") == request_id])


@pytest.mark.parametrize(
    ("path", "key", "status"),
    [("/health", KEY, 200), ("/v2", KEY, 200), ("/no", KEY, 404), ("/v1/models", "wrong", 401)],
)
def test_a_sane_id_is_echoed_and_logged(server, path, key, status):
    own = f"trace-1:{path}"
    headers = {"X-Request-Id": own, "Authorization": f"Bearer {key}"}
    reply = server.request("GET", f"{path}?secret", None, headers)
    assert (reply.status, reply.headers.get_all("x-request-id")) == (status, [own])
    wait_until(lambda: logged(server, own)[-1]["level"] == "DEBUG")  # after a refusal's line
    entry = logged(server, own)[-1]
    assert {
        "level": "DEBUG",
        "method": "GET",
        "path": path,
        "status": status,
    }.items() <= entry.items()
    assert datetime.fromisoformat(entry["time"]).tzinfo is not None
    assert not re.search(f"secret|{KEY}|{ADMIN_KEY}", server.log)


def test_any_other_id_is_replaced_by_a_new_one(server):
    given = ["", "a b", 'a"b', "é", "<a>", "a" * 129]
    made = {
        server.request("GET", "/health", None, {"X-Request-Id": each}).headers["x-request-id"]
        for each in given
    }
    assert len(made) == len(given)
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in made)


def test_a_stream_has_one_id_at_the_router_and_at_its_worker(fleet):
    reply = fleet.router.post("/v1/completions", model="tiny", prompt="a", stream=True)
    own = reply.headers["x-request-id"]
    assert logged(fleet.router, own)[-1]["path"] == "/v1/completions"
    assert logged(fleet.worker, own)[-1]["path"] == "/stoker/v1/generate"


def test_a_failure_to_start_is_json_too():
    result = run_stoker("triton-worker", "--log-format", "json")
    entry = json.loads(result.stderr)
    assert (result.returncode, entry["level"]) == (1, "ERROR")
    assert "--triton" in entry["message"]
