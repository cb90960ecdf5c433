"""Transfer as a router directs it: pulls under each policy, roles, and handover at shutdown."""

import signal

import pytest
from support.gateway import Exchange, PickingRouter
from support.routing import (
    BLOCK_SIZE,
    COMPLETIONS,
    Router,
    Stream,
    answer_of,
    fresh_tokens,
    warm,
)
from support.server import wait_until
from support.transfer import (
    ASKED,
    KEYED,
    LENGTH,
    WHOLE,
    ask,
    keyed,
    name_heirs,
    plan,
    started,
    total,
    transfer_status,
)

from stoker.protocol.kv_transfer import PLAN_HEADER


@pytest.fixture(scope="module")
def pair(tiny_llama):
    with started(keyed(tiny_llama), keyed(tiny_llama)) as workers:
        yield workers


def computed_tokens(worker):
    return worker.metric("iteration_tokens_total_sum")


def test_round_robin_computes_a_prompt_once_also_behind_a_gateway(pair):
    with PickingRouter(pair, *KEYED, "--policy", "round-robin") as router, router.at_rest(pair):
        warm(pair[0], router, prompt := fresh_tokens(LENGTH))
        placed = {router.place(prompt=prompt) for _ in pair}
        assert placed == {(worker.url, WHOLE, WHOLE) for worker in pair}
        assert router.total("router_moved_tokens_total") == WHOLE

        warm(pair[0], router, prompt := fresh_tokens(LENGTH))
        for _ in pair:
            with Exchange(router) as exchange:
                exchange.request(COMPLETIONS, ASKED | {"prompt": prompt})
            (worker,) = (each for each in pair if each.url.endswith(exchange.endpoints[0]))
            headers = {name: text for name, text in exchange.headers.items() if name == PLAN_HEADER}
            assert ask(worker, headers, prompt=prompt)[1] == WHOLE


def test_a_busy_holder_sends_its_blocks_in_the_middle_of_a_step(pair):
    holder, free = pair
    with Router(pair, *KEYED) as router, router.at_rest(pair):
        warm(holder, router, prompt := fresh_tokens(LENGTH))
        assert router.place(prompt=prompt) == (holder.url, WHOLE, WHOLE)
        with holder.switched("hold"):
            held = Stream(holder, ASKED | {"prompt": "Hello", "n": 8})
            router.wait_for(holder, other_sequences=8)
            assert router.place(prompt=prompt) == (free.url, WHOLE, WHOLE)
        held.read()


def test_long_prompts_are_computed_apart_and_either_role_serves_alone(pair, tiny_llama):
    reference = pair[0]
    with (
        started(*(keyed(tiny_llama, "--role", role) for role in ("prefill", "decode"))) as workers,
        Router(workers, *KEYED) as router,
    ):
        prefill, decode = workers
        with router.at_rest(workers):
            assert [each["role"] for each in router.workers().values()] == ["prefill", "decode"]
            assert router.place(prompt=fresh_tokens(100)) == (decode.url, 0, 0)
            assert (computed_tokens(prefill), computed_tokens(decode)) == (0, 100)
            assert router.place(prompt=(prompt := fresh_tokens(LENGTH))) == (decode.url, 0, 0)
            assert (computed_tokens(prefill), computed_tokens(decode)) == (LENGTH, 120)

            # The decoding worker alone holds the start of this one.
            warm(decode, router, prompt := fresh_tokens(WHOLE + 1))
            longer = prompt + fresh_tokens(LENGTH)
            assert router.place(prompt=longer) == (decode.url, WHOLE, WHOLE)
            assert computed_tokens(prefill) == 2 * LENGTH + 1

            sampled = {"prompt": [fresh_tokens(LENGTH), fresh_tokens(300)], "n": 2, "seed": 3}
            sampled |= {"temperature": 1, "structured_outputs": {"regex": "[a-f ]+"}}
            assert ask(router, **sampled) == ask(reference, **sampled)
            assert total(decode, "remote_prefills") == 3

        for gone, left in (workers, workers[::-1]):
            with gone.switched("unwell"):
                router.wait_for(gone, healthy=False)
                assert router.place(prompt=fresh_tokens(LENGTH)) == (left.url, 0, 0)
            router.wait_for(gone, healthy=True)

        body = ASKED | {"prompt": fresh_tokens(LENGTH)}
        with prefill.switched("hold"):
            stream = Stream(router, body)
            wait_until(lambda: prefill.metric("num_requests_waiting"))
            prefill.process.kill()
            assert stream.read().answer == answer_of(reference, body, stream=True)
        assert ask(decode, plan(prefiller=prefill), prompt=fresh_tokens(LENGTH))[1] == 0


def test_a_stopped_worker_leaves_its_prefixes_and_its_stream_to_an_heir(pair, tiny_llama):
    heir, reference = pair
    salted = {"cache_salt": "stall-80", "prompt": fresh_tokens(LENGTH), "max_tokens": 100}
    body = ASKED | salted | {"logprobs": 1}
    with (
        started(keyed(tiny_llama, "--shutdown-timeout", 3, "--no-speculation")) as (donor,),
        Router([donor, heir], *KEYED) as router,
    ):
        router.wait_for(heir, healthy=True)
        warm(donor, router, idle := fresh_tokens(LENGTH), cache_salt="a tenant")
        with heir.switched("unwell"):
            router.wait_for(heir, healthy=False)
            with donor.switched("stall"):
                stream = Stream(router, body)
                stream.read(until=lambda: len(stream.chunks) >= 80)
        router.wait_for(heir, healthy=True, kv_events="exact")
        before = computed_tokens(heir)
        donor.process.send_signal(signal.SIGTERM)
        assert stream.read().answer == answer_of(reference, body, stream=True)
        assert donor.process.wait() == 0
        assert f"Handed {WHOLE + 9 * BLOCK_SIZE} cached tokens over to {heir.url}" in donor.log
        assert computed_tokens(heir) - before < 20 + BLOCK_SIZE
        assert router.place(prompt=idle, cache_salt="a tenant") == (heir.url, WHOLE, WHOLE)


def test_a_stuck_heir_delays_no_other_and_a_donor_says_when_it_is_gone(pair, tiny_llama):
    stuck, well = pair
    with started(keyed(tiny_llama)) as (donor,):
        ask(donor, prompt=(prompts := [fresh_tokens(BLOCK_SIZE + 1) for _ in range(12)]))
        name_heirs(donor, stuck, well)
        before = total(well, "kv_transfer_received_bytes")
        with stuck.switched("hold"):
            held = Stream(stuck, ASKED | {"prompt": "Hello"})
            donor.process.send_signal(signal.SIGTERM)
            wait_until(lambda: total(well, "kv_transfer_received_bytes") > before)
        held.read()
        assert donor.process.wait() == 0
    assert [ask(each, prompt=prompts, max_tokens=1)[1] for each in pair] == [6 * BLOCK_SIZE] * 2
    assert not any(donor.url in transfer_status(each)["avoided"] for each in pair)
