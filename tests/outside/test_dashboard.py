"""The Grafana dashboard's queries, put to a real Prometheus that scrapes a worker and a router."""

import json
import math
import re
import shutil
import socket
import subprocess
import urllib.parse

import pytest
from support.dashboard import TARGETS, VARIABLES, infer, worker_and_router
from support.routing import fresh_tokens
from support.server import Endpoint, wait_until

pytestmark = pytest.mark.outside

GRAFANA_VALUES = {"$job": "stoker", "$instance": ".*", "$model": ".*", "$__rate_interval": "5m"}


class Prometheus(Endpoint):
    def __init__(self, port):
        self.port = port

    def query(self, expression):
        for variable, value in GRAFANA_VALUES.items():
            expression = expression.replace(variable, value)
        reply = self.get("/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        assert reply.status == 200, (expression, reply.text)
        return reply.json["data"]["result"]


@pytest.fixture
def scraped(tiny_llama, tmp_path):
    if shutil.which("prometheus") is None:
        pytest.skip("prometheus is not on PATH")
    with worker_and_router(tiny_llama, tmp_path / "repository") as (worker, router):
        targets = [f"127.0.0.1:{server.port}" for server in (worker, router)]
        job = {"job_name": "stoker", "static_configs": [{"targets": targets}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        log = tmp_path / "log"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = ["prometheus", f"--web.listen-address=127.0.0.1:{port}"]
        with (
            log.open("w") as output,
            subprocess.Popen(command, cwd=tmp_path, stderr=output) as process,
        ):
            try:
                wait_until(
                    lambda: "ready to receive" in log.read_text() or process.poll() is not None
                )
                assert process.poll() is None, log.read_text()
                yield router, Prometheus(port)
            finally:
                process.kill()


def test_every_query_has_data_and_the_labels_of_its_legend(scraped):
    router, prometheus = scraped

    def wait_for_scrapes():
        def counts():
            return [float(each["value"][1]) for each in prometheus.query("count_over_time(up[1h])")]

        before = max(counts(), default=0)
        wait_until(lambda: len(now := counts()) == 2 and min(now) >= before + 2)

    wait_for_scrapes()
    router.complete(prompt=fresh_tokens(80), max_tokens=4, ignore_eos=True)
    infer(router)
    wait_for_scrapes()

    for target in TARGETS:
        series = prometheus.query(target["expr"])
        assert any(math.isfinite(float(each["value"][1])) for each in series), target
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert all(each["metric"].keys() == legend for each in series), target
    choices = {}
    for variable in VARIABLES:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        choices[variable["name"]] = {each["metric"][label] for each in prometheus.query(selector)}
    assert (choices["job"], choices["model"], len(choices["instance"])) == ({"stoker"}, {"tiny"}, 2)
