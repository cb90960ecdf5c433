import re
import sys

import pytest
from support import route_table
from support.full_fleet import full_fleet


@pytest.fixture(scope="session")
def fleet(tiny_llama, tmp_path_factory):
    """Logs each request, as JSON."""
    folder = tmp_path_factory.mktemp("full-fleet")
    (config := folder / "config.yaml").write_text("log-format: json\nlog-level: debug\n")
    program = [sys.executable, "-P", route_table.__file__]
    options = {"program": program, "router_flags": ["--ext-proc-port", 0]}
    with full_fleet(tiny_llama, folder, "--config", config, **options) as running:
        yield running


@pytest.fixture(params=["worker", "router"])
def server(request, fleet):
    return getattr(fleet, request.param)


@pytest.fixture
def routes(server):
    """Each route's method, and a path that it matches."""
    found = []
    for method, pattern in re.findall(r"^route (\w+) (.+)$", server.log, re.MULTILINE):
        path = re.sub(r"\(\?P<name>.*?\)|\{.*?\}", "echo", pattern)
        versions = r"\(\?:/versions/.*?\)\?"
        found += {(method, re.sub(versions, each, path)) for each in ("", "/versions/1")}
    return found
