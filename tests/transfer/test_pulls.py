"""A worker pulls blocks from the peers that a plan names. A peer's fault is only a miss."""

import base64
import threading
import time
from types import SimpleNamespace

import pytest
from support.access import FLEET_KEY, bearer
from support.adapters import save_adapter
from support.families import FAMILIES
from support.image_files import noise, said
from support.routing import BLOCK_SIZE, Stream, Worker, fresh_tokens
from support.server import Server, error_line, run_stoker, wait_until
from support.tiny import save_tiny_checkpoint
from support.transfer import (
    ASKED,
    KEYED,
    LENGTH,
    PATIENT,
    WHOLE,
    Link,
    ask,
    keyed,
    plan,
    started,
    total,
    transfer_status,
)
from support.vision import save_vision_checkpoint

from stoker.protocol import kv_transfer
from stoker.protocol.kv_transfer import PLAN_HEADER, TransferPlan, signed_header

PATHS = kv_transfer.LOOKUP_PATH, kv_transfer.BLOCKS_PATH, kv_transfer.HANDOVER_PATH


@pytest.fixture(scope="module")
def fleet(tiny_llama, tmp_path_factory):
    """The holder and the puller serve every kind of model. The holder's memory is small."""
    root = tmp_path_factory.mktemp("transfer")
    models = {"tiny": tiny_llama, "vision": save_vision_checkpoint(root / "vision", "qwen3-vl")}
    for name in ("gemma3", "mistral-window", "qwen3.5"):
        models[name] = save_tiny_checkpoint(root / name, **FAMILIES[name])
    flags = [*models.values(), *(f"--served-model-name={name}" for name in models), *PATIENT]
    adapter = {"name": "tuned", "path": str(save_adapter(root / "lora")), "base_model_name": "tiny"}
    flags += ["--lora-modules", str(adapter).replace("'", '"'), "--backend", "native"]
    flags += ["--max-model-len", 512, "--kv-cache-tokens", 1024]
    small = "--max-model-len", 512, "--kv-cache-tokens", 1024
    with started(
        Server(*flags, "--kv-disk-cache", root / "holder", wait=False),
        Server(*flags, "--kv-disk-cache", root / "puller", wait=False),
        Worker(tiny_llama, *KEYED, *small, "--kv-transfer-timeout", 3, wait=False),
        keyed(tiny_llama, "--max-model-len", 512, "--weights", "int4"),
    ) as (holder, puller, hasty, other):
        yield SimpleNamespace(holder=holder, puller=puller, hasty=hasty, other=other)


@pytest.mark.parametrize("model", ["tiny", "tuned", "gemma3", "mistral-window", "qwen3.5"])
def test_moved_blocks_give_the_very_same_answer(fleet, model):
    body = {"model": model, "prompt": fresh_tokens(LENGTH)}
    computed, _ = ask(fleet.holder, **body)
    assert ask(fleet.puller, plan(fleet.holder), **body) == (computed, WHOLE)


def test_an_image_is_not_read_again(fleet):
    body = {"model": "vision", "messages": [said("user", noise(5), "What is in it? " * 12)]}
    computed, _ = ask(fleet.holder, **body)
    moved, num_cached = ask(fleet.puller, plan(fleet.holder), **body)
    assert (moved, total(fleet.puller, "encoded_image_tiles")) == (computed, 0)
    assert num_cached > 0
    body["messages"] = [said("user", noise(6), "What is in it? " * 12)]
    assert ask(fleet.puller, plan(fleet.holder), **body)[1] == 0


def test_blocks_come_from_a_peers_disk_and_reach_the_pullers(fleet):
    def evict(worker):
        for _ in range(3):
            ask(worker, prompt=fresh_tokens(500), max_tokens=1)

    computed, _ = ask(fleet.holder, prompt=(prompt := fresh_tokens(LENGTH)))
    evict(fleet.holder)
    assert ask(fleet.puller, plan(fleet.holder), prompt=prompt) == (computed, WHOLE)
    evict(fleet.puller)
    assert ask(fleet.puller, prompt=prompt) == (computed, WHOLE)


