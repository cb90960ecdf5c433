"""Every layout of vLLM and SGLang, seen through the scores that it leads to."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.events import batch, removed, stored

from stoker import KVIndexer
from stoker.protocol.kv_events.wire import decode_batch

TOKENS = list(range(100, 108))
DIGESTS = [bytes([number]) * 32 for number in (1, 2)]
ARRAY = ["BlockStored", [1, 2], None, TOKENS, 4, None]
FULL = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}


def score(*payloads, tokens=TOKENS, model="m", **options):
    indexer = KVIndexer()
    for payload in payloads:
        indexer.add_events("pod", "m", payload)
    return indexer.score_tokens(tokens, model, **options).get("pod")


LAYOUTS = {
    "vllm-first": (ARRAY, ["BlockRemoved", [2]]),
    "vllm-0.10": ([*ARRAY, "GPU"], ["BlockRemoved", [2], "GPU"]),
    "vllm-0.23": (
        [*ARRAY, "GPU", None, [None, None], 0, "full_attention", None],
        ["BlockRemoved", [2], "GPU", 0],
    ),
    "vllm-0.24": (stored([1, 2], TOKENS, medium="GPU", lora_name=None), removed([2], medium="GPU")),
    "vllm-0.35": (
        stored([1, 2**64 - 1], TOKENS, medium=None, locality="LOCAL", session_id="s", **FULL)
        | {"extra_keys": [None, None], "lookahead_token_ids": [[1], [2]], "from_the_future": 1},
        removed([2**64 - 1], medium=None, group_idx=0, locality="LOCAL"),
    ),
    "vllm-digests": (stored(DIGESTS, TOKENS), removed(DIGESTS[1:])),
    "sglang-0.5.5": (["BlockStored", [-1, -2], None, TOKENS, 4, None], ["BlockRemoved", [-2]]),
    "sglang-1.0": (stored([-1, -(2**63)], TOKENS, medium="GPU"), removed([-(2**63)])),
    "sglang-eagle": (stored([1, 2], [[token, token + 1] for token in TOKENS]), removed([2])),
}


@pytest.mark.parametrize(("store", "removal"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(store, removal):
    assert score(batch(store)) == 2
    assert score(batch(store, removal)) == 1
    for cleared in (["AllBlocksCleared"], {"type": "AllBlocksCleared"}):
        assert score(batch(store), batch(cleared)) is None


@pytest.mark.parametrize("tail", [[], [None], [3], [0, "more"]])
def test_the_rank_is_optional(tail):
    assert score(msgspec.msgpack.encode([1.5, [ARRAY], *tail])) == 2


@pytest.mark.parametrize(
    "event",
    [
        stored([1, 2], TOKENS, extra_keys=[["pepper"], None]),
        stored([1, 2], TOKENS, cache_salt="pepper"),
        stored([1, 2], TOKENS, cache_salt="derived", request_cache_salt="pepper"),
        [*ARRAY, "GPU", {"cache_salt": "pepper"}],
        [*ARRAY, "GPU", None, [["pepper"], None]],
    ],
)
def test_salts(event):
    assert score(batch(event), cache_salt="pepper") == 2
    assert score(batch(event), cache_salt="other") is score(batch(event)) is None


def test_a_nil_request_salt_means_unsalted():
    assert score(batch(stored([1, 2], TOKENS, cache_salt="x", request_cache_salt=None))) == 2


def test_an_adapters_blocks_are_its_own():
    keys = [["sql", "pepper"], ["sql"]]
    salted = batch(stored([1, 2], TOKENS, lora_name="sql", extra_keys=keys))
    assert score(salted, model="sql", cache_salt="pepper") == 2
    assert score(salted, cache_salt="pepper") is score(salted, model="sql") is None
    assert score(batch(stored([1, 2], TOKENS, lora_id=7))) is None


def test_a_block_with_an_image_does_not_pass_for_text():
    assert score(batch(stored([1, 2], TOKENS, extra_keys=[None, [["image", 0]]]))) == 1


@pytest.mark.parametrize(
    ("medium", "weight"),
    [("CPU", 0.8), ("CPU_PINNED", 0.8), ("STORAGE", 0.5), ("DISK", 0.5), ("EXTERNAL", 0.3)],
)
def test_an_offloaded_block_is_found_by_its_hash(medium, weight):
    offload = stored([1, 2], [], medium=medium)
    assert score(batch(stored([1, 2], TOKENS), offload, removed([1, 2]))) == 2 * weight


@pytest.mark.parametrize("fields", [{"ownership": "shared"}, {"locality": "REMOTE"}])
def test_blocks_in_shared_storage_are_not_the_pods(fields):
    assert score(batch(stored([1, 2], TOKENS, **fields))) is None


@pytest.mark.parametrize("payload", [b"", b"\xc1", b"\x91" * 100_000, b"{}", batch(ARRAY)[:-5]])
def test_an_unreadable_batch_is_counted(payload):
    decoded = decode_batch(payload)
    assert (decoded.events, decoded.num_unreadable) == ([], 1)


def test_unreadable_events_leave_their_neighbours():
    bad = [7, [], ["Novel"], {}, stored([1], [-1]), stored(["x"], [1]), stored([1], ["x"])]
    assert decode_batch(batch(*bad, ARRAY)).num_unreadable == len(bad)
    assert score(batch(*bad, ARRAY)) == 2


_ANYTHING = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=2) | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
_FIELDS = [*stored([1], [1]), *FULL, "medium", "lora_name", "extra_keys", "cache_salt"]


@given(st.dictionaries(st.sampled_from(_FIELDS), _ANYTHING, max_size=2))
def test_no_event_breaks_the_index(fields):
    odd = batch(stored([3, 4], TOKENS) | fields, removed([3]) | fields)
    assert score(odd, batch(["AllBlocksCleared"], ARRAY)) == 2
