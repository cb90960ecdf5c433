"""Schemathesis finds no 5xx on a worker or on a router."""

import copy
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.full_fleet import KEY, full_fleet
from support.server import PATIENCE, environment
from support.valid_bodies import VALID, places

pytestmark = pytest.mark.fuzz

HOOKS = Path(__file__).with_name("openapi_hooks.py")
ODD_VALUES = [
    None,
    True,
    -1,
    2**70,
    0.5,
    "INFINITY",
    "",
    "\0",
    "é" * 200,
    [],
    [[]],
    [None],
    {},
    {"": {}},
]


@pytest.fixture(scope="module")
def fleet(tiny_llama, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("full-fleet"), ["--trust-request-chat-template"]
    with full_fleet(tiny_llama, folder, router_flags=flags) as running:
        yield running


@pytest.mark.parametrize("role", ["worker", "router"])
def test_no_request_gets_5xx(fleet, role, seconds, tmp_path):
    server, statuses = getattr(fleet, role), tmp_path / "statuses"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    # Never the admin key: with it, the router would connect to whatever URL was generated.
    command += ["--header", f"Authorization: Bearer {KEY}", "--checks", "not_a_server_error"]
    command += ["--phases", "coverage,fuzzing", "--max-time", str(seconds), "--no-shrink"]
    command += ["--request-timeout", str(PATIENCE), "--suppress-health-check", "all"]
    command += ["--continue-on-failure", "--warnings", "off", "--output-truncate", "false"]
    variables = environment(
        SCHEMATHESIS_HOOKS=HOOKS, FUZZ_STATUSES=statuses, PYTHONPATH=HOOKS.parents[1]
    )
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    log = fleet.worker.log + fleet.router.log
    assert result.returncode == 0, result.stdout + result.stderr + log
    assert "Traceback" not in log  # a stream that fails has had its 200 already

    answers = [line.split() for line in statuses.read_text().splitlines()]
    served = {path for status, path in answers if status == "200"}
    assert {"/v1/chat/completions", "/v1/completions", "/v1/embeddings"} <= served
    counts = Counter(status for status, _ in answers)
    assert max(counts) < "500"
    print(f"\n{role}: {len(answers)} requests, {dict(sorted(counts.items()))}")


@pytest.mark.parametrize("role", ["worker", "router"])
def test_no_odd_value_at_any_depth_gets_5xx(fleet, role):
    server, failures, count = getattr(fleet, role), [], 0
    for path in VALID.keys() & server.get("/openapi.json").json["paths"].keys():
        body = copy.deepcopy({"model": "tiny"} | VALID[path])
        assert server.post(path, **body).status == 200, path
        for holder, key in list(places(body)):
            usual = holder[key]
            for holder[key] in ODD_VALUES:
                text = json.dumps(body).replace('"INFINITY"', "1e999")
                count += 1
                if (reply := server.request("POST", path, text)).status >= 500:
                    failures.append(f"{path} {key}={holder[key]!r:.20}: {reply.text}")
            holder[key] = usual
    assert not failures, "\n".join([*failures, fleet.worker.log, fleet.router.log])
    print(f"\n{role}: {count} odd values")
