"""Real vLLM and SGLang, with the plugin, behind the router."""

import pytest
from support.hosts import BLOCK_SIZE, CACHE_TOKENS, KINDS, SharedHosts
from support.routing import (
    CHAT,
    COMPLETIONS,
    Router,
    Stream,
    Worker,
    answer_of,
    fresh_tokens,
    roughly,
    warm,
)

pytestmark = pytest.mark.outside

TEXT = {"model": "tiny", "max_tokens": 6, "temperature": 0, "prompt": "Pack my box with jugs."}
HELLO = [{"role": "user", "content": "Hello there"}]
TALK = {"model": "tiny", "max_tokens": 6, "temperature": 0, "messages": HELLO}


@pytest.fixture(scope="module")
def hosts(request):
    return SharedHosts.of(request).running()


@pytest.fixture(scope="module")
def routers(hosts):
    """One in front of each host."""
    with Router([hosts["vllm"]]) as vllm, Router([hosts["sglang"]]) as sglang:
        vllm.wait_for(hosts["vllm"], kind="vllm", kv_events="exact")
        sglang.wait_for(hosts["sglang"], kind="sglang", kv_events="exact")
        yield {"vllm": vllm, "sglang": sglang}


@pytest.fixture(scope="module")
def stoker(request):
    with Worker(SharedHosts.of(request).checkpoint) as worker:
        yield worker


