"""What the status page and the Grafana dashboard read. tests/outside runs the two themselves."""

import re
from base64 import b64encode
from hashlib import sha256
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from support.dashboard import TARGETS, VARIABLES, worker_and_router
from support.mock_openai import MockOpenAI
from support.routing import COMPLETIONS, Router, fresh_tokens
from support.server import read_reply

from stoker.router import metrics
from stoker.router.fleet.fleet import Fleet, FleetConfig
from stoker.router.placement.kv_index.index import KVIndex
from stoker.server.status_page.routes import sign_in_response

METRIC = r"\b(?:vllm:|stoker_|nv_|process_)\w+"


@pytest.fixture(scope="module")
def servers(tiny_llama, tmp_path_factory):
    with worker_and_router(tiny_llama, tmp_path_factory.mktemp("repository")) as running:
        yield running


@pytest.fixture(scope="module")
def exported(servers):
    """The labels of each metric."""
    return {sample.name: set(sample.labels) for each in servers for sample in each.samples()}


def test_the_dashboard_queries_only_metrics_and_labels_that_are_exported(exported):
    queries = [target["expr"] for target in TARGETS] + [each["query"] for each in VARIABLES]
    for query in queries:
        names = re.findall(METRIC, query)
        assert names, query
        assert set(names) <= exported.keys(), query
        groups = re.findall(r"by \((.*?)\)", query)
        labels = {*re.findall(r"(\w+)=~", query), *re.findall(r"\w+", " ".join(groups))}
        for name in names:
            assert labels <= exported[name] | {"job", "instance", "__name__"}, query


def test_the_page_reads_only_metrics_that_are_exported(servers, exported):
    names = set(re.findall(METRIC, servers[0].get("/").text))
    assert "stoker_router_kv_cache_usage" in names
    assert names <= exported.keys()


def test_the_policy_allows_the_pages_own_script_and_style_and_no_other(servers):
    locked = sign_in_response({"WWW-Authenticate": "Bearer"})
    assert (locked.status_code, locked.headers["www-authenticate"]) == (401, "Bearer")
    pages = [(reply.text, reply.headers) for reply in (each.get("/") for each in servers)]
    for text, headers in [*pages, (locked.body.decode(), locked.headers)]:
        policy = dict(each.split(" ", 1) for each in headers["content-security-policy"].split("; "))
        assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
        for tag in ("script", "style"):
            contents = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", text, re.DOTALL)
            digests = [b64encode(sha256(each.encode()).digest()).decode() for each in contents]
            assert policy[f"{tag}-src"].split() == [f"'sha256-{digest}'" for digest in digests]
        assert policy["require-trusted-types-for"] == "'script'"
        assert (policy["img-src"], headers["x-dns-prefetch-control"]) == ("data:", "off")


def test_a_router_counts_each_workers_tokens_and_first_tokens(servers):
    worker, router = servers
    names = "router_generation_tokens_total", "router_time_to_first_token_seconds_count"
    tokens, firsts = (router.total(name, worker=worker.url) for name in names)
    router.complete(prompt=fresh_tokens(8), max_tokens=7, n=2, ignore_eos=True)
    assert [router.total(name, worker=worker.url) for name in names] == [tokens + 14, firsts + 1]


def test_a_router_passes_on_a_workers_queue_and_cache_use(servers):
    worker, router = servers
    body = {"prompt": fresh_tokens(200), "max_tokens": 1}
    with worker.switched("hold"):
        waiting = [worker.send("POST", COMPLETIONS, body) for _ in range(3)]
        router.wait_for(worker, requests_waiting=3)
        assert router.total("router_requests_waiting") == 3
    assert [read_reply(each).status for each in waiting] == [200] * 3
    router.wait_for(worker, requests_waiting=0, kv_cache_usage=0)


def test_other_servers_report_their_queue_and_cache_use_or_have_none():
    vllm_page = (
        'vllm:num_requests_waiting{engine="0"} 2.0\nvllm:num_requests_waiting{engine="1"} 3.0\n'
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 5.0\n'
        'vllm:kv_cache_usage_perc{engine="0"} 0.25\nvllm:kv_cache_usage_perc{engine="1"} 9e-05\n'
    )
    sglang_page = "sglang:num_queue_reqs 4.0\nsglang:token_usage 0.5\n"
    with (
        MockOpenAI("m", "vllm", {"/metrics": vllm_page}) as vllm,
        MockOpenAI("m", "sglang", {"/metrics": sglang_page}) as sglang,
        MockOpenAI("m") as silent,
        Router([vllm, sglang, silent]) as router,
    ):
        router.wait_for(vllm, requests_waiting=5, kv_cache_usage=0.25)
        router.wait_for(sglang, requests_waiting=4, kv_cache_usage=0.5)
        router.wait_for(silent, healthy=True, requests_waiting=None, kv_cache_usage=None)
        usages = [s for s in router.samples() if s.name == "stoker_router_kv_cache_usage"]
        assert {sample.labels["worker"] for sample in usages} == {vllm.url, sglang.url}


def test_the_series_of_a_worker_that_has_left_linger_and_then_go(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(metrics, "time", clock)
    registry = CollectorRegistry()
    recorded = metrics.RouterMetrics(registry, Fleet(FleetConfig(), KVIndex(), {}))
    recorded.record_request("http://gone")
    recorded.record_first_token(0.1, "http://gone")
    clock.now = 299
    assert registry.get_sample_value("stoker_router_requests_total", {"worker": "http://gone"}) == 1
    clock.now = 301
    assert b"http://gone" not in generate_latest(registry)
