"""A prompt's keys cover its images, as a worker's events do."""

import pytest

from stoker.protocol.block_hash import block_extras, root_hash, short_hashes
from stoker.protocol.kv_events.events import BlocksStored, CacheId, pack_tokens
from stoker.protocol.kv_events.wire import decode_batch, encode_batch
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.target import Target

TOKENS, CACHE = [7] * 64, CacheId("pod", "m", 0)
CAT, DOG = [(20, b"cat")], [(20, b"dog")]


@pytest.mark.parametrize("reveals_prompts", [False, True])
def test_blocks_match_up_to_another_image(reveals_prompts):
    extras, tokens = block_extras(CAT, 16), pack_tokens(TOKENS)
    hashes = short_hashes(root_hash(None), tokens, 16, extras)
    event = BlocksStored(hashes, None, tokens, 16, extras=[extras.get(at, b"") for at in range(4)])
    index = KVIndex()
    index.apply(CACHE, decode_batch(encode_batch([event], reveals_prompts=reveals_prompts)).events)
    prompts = [PromptKeys(TOKENS, image_keys=each) for each in (CAT, DOG, ())]
    assert [index.match("m", each)[CACHE].num_tokens for each in prompts] == [64, 16, 16]
    assert len({each.prefix_key(16) for each in prompts}) == 1
    assert len({each.prefix_key(32) for each in prompts}) == 3


@pytest.mark.parametrize(("is_estimate", "kept"), [(False, 0), (True, 64)])
def test_an_estimate_outlasts_the_wait_for_events(monkeypatch, is_estimate, kept):
    monkeypatch.setattr(EventFeed, "is_exact", True)
    target, prompt = Target(16, None), PromptKeys([*TOKENS, 7], is_estimate=is_estimate)
    target.feed = EventFeed(KVIndex(), CACHE)
    target.assume(prompt, {}, 0)
    target.await_events(prompt, 0, 1)
    assert target.match(prompt, {}, 60)[0] == kept
