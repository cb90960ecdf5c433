"""KV transfer between hosts whose links are slow or cut. The router always reaches them all."""

import signal
from contextlib import ExitStack

import pytest
from support.network import Network, placed
from support.routing import BLOCK_SIZE, Router, Stream, Worker, answer_of, fresh_tokens, warm
from support.server import PATIENCE, wait_until
from support.transfer import ASKED, KEYED, ask, plan, started, total

WHOLE = 10 * BLOCK_SIZE
LENGTH = WHOLE + 20
MIDWAY = 70_000  # bytes: past the lookup, and about 4 of the 10 blocks


@pytest.fixture(scope="module")
def hosts():
    with Network(4) as network:
        yield network


@pytest.fixture
def network(hosts):
    yield hosts
    hosts.heal()


def worker_on(host, checkpoint, *flags):
    return placed(Worker(checkpoint, *KEYED, *flags, wait=False), host)


def router_on(host, workers, *flags):
    return placed(Router(workers, *KEYED, *flags), host)


@pytest.fixture(scope="module")
def pair(hosts, tiny_llama):
    # Room for all tests' prompts: those that were reused would outstay newly inherited ones.
    roomy = "--kv-cache-tokens", 32768
    with started(*(worker_on(host, tiny_llama, *roomy) for host in hosts.hosts[:2])) as workers:
        yield workers


def pull(source, puller):
    """Returns the tokens that moved, of a new prompt. The answer must be the source's."""
    expected, _ = ask(source, prompt=(prompt := fresh_tokens(LENGTH)))
    answer, num_cached = ask(puller, plan(source), prompt=prompt)
    assert answer == expected
    return num_cached


@pytest.mark.chaos
def test_a_pull_outlasts_delay_and_keeps_what_came_before_a_cut(network, pair):
    source, puller = pair
    network.delay(source.host, puller.host, 0.05)
    assert pull(source, puller) == WHOLE
    network.cut(source.host, puller.host, MIDWAY)
    assert 0 < pull(source, puller) < WHOLE
    assert total(puller, "kv_transfer_failures") == 1


@pytest.mark.chaos
@pytest.mark.parametrize("after_bytes", [0, MIDWAY])
def test_a_cut_is_a_miss_until_it_heals(network, pair, after_bytes):
    puller, source = pair
    # At its own speed, the tiny model computes a prefix as fast as it can pull it.
    with (
        router_on(network.hosts[3], pair, "--policy", "round-robin") as router,
        puller.switched("slow"),
    ):

        def cached_on_the_puller():
            with router.at_rest(pair):
                warm(source, router, prompt := fresh_tokens(LENGTH))
                before = puller.metric("prefix_cache_queries_total")
                replies = [ask(router, prompt=prompt) for _ in pair]
                assert puller.metric("prefix_cache_queries_total") > before
            assert replies[0][0] == replies[1][0]
            return min(num_cached for _, num_cached in replies)

        assert cached_on_the_puller() == WHOLE
        before = total(puller, "kv_transfer_failures")
        network.cut(source.host, puller.host, after_bytes)
        num_cached = cached_on_the_puller()
        assert num_cached < WHOLE and bool(num_cached) == bool(after_bytes)
        assert cached_on_the_puller() == 0
        assert total(puller, "kv_transfer_failures") == before + 1  # only one request waited
        network.heal()
        wait_until(lambda: cached_on_the_puller() == WHOLE)
        assert " is out: " not in router.log


@pytest.mark.chaos
@pytest.mark.parametrize("when", ["before", "computing", "sending"])
def test_a_decoder_that_is_cut_off_from_its_prefiller_computes(network, pair, tiny_llama, when):
    roles = zip(network.hosts, ("prefill", "decode"), strict=False)
    with (
        started(*(worker_on(host, tiny_llama, "--role", role) for host, role in roles)) as workers,
        router_on(network.hosts[3], workers) as router,
        router.at_rest(workers),
    ):
        prefill, decode = workers

        def computed_by_the_decoder(meanwhile=lambda: None):
            body = ASKED | {"prompt": fresh_tokens(LENGTH), "logprobs": 3}
            before = decode.metric("iteration_tokens_total_sum")
            with prefill.switched("hold"):
                stream = Stream(router, body)
                meanwhile()
            assert (stream.worker, stream.read().answer) == (
                decode.url,
                answer_of(pair[0], body, stream=True),
            )
            return decode.metric("iteration_tokens_total_sum") - before

        def cut():
            wait_until(lambda: prefill.metric("num_requests_waiting"))
            network.cut(prefill.host, decode.host, MIDWAY if when == "sending" else 0)

        assert computed_by_the_decoder() < 2 * BLOCK_SIZE
        if when == "before":
            network.cut(prefill.host, decode.host)
            assert computed_by_the_decoder() >= LENGTH
        else:
            count = computed_by_the_decoder(cut)
            assert count > 2 * BLOCK_SIZE and (count < LENGTH) == (when == "sending")
        assert computed_by_the_decoder() >= LENGTH
        network.heal()
        wait_until(lambda: computed_by_the_decoder() < 2 * BLOCK_SIZE)


@pytest.mark.chaos
@pytest.mark.parametrize("after_bytes", [0, MIDWAY])
@pytest.mark.parametrize("has_other_heir", [False, True])
def test_a_handover_passes_over_an_heir_that_is_cut_off(
    network, pair, tiny_llama, after_bytes, has_other_heir
):
    lost, other = pair
    heirs = pair if has_other_heir else [lost]
    with ExitStack() as stack:
        (donor,) = stack.enter_context(started(worker_on(network.hosts[2], tiny_llama)))
        router = stack.enter_context(router_on(network.hosts[3], [donor, *heirs]))
        stack.enter_context(router.at_rest([donor, *heirs]))
        prompts = [fresh_tokens(LENGTH) for _ in range(3)]
        for prompt in prompts:
            warm(donor, router, prompt)
        network.cut(donor.host, lost.host, after_bytes)
        donor.process.send_signal(signal.SIGTERM)
        router.wait_for(donor, healthy=False)
        during, _ = ask(router, prompt=prompts[0])
        assert donor.process.wait(PATIENCE) == 0
        assert network.num_dropped and "--shutdown-timeout has passed" not in donor.log
        assert during == ask(other, prompt=prompts[0], cache_salt="apart")[0]
        for prompt in prompts[1:]:
            answer, num_cached = ask(heirs[-1], prompt=prompt)
            assert answer == ask(other, prompt=prompt, cache_salt="apart")[0]
            assert (num_cached == WHOLE) == has_other_heir


@pytest.mark.chaos
def test_a_handover_reaches_an_heir_that_was_cut_off_just_before(network, pair, tiny_llama):
    heir = pair[0]
    with (
        started(worker_on(network.hosts[2], tiny_llama)) as (donor,),
        router_on(network.hosts[3], [donor, heir]) as router,
    ):
        with router.at_rest([donor, heir]):
            warm(donor, router, prompt := fresh_tokens(LENGTH))
            network.cut(donor.host, heir.host)
            assert pull(heir, donor) == 0
        network.heal()
        donor.process.send_signal(signal.SIGTERM)
        assert donor.process.wait(PATIENCE) == 0
        assert ask(heir, prompt=prompt)[1] == WHOLE