def test_what_has_moved_is_evicted_first_and_what_is_reused_last(fleet):
    reused, older, moved = (fresh_tokens(LENGTH) for _ in range(3))
    header = signed_header(FLEET_KEY, TransferPlan(num_reused_tokens=LENGTH))
    ask(fleet.hasty, {PLAN_HEADER: header}, prompt=reused)
    ask(fleet.hasty, prompt=older)
    ask(fleet.hasty, prompt=moved)
    assert ask(fleet.puller, plan(fleet.hasty), prompt=moved)[1] == WHOLE
    for length in (500, 130):  # six blocks more than the cache holds
        ask(fleet.hasty, prompt=fresh_tokens(length), max_tokens=1)
    assert [ask(fleet.hasty, prompt=each)[1] for each in (older, moved)] == [WHOLE, 0]
    for _ in range(3):
        ask(fleet.hasty, prompt=fresh_tokens(500), max_tokens=1)
    assert [ask(fleet.hasty, prompt=each)[1] for each in (reused, older)] == [WHOLE, 0]


def test_only_what_is_lacking_moves_and_choices_share_it(fleet):
    ask(fleet.holder, prompt=(prompt := fresh_tokens(LENGTH)))
    sizes = []
    for part, n in ((prompt[: 2 * BLOCK_SIZE + 1], 1), (prompt, 3)):
        before = total(fleet.puller, "kv_transfer_received_bytes")
        ask(fleet.puller, plan(fleet.holder), prompt=part, n=n)
        sizes.append(total(fleet.puller, "kv_transfer_received_bytes") - before)
    assert sizes[1] == 2 * sizes[0] > 0


def test_salts_and_adapters_keep_their_blocks_apart(fleet):
    ask(fleet.holder, prompt=(prompt := fresh_tokens(LENGTH)), cache_salt="ours")
    others = {}, {"cache_salt": "theirs"}, {"cache_salt": "ours", "model": "tuned"}
    for body in others:
        assert ask(fleet.puller, plan(fleet.holder), prompt=prompt, **body)[1] == 0
    assert ask(fleet.puller, plan(fleet.holder), prompt=prompt, cache_salt="ours")[1] == WHOLE


def test_a_peer_with_other_weights_is_a_miss(fleet):
    ask(fleet.other, prompt=(prompt := fresh_tokens(LENGTH)))
    assert ask(fleet.puller, plan(fleet.other), prompt=prompt) == ask(fleet.holder, prompt=prompt)
    assert "no model here has the same weights and cache format" in fleet.puller.log


