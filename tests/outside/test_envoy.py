"""The endpoint picker behind a real Envoy, with the envoy.yaml of docs/guides/gateway.md."""

import re
import signal
from pathlib import Path

import pytest
from support.control_plane import Daemon, free_ports, program
from support.gateway import DESTINATION, PickingRouter, endpoint_of
from support.routing import BLOCK_SIZE, COMPLETIONS, Stream, answer_of, fresh_tokens, warm
from support.server import Endpoint, wait_until
from support.transfer import ASKED, KEYED, ask, keyed, plan, started, total

from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.kv_transfer import HEIRS_HEADER, PLAN_HEADER

pytestmark = pytest.mark.envoy

GUIDE = Path(__file__).parents[2] / "docs/guides/gateway.md"
WHOLE = 10 * BLOCK_SIZE
LENGTH = WHOLE + 20


class Envoy(Daemon, Endpoint):
    """With the guide's optional line, and other ports. It has no admin port."""

    def __init__(self, folder, router, workers):
        self.folder, (self.port,) = folder, free_ports(1)
        picker = router.wait_for_log(r"Picking endpoints at \S+:(\d+)")[1]
        ports = {8080: self.port, 8001: workers[0].port, 8002: workers[1].port, 9002: picker}
        (text,) = re.findall(r"```yaml\n(static_resources:.*?)```", GUIDE.read_text(), re.DOTALL)
        (extra,) = re.findall(r"```yaml\n(selected_.*?\n)```", GUIDE.read_text())
        text = re.sub(r"( +)(?=override_host_sources:)", rf"\1{extra}\1", text)
        config = folder / "envoy.yaml"
        config.write_text(re.sub(r"(?<=port_value: )\d+", lambda m: str(ports[int(m[0])]), text))
        self.command = [program("envoy"), "-c", config, "--concurrency", "1"]
        self.command.append("--disable-hot-restart")

    def is_ready(self):
        try:
            return self.get("/v1/models").status == 200
        except OSError:
            return False


def picking(workers, *flags):
    return PickingRouter(workers, *KEYED, "--ext-proc-fallbacks", 1, *flags)


@pytest.fixture(scope="module")
def pair(tiny_llama):
    program("envoy")
    with started(keyed(tiny_llama), keyed(tiny_llama)) as workers:
        yield workers


@pytest.fixture(scope="module")
def fleet(pair, tmp_path_factory):
    with (
        picking(pair, "--policy", "round-robin") as router,
        Envoy(tmp_path_factory.mktemp("envoy"), router, pair) as envoy,
    ):
        yield router, envoy


@pytest.fixture
def router(fleet, pair):
    with fleet[0].at_rest(pair):
        yield fleet[0]


@pytest.fixture
def envoy(fleet, router):
    return fleet[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "given", [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "é"}]}]
)
def test_answers_are_a_workers_own(envoy, pair, given, stream):
    body = ASKED | given | {"max_tokens": 100, "user": "x" * 2**21}  # past Envoy's buffer
    assert answer_of(envoy, body, stream) == answer_of(pair[0], body, stream)


def test_a_stream_comes_as_it_is_made_and_ends_when_its_client_leaves(envoy, router, pair):
    body = ASKED | {"prompt": "Hi", "max_tokens": 100, "cache_salt": "stall-5"}
    with pair[0].switched("stall"), pair[1].switched("stall"):
        stream = Stream(envoy, body)
        stream.read(until=lambda: stream.chunks)
        assert sum(router.in_flight()) == 1
        stream.close()
        router.wait_until_idle()


def test_errors_keep_their_form(envoy):
    unknown = envoy.post(COMPLETIONS, model="other", prompt="Hi")
    assert (unknown.status, unknown.error["code"]) == (404, "model_not_found")
    bad = envoy.post(COMPLETIONS, prompt="Hi", temperature=-1)
    assert (bad.status, bad.error["param"]) == (400, "temperature")
    for body in (b"", b"{"):
        assert envoy.request("POST", COMPLETIONS, body).status == 400
    large = envoy.request("POST", COMPLETIONS, None, {"content-length": MAX_BODY_BYTES + 1})
    assert (large.status, "larger than" in large.error["message"]) == (413, True)
    for path in ("/metrics", "/stoker/v1/status", "/v1/../metrics", "/v1/%2e%2e/metrics"):
        assert envoy.get(path).status == 404


def test_blocks_move(envoy, router, pair):
    warm(pair[0], router, prompt := fresh_tokens(LENGTH))
    before = total(pair[1], "kv_transfer_received_bytes")
    first, second = (ask(envoy, prompt=prompt) for _ in pair)
    assert first == second == (ask(pair[0], prompt=prompt, cache_salt="apart")[0], WHOLE)
    assert total(pair[1], "kv_transfer_received_bytes") > before


def test_a_clients_own_headers_are_dropped(envoy, pair):
    for name in (PLAN_HEADER, HEIRS_HEADER):
        assert ask(envoy, {name: "mine"}, prompt="Hi") == ask(pair[0], prompt="Hi")
    before = total(pair[0], "remote_prefills"), total(pair[1], "remote_prefills")
    chosen = {DESTINATION: endpoint_of(pair[0])} | plan(prefiller=pair[0])
    replies = [
        envoy.request("POST", COMPLETIONS, ASKED | {"prompt": fresh_tokens(LENGTH)}, chosen)
        for _ in pair
    ]
    assert {each.headers["x-stoker-worker"] for each in replies} == {each.url for each in pair}
    assert (total(pair[0], "remote_prefills"), total(pair[1], "remote_prefills")) == before


def test_a_prefill_worker_computes_the_prompt(pair, tiny_llama, tmp_path):
    with (
        started(*(keyed(tiny_llama, "--role", role) for role in ("prefill", "decode"))) as workers,
        picking(workers) as router,
        Envoy(tmp_path, router, workers) as envoy,
        router.at_rest(workers),
    ):
        decode, body = workers[1], ASKED | {"prompt": fresh_tokens(LENGTH)}
        stream = Stream(envoy, body).read()
        assert (stream.worker, stream.answer) == (decode.url, answer_of(pair[0], body, True))
        assert total(decode, "remote_prefills") == 1
        assert decode.metric("iteration_tokens_total_sum") < 2 * BLOCK_SIZE


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL])
def test_envoy_tries_the_fallback_of_a_worker_that_has_stopped(pair, tiny_llama, tmp_path, blow):
    body = ASKED | {"prompt": "Hi"}
    # With no events and rare checks, the router learns of it only from Envoy.
    flags = "--health-check-interval", 60, "--policy", "round-robin"
    with started(keyed(tiny_llama, "--no-share-kv-events")) as (doomed,):
        workers = [doomed, pair[0]]
        with picking(workers, *flags) as router, Envoy(tmp_path, router, workers) as envoy:
            with doomed.switched("hold"):
                running = Stream(doomed, body)
                doomed.process.send_signal(blow)
                if blow == signal.SIGKILL:
                    doomed.process.wait()
                else:
                    wait_until(lambda: doomed.get("/health").status == 503)
                assert router.workers()[doomed.url]["healthy"]
                assert {Stream(envoy, body).read().worker for _ in workers} == {pair[0].url}
                assert router.total("router_failures_total") == 1
            running.close()
            router.wait_for(doomed, healthy=False)
