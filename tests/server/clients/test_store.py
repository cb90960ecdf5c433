"""The bounds of the store of responses."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.protocol.errors import TooLargeError
from stoker.server.openai.responses_api.request import ResponsesBody
from stoker.server.openai.responses_api.store import NotStoredError, ResponseStore

HOUR = 3600


def add(store, name, conversation=(), size=10):
    """Returns the conversation with the answer."""
    item = {"id": f"msg_{name}", "role": "assistant", "content": "a" * size}
    store.add({"id": str(name), "output": [item]}, conversation)
    return [*conversation, item]


def has(store, name):
    try:
        return bool(store.get(str(name)))
    except NotStoredError:
        return False


@pytest.mark.parametrize("limit", [{"max_responses": 2}, {"max_bytes": 25_000}])
def test_the_least_recently_used_response_goes_first(limit):
    store = ResponseStore(**limit)
    for name in "ab":
        add(store, name, size=10_000)
    store.output_item("msg_a", "input")
    add(store, "c", size=10_000)
    assert [has(store, name) for name in "abc"] == [True, False, True]


def test_a_response_that_is_too_large_pushes_out_no_other():
    store = ResponseStore(max_bytes=25_000)
    add(store, "a")
    add(store, "b", size=25_000)
    assert [has(store, name) for name in "ab"] == [True, False]


def test_a_response_expires_a_day_after_its_last_use():
    now = 0
    store = ResponseStore(clock=lambda: now)
    add(store, "a")
    for _ in range(2):
        now += 23 * HOUR
        assert has(store, "a")
    now += 24 * HOUR
    with pytest.raises(NotStoredError, match="has expired"):
        store.conversation("a")
    assert store.num_bytes == 0


def test_a_chain_takes_linear_memory_and_all_of_it_is_counted():
    store, conversation, num_turns = ResponseStore(), [], 300
    tracemalloc.start()
    for turn in range(num_turns):
        question = {"role": "user", "content": str(turn)}
        conversation = add(store, turn, [*conversation, question], size=1000)
    del conversation
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < store.num_bytes < num_turns * 3000


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20)), max_size=30))
def test_deleting_responses_leaves_the_others_whole_and_at_last_frees_all(steps):
    store, expected = ResponseStore(), {}
    for name, (deletes, pick) in enumerate(steps):
        chosen = list(expected)[pick % len(expected)] if expected else None
        if deletes and chosen is not None:
            store.delete(str(chosen))
            del expected[chosen]
        else:
            question = {"role": "user", "content": "ab"[pick % 2]}
            expected[name] = add(store, name, [*expected.get(chosen, ()), question])
    for name, conversation in expected.items():
        assert store.conversation(str(name)) == conversation
        store.delete(str(name))
    assert store.num_bytes == 0


def test_references_cannot_add_up_to_more_than_a_body():
    store = ResponseStore()
    add(store, "a", size=2**20)
    with pytest.raises(TooLargeError, match="16777216 bytes"):
        ResponsesBody(input=[{"id": "msg_a"}] * 17).to_turn(store)