@pytest.mark.parametrize("kind", KINDS)
def test_the_match_is_what_the_host_had_cached(hosts, routers, kind):
    host, router, prompt = hosts[kind], routers[kind], fresh_tokens(3 * BLOCK_SIZE)
    warm(host, router, prompt)
    assert router.place(prompt=[*prompt[:70], 5, 6])[1:] == (64, 64)
    assert router.place(prompt=prompt)[1:] == (64, 64)
    assert router.place(prompt=[*prompt, 5])[1:] == (96, 96)
    warm(host, router, prompt[:40], cache_salt="pepper")
    assert router.place(prompt=prompt, cache_salt="pepper")[1:] == (32, 32)
    assert router.place(prompt=prompt, cache_salt="other")[1:] == (0, 0)

    messages = [{"role": "user", "content": "The quick brown fox jumps over the lazy dog. " * 2}]
    assert router.place(CHAT, messages=messages)[1:] == (0, 0)
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    _, matched, cached = router.place(CHAT, messages=messages)
    assert matched == cached > 0

    with Router([host]) as late:
        late.wait_for(host, kv_events="exact")
        assert late.place(prompt=[*prompt, 7])[1:] == (96, 96)

    for _ in range(2 * CACHE_TOKENS // 400):
        warm(host, router, fresh_tokens(400))
    assert router.place(prompt=prompt)[1:] == (0, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "body",
    [
        TEXT,
        TEXT | {"logprobs": 2},
        TEXT | {"echo": True},
        TEXT | {"echo": True, "prompt": [50, 67, 69]},
        TEXT | {"prompt": ["One fish", "Two fish, red"], "n": 2, "temperature": 1, "seed": 1},
        TEXT | {"return_token_ids": True, "top_k": 5, "seed": 3, "logit_bias": {"9": -5}},
        TEXT | {"max_tokens": 60, "stop": ["e", "a"], "min_tokens": 1},
        TALK,
        TALK | {"n": 2, "temperature": 1, "seed": 1, "logprobs": True, "top_logprobs": 2},
    ],
    ids=lambda body: "-".join(sorted(body.keys() - {"model", "max_tokens", "temperature"})),
)
def test_answers_equal_the_hosts_own(hosts, routers, kind, body, stream):
    expected = answer_of(hosts[kind], body, stream)
    assert answer_of(routers[kind], body, stream) == roughly(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_echoed_logprobs_are_stokers(routers, stoker, kind):
    body = TEXT | {"echo": True, "logprobs": 1}
    found, expected = (answer_of(s, body)["choices"][0] for s in (routers[kind], stoker))
    assert found["logprobs"] == roughly(expected["logprobs"])


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_that_the_hosts_spell_differently(routers, kind):
    router = routers[kind]
    text = answer_of(router, TEXT)["choices"][0]["text"]
    kept = TEXT | {"stop": text[3], "include_stop_str_in_output": True, "top_k": 0}
    (choice,) = router.complete(**kept)["choices"]
    assert text[3] in choice["text"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", text[3])


def test_echo_with_token_ids_is_whole_or_refused(routers):
    body = TEXT | {"echo": True, "return_token_ids": True}
    (choice,) = answer_of(routers["sglang"], body)["choices"].values()
    assert choice["text"].startswith(TEXT["prompt"])
    assert len(choice["token_ids"]) == 6
    assert routers["vllm"].post(COMPLETIONS, **body).error["param"] == "return_token_ids"


@pytest.mark.parametrize("kind", KINDS)
def test_errors_are_the_hosts_own(routers, kind):
    reply = routers[kind].post(COMPLETIONS, prompt=fresh_tokens(600), stream=True)
    assert reply.status == 400
    assert "maximum context length" in reply.error["message"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_that_leaves_is_cancelled_on_the_host(hosts, routers, kind):
    """What the host generated shows in what it then has cached."""
    host, router = hosts[kind], routers[kind]
    body = TEXT | {"prompt": fresh_tokens(20), "max_tokens": 300, "return_token_ids": True}
    with host.slowed():
        stream = Stream(router, body | {"cache_salt": "left"})
        stream.read(until=lambda: stream.chunks).close()
        router.wait_until_idle()
    whole = body["prompt"] + answer_of(host, body)["choices"][0]["token_ids"]
    assert router.place(prompt=whole, cache_salt="left")[2] < 200


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_the_hosts(hosts, routers, kind):
    parts = [{"type": "text", "text": text} for text in ("One", "two")]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    for body in (
        {"prompt": "A text, with <|im_end|> and naïve 🙂"},
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": [*TALK["messages"], calling, *TALK["messages"]]},
    ):
        routed, direct = (s[kind].post("/tokenize", model="tiny", **body) for s in (routers, hosts))
        assert routed.json["tokens"] == direct.json["tokens"]


def test_a_mixed_fleet_sends_each_prompt_to_its_holder(hosts, stoker):
    fleet = [*hosts.values(), stoker]
    with Router(fleet) as router:
        prompts = [fresh_tokens(200) for _ in fleet]
        for worker, prompt in zip(fleet, prompts, strict=True):
            router.wait_for(worker, kv_events="exact")
            warm(worker, router, prompt)
        for worker, prompt in zip(fleet, prompts, strict=True):
            assert router.place(prompt=prompt) == (worker.url, 192, 192)


def test_streams_outlive_vllm(hosts, stoker):
    """The last test, since it ends vLLM."""
    vllm, sglang = hosts.values()
    long = {"max_tokens": 300, "ignore_eos": True}
    text, talk = TEXT | long, TALK | long | {"logprobs": True, "top_logprobs": 1}
    penalised = text | {"presence_penalty": 1, "return_token_ids": True}
    expected = [answer_of(vllm, body) for body in (text, talk, penalised)]

    def begin(router, body):
        """Where the prompt is cached, and again if the router spills over."""
        while (stream := Stream(router, body)).worker != vllm.url:
            stream.close()
        return stream.read(until=lambda: stream.chunks)

    flags = "--policy", "round-robin"
    with Router([vllm, sglang], *flags) as to_sglang, Router([vllm, stoker], *flags) as to_stoker:
        with vllm.slowed():
            streams = [begin(to_sglang, body) for body in (text, talk, penalised)]
            moved = begin(to_stoker, penalised)
            vllm.kill()

        for stream, whole in zip(streams[:2], expected, strict=False):
            assert stream.read().error is None
            (choice,), (wanted,) = stream.answer["choices"].values(), whole["choices"].values()
            assert (choice["text"], stream.answer["usage"]) == (wanted["text"], whole["usage"])
            assert [(token, len(top)) for token, _, top in choice["logprobs"]] == [
                (token, len(top)) for token, _, top in wanted["logprobs"]
            ]
        assert "no other can continue" in streams[2].read().error["message"]
        assert to_sglang.total("router_failures_total") == 3

        assert moved.read().error is None
        assert moved.answer == expected[2]
        assert to_stoker.total("router_failures_total") == 1