def flip(at):
    def fault(answer, send):
        answer[at(len(answer) // 6)] ^= 1
        send(answer)

    return fault


@pytest.mark.parametrize(
    ("fault", "num_blocks", "cause"),
    [
        (flip(lambda size: 2 * size + 100), 2, "a block failed its checksum"),
        (flip(lambda size: 3 * size), 3, "it sent a block of other weights"),
        (lambda a, send: send(a[len(a) // 6 :]), 0, "a block failed its checksum"),
        (lambda a, send: send(a[: len(a) // 2 + 99]), 3, "the connection to it broke"),
    ],
    ids=["damaged", "identity", "another block", "cut off"],
)
def test_blocks_before_a_fault_are_kept_and_the_rest_computed(fleet, fault, num_blocks, cause):
    computed, _ = ask(fleet.holder, prompt=(prompt := fresh_tokens(LENGTH)))
    with Link(fleet.holder, fault) as link:
        answer, num_cached = ask(fleet.puller, plan(link), prompt=prompt)
    assert answer == computed
    # A connection that breaks may take unread blocks with it.
    assert (0 if "broke" in cause else num_blocks) <= num_cached / BLOCK_SIZE <= num_blocks
    assert f"{link.url}: {cause}" in fleet.puller.log


def test_a_silent_peer_delays_only_one_request_and_stops_no_other(fleet):
    asked, released = threading.Event(), threading.Event()
    first, second = fresh_tokens(LENGTH), fresh_tokens(LENGTH)
    computed = [ask(fleet.holder, prompt=each) for each in (first, second)]
    with Link(fleet.holder, lambda *_: (asked.set(), released.wait())) as link:
        waiting = fleet.hasty.send("POST", "/v1/completions", ASKED | {"prompt": first}, plan(link))
        wait_until(asked.is_set)
        assert Stream(fleet.hasty, ASKED | {"prompt": "Hello"}).read().error is None
        assert fleet.hasty.metric("num_requests_running") == 1  # the first still waits
        assert waiting.getresponse().status == 200
        asked.clear()
        assert ask(fleet.hasty, plan(link), prompt=second) == computed[1]
        assert not asked.is_set()
        released.set()
    assert f"{link.url}: its blocks did not come in time" in fleet.hasty.log


def test_a_dead_peer_gives_way_to_the_next(fleet):
    computed, _ = ask(fleet.holder, prompt=(prompt := fresh_tokens(LENGTH)))
    with Link(fleet.holder, None) as dead:
        pass
    assert ask(fleet.puller, plan(dead, fleet.holder), prompt=prompt) == (computed, WHOLE)
    avoided = transfer_status(fleet.puller)["avoided"]
    assert (dead.url in avoided, fleet.holder.url in avoided) == (True, False)


def test_a_client_that_leaves_during_a_pull_holds_nothing(fleet):
    asked, released = threading.Event(), threading.Event()
    computed, _ = ask(fleet.holder, prompt=(prompt := fresh_tokens(LENGTH)))
    with Link(fleet.holder, lambda *_: (asked.set(), released.wait())) as link:
        leaving = fleet.puller.send(
            "POST", "/v1/completions", ASKED | {"prompt": prompt}, plan(link)
        )
        wait_until(asked.is_set)
        leaving.close()
        wait_until(lambda: not fleet.puller.metric("kv_cache_usage_perc", model_name="tiny"))
        assert ask(fleet.puller, plan(fleet.holder), prompt=prompt) == (computed, WHOLE)
        released.set()


def test_a_client_can_neither_name_a_peer_nor_read_blocks(fleet):
    forged = signed_header("k" * 32, TransferPlan((fleet.holder.url,)))
    other_text = base64.urlsafe_b64encode(b'{"sources":["http://127.0.0.1:1"]}').decode()
    altered = f"{other_text}.{plan(fleet.holder)[PLAN_HEADER].partition('.')[2]}"
    for name in (PLAN_HEADER, kv_transfer.HEIRS_HEADER):
        for value in (forged, altered, fleet.holder.url, "", "é"):
            reply = fleet.puller.request("POST", "/v1/completions", ASKED, {name: value})
            assert (reply.status, "may name its peers" in reply.text) == (403, True)
    assert [fleet.holder.post(path).status for path in PATHS] == [403] * 3


@pytest.mark.parametrize("path", PATHS)
def test_a_bad_query_is_refused_by_its_cause(fleet, path):
    def refusal(body, **headers):
        reply = fleet.holder.request("POST", path, body, bearer(FLEET_KEY) | headers)
        return reply.status, reply.error["param"]

    identity = base64.b64encode(bytes.fromhex(transfer_status(fleet.holder)["identity"])).decode()
    query = {"identity": identity, "version": 1, "hashes": [], "keys": [], "prefixes": []}
    query |= {"donor": fleet.puller.url, "is_last": True}
    assert fleet.holder.request("POST", path, query, bearer(FLEET_KEY)).status == 200
    assert refusal(query | {"version": 2}) == (400, "version")
    assert refusal(query | {"identity": "AAAA"}) == (400, "identity")
    assert refusal(query | {"hashes": ["AA=="], "keys": [[9, ""]], "prefixes": [1]}) == (400, None)
    assert refusal(None, **{"Content-Length": str(2**24 + 1)})[0] == 413
    if path == kv_transfer.HANDOVER_PATH:
        unsound = {"contents": [[identity, None, "AAAA", None, 0]], "idle_seconds": 0}
        assert refusal(query | {"prefixes": [unsound]}) == (400, "prefixes")


def test_without_the_key_there_are_no_routes_and_the_bandwidth_is_kept(fleet, tiny_llama):
    size = "--max-model-len", 512
    with started(
        Worker(tiny_llama, *size, wait=False),
        keyed(tiny_llama, *size, "--kv-transfer-bandwidth", 0.2),
    ) as (keyless, slow):
        assert [keyless.post(path).status for path in PATHS] == [404] * 3
        computed, _ = ask(slow, prompt=(prompt := fresh_tokens(LENGTH)))
        assert ask(keyless, plan(slow), prompt=prompt) == (computed, 0)
        began_at = time.monotonic()
        assert ask(fleet.puller, plan(slow), prompt=prompt) == (computed, WHOLE)
        before_last = total(slow, "kv_transfer_sent_bytes") * 5 / 6
        assert time.monotonic() - began_at >= before_last / 0.2e6 > 0.3


def test_a_role_needs_the_key(tiny_llama):
    assert "needs --fleet-key" in error_line(run_stoker("serve", tiny_llama, "--role", "decode"))
