"""For models with windows or state, a score is what the worker would really reuse."""

from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_backend import BLOCK_SIZE, fake_engine, make_sequence, run_to_end

from stoker.engine.kv_cache.changes import as_events
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.kv_events.wire import decode_batch, encode_batch
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys

CACHE = CacheId("pod", "model")
models = st.fixed_dictionaries(
    {"window": st.integers(2, 12), "spare_windows": st.integers(0, 12)}
) | st.fixed_dictionaries({"num_states": st.integers(2, 8), "checkpoint_interval": st.just(8)})
# Whole blocks, and then a token, since the last is always computed.
prompts = st.lists(st.integers(0, 1), min_size=1, max_size=9).map(
    lambda blocks: [token for token in blocks for _ in range(BLOCK_SIZE)] + [2, 2]
)


@settings(max_examples=150)
@given(models, st.lists(prompts, max_size=12), st.booleans())
def test_the_score_is_the_hit(model, prompts, reveals_prompts):
    engine, _ = fake_engine(max_num_batched_tokens=9, **model)
    cache, followed = engine.scheduler.cache, KVIndex()
    cache.take_changes()

    def tell(index, changes):
        events = as_events(changes, BLOCK_SIZE, engine.scheduler.limits.window_span)
        index.apply(
            CACHE, decode_batch(encode_batch(events, reveals_prompts=reveals_prompts)).events
        )

    for prompt in prompts:
        tell(restarted := KVIndex(), cache.snapshot())
        matches = [index.match("model", PromptKeys(prompt)) for index in (followed, restarted)]
        run_to_end(engine, sequence := make_sequence(prompt, 1))
        for match in matches:
            assert (match[CACHE].num_tokens if match else 0) == sequence.num_cached_tokens
        tell(followed, cache.take_changes())
