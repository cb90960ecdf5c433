"""Each host with the plugin answers as `stoker serve` does."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.hosts import (
    CACHE_TOKENS,
    CHUNK_TOKENS,
    KINDS,
    PREEMPTIONS,
    SharedHosts,
    cramped_flags,
    started,
)
from support.routing import Stream, answer_of, fresh_tokens
from support.server import Server

DESCRIPTIONS = {"native": "native kernels", "openvino": "OpenVINO on CPU", "torch": "PyTorch"}
NEAR_TIE = 0.05


class Pair:
    """Both hosts, and `stoker serve` on the same back end."""

    def __init__(self, backend, hosts, stoker):
        self.backend, self.hosts, self.stoker = backend, hosts, stoker

    def check(self, prompt, reply):
        (choice,) = reply["choices"]
        count = reply["usage"]["completion_tokens"]
        (wanted,) = self.stoker.complete(**greedy(prompt, count))["choices"]
        found, expected = choice["logprobs"], wanted["logprobs"]
        if self.backend == "native":
            assert choice["text"] == wanted["text"]
            # Far closer than the host's own model would come: these weights are quantised.
            assert found["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=1e-5)
            return
        for at, (token, own) in enumerate(zip(found["tokens"], expected["tokens"], strict=True)):
            if token != own:
                best, second = sorted(expected["top_logprobs"][at].values(), reverse=True)[:2]
                assert best - second < NEAR_TIE, f"token {at} differs"
                break


def fresh_prompt(count):
    """It ends in a letter: after half a character, vLLM repeats the prompt in its output."""
    return [*fresh_tokens(count - 1), 70]


def greedy(prompt, count):
    return {"model": "tiny", "prompt": prompt, "max_tokens": count, "temperature": 0, "logprobs": 2}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("native", marks=pytest.mark.outside),
        pytest.param("openvino", marks=pytest.mark.hosts),
        pytest.param("torch", marks=pytest.mark.hosts),
    ],
)
def pair(request):
    backend, shared = request.param, SharedHosts.of(request)
    with ExitStack() as stack:
        if backend == "native":
            hosts = shared.running()
        else:
            hosts = {
                kind: stack.enter_context(
                    started(kind, shared.checkpoint, *cramped_flags(kind), STOKER_BACKEND=backend)
                )
                for kind in KINDS
            }
        for host in hosts.values():
            host.wait_until_ready()
        flags = "--served-model-name", "tiny", "--backend", backend
        yield Pair(backend, hosts, stack.enter_context(Server(shared.checkpoint, *flags)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_back_end_is_stokers(pair, kind):
    assert f"[stoker] Running {DESCRIPTIONS[pair.backend]}" in pair.hosts[kind].log
    assert "untested" not in pair.hosts[kind].log


@pytest.mark.parametrize("kind", KINDS)
def test_a_chunked_prompt_and_then_a_cache_hit(pair, kind):
    first = fresh_prompt(3 * CHUNK_TOKENS + 9)
    for prompt, cached in (first, 0), (first, 192), (first[:100] + fresh_prompt(20), 96):
        reply = pair.hosts[kind].complete(**greedy(prompt, 40))
        assert (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0) == cached
        assert reply["usage"]["completion_tokens"] == 40
        pair.check(prompt, reply)


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_that_are_shared_while_they_are_computed(pair, kind):
    prompt = fresh_prompt(40)
    reply = pair.hosts[kind].complete(**greedy([prompt] * 4, 8))
    for choice in reply["choices"]:
        pair.check(prompt, {"choices": [choice], "usage": {"completion_tokens": 8}})


@pytest.mark.parametrize("kind", KINDS)
def test_preemption(pair, kind):
    host, count = pair.hosts[kind], 300
    prompts = [fresh_prompt(50 + index) for index in range(2 * CACHE_TOKENS // count)]
    before = host.total(PREEMPTIONS[kind])
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: host.complete(**greedy(prompt, count)), prompts))
    assert host.total(PREEMPTIONS[kind]) > before
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["usage"]["completion_tokens"] == count
        pair.check(prompt, reply)


@pytest.mark.parametrize("kind", KINDS)
def test_an_abort_leaves_the_others_alone(pair, kind):
    host, prompt = pair.hosts[kind], fresh_prompt(30)
    with host.slowed():
        left, kept = Stream(host, greedy([70], 400)), Stream(host, greedy(prompt, 60))
        left.read(until=lambda: left.chunks).close()
    (choice,) = kept.read().answer["choices"].values()
    reply = host.complete(**greedy(prompt, 60))
    pair.check(prompt, reply)
    assert len(choice["logprobs"]) == 60
    if pair.backend == "native":
        assert choice["text"] == answer_of(pair.stoker, greedy(prompt, 60))["choices"][0]["text"]
