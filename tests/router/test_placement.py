"""Where requests go, and whether the router knew what was cached there."""

from contextlib import ExitStack

import pytest
from support.routing import CHAT, COMPLETIONS, Router, Stream, Worker, fresh_tokens, warm
from support.server import wait_until


def test_each_turn_of_a_chat_is_matched_exactly(new_router):
    router = new_router
    messages, matches = [], []
    for turn in range(4):
        messages.append({"role": "user", "content": f"Turn {turn}: the quick brown fox jumps."})
        _, matched, cached = router.place(CHAT, messages=messages, cache_salt="turns")
        assert matched == cached
        matches.append(matched)
        messages.append({"role": "assistant", "content": "Quite so."})
    assert matches[0] == 0 < matches[1] < matches[3]


def test_prompts_go_to_their_holders(new_router, workers, block_size):
    router = new_router
    for worker in (*workers, *workers):
        prompt = fresh_tokens(256)
        warm(worker, router, prompt)
        # The last token is always computed, which costs an aligned prompt a block.
        for length, hit in ((256, 256 - block_size), (257, 256), (200, 192)):
            assert router.place(prompt=[*prompt, 5][:length]) == (worker.url, hit, hit)
        assert router.place(prompt=prompt, model="alias")[0] == worker.url


def test_salts_keep_caches_apart(new_router, workers):
    router = new_router
    prompt = fresh_tokens(200)
    warm(workers[1], router, prompt, cache_salt="a")
    assert router.place(prompt=prompt, cache_salt="a") == (workers[1].url, 192, 192)
    assert router.place(prompt=prompt, cache_salt="b")[1:] == (0, 0)
    assert router.place(prompt=prompt)[1:] == (0, 0)


def test_prompt_logprobs_use_no_cache(router):
    prompt = fresh_tokens(200)
    router.place(prompt=prompt)
    assert router.place(prompt=prompt, prompt_logprobs=0)[1:] == (0, 0)


def test_evictions_are_followed(router, workers):
    worker, prompt, hits = workers[0], fresh_tokens(400), []
    with workers[1].switched("unwell"):
        router.wait_for(workers[1], healthy=False)
        router.place(prompt=prompt)
        for num_others in (0, 5, 8):
            for _ in range(num_others):
                warm(worker, router, fresh_tokens(360))
            _, matched, cached = router.place(prompt=prompt)
            assert matched == cached
            hits.append(cached)
    assert hits[0] > hits[1] > hits[2] == 0


def test_a_new_router_is_exact_at_once(workers):
    prompts = [fresh_tokens(200) for _ in workers]
    for worker, prompt in zip(workers, prompts, strict=True):
        worker.complete(prompt=prompt, max_tokens=1, cache_salt="early")
    with Router(workers) as router:
        for worker, prompt in zip(workers, prompts, strict=True):
            assert router.place(prompt=prompt, cache_salt="early") == (worker.url, 192, 192)


def test_a_hot_prefix_spills_over(new_router, workers):
    router = new_router
    first, second = workers
    prefix = fresh_tokens(256)
    warm(first, router, prefix)
    with first.switched("hold"), second.switched("hold"):
        streams = [Stream(router, {"prompt": prefix + fresh_tokens(8)}) for _ in range(40)]
        loads = [state["requests_in_flight"] for state in router.workers().values()]
    assert streams[0].worker == first.url
    assert sum(loads) == 40
    assert min(loads) >= 5
    assert all(stream.read().error is None for stream in streams)


def test_round_robin_takes_turns(workers):
    with Router(workers, "--policy", "round-robin") as router:
        prompt = fresh_tokens(200)
        assert [router.place(prompt=prompt)[0] for _ in range(4)] == [w.url for w in workers] * 2
        assert router.get("/workers").json["policy"] == "round-robin"


def test_least_loaded_counts_other_clients_too(workers):
    busy, idle = workers
    with Router(workers, "--policy", "least-loaded") as router, busy.switched("hold"):
        stream = Stream(busy, {"prompt": "Hi", "n": 4})
        router.wait_for(busy, other_sequences=4)
        assert {router.place(prompt="Hi")[0] for _ in range(4)} == {idle.url}
        stream.close()


def test_a_worker_is_ejected_and_readmitted_with_its_cache(new_router, workers):
    router = new_router
    first, second = workers
    prompt = fresh_tokens(200)
    warm(first, router, prompt)
    with first.switched("unwell"):
        router.wait_for(first, healthy=False, indexed_blocks=0)
        assert "it feels unwell" in router.workers()[first.url]["problem"]
        assert router.total("router_healthy") == 1
        assert router.place(prompt=prompt[:40])[0] == second.url
    router.wait_for(first, healthy=True, problem=None, kv_events="exact")
    assert router.place(prompt=prompt) == (first.url, 192, 192)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_on_the_worker(router, workers, stream):
    def total(name, **labels):
        return sum(worker.metric(name, **labels) for worker in workers)

    aborted = total("request_success_total", finished_reason="abort")
    with workers[0].switched("slow"), workers[1].switched("slow"):
        body = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "stream": stream}
        connection = router.send("POST", COMPLETIONS, body)
        wait_until(lambda: total("num_requests_running") == 1)
        connection.close()
        wait_until(lambda: total("num_requests_running") == 0)
    wait_until(lambda: total("request_success_total", finished_reason="abort") > aborted)
    assert total("request_success_total", finished_reason="abort") == aborted + 1


def test_several_models(tiny_llama, workers):
    with ExitStack() as stack:
        other = Worker(tiny_llama, name="other", wait=False)
        with other.switched("hold-loading"):
            stack.enter_context(other)
            router = stack.enter_context(Router([workers[0], other]))
            assert router.post(COMPLETIONS, model="other", prompt="Hi").status == 503
        router.wait_for(other, healthy=True)
        names = [card["id"] for card in router.get("/v1/models").json["data"]]
        assert names == ["tiny", "alias", "other"]
        prompt = fresh_tokens(200)
        assert router.place(model="tiny", prompt=prompt) == (workers[0].url, 0, 0)
        assert router.place(model="other", prompt=prompt) == (other.url, 0, 0)
        assert router.post(COMPLETIONS, prompt="Hi").error["param"] == "model"
        assert router.post(COMPLETIONS, model="none", prompt="Hi").status == 404


def test_a_prompt_that_is_cut_is_placed_by_what_is_kept(new_router, workers, block_size):
    router = new_router
    kept = fresh_tokens(4 * block_size + 1)
    warm(workers[1], router, kept)
    cut = {"prompt": fresh_tokens(600) + kept, "truncate_prompt_tokens": len(kept)}
    assert router.place(model="tiny", **cut) == (workers[1].url, len(kept) - 1, len(kept) - 1)
