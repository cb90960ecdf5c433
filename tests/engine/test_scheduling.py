import numpy as np
from support.fake_backend import fake_engine, logits_after, make_sequence, run_to_end

LONG = [0, 1, 2, 3, 4] * 20


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    engine, _ = fake_engine(max_num_batched_tokens=8)
    stream, long = make_sequence([1], max_tokens=50), make_sequence(LONG)
    engine.scheduler.add(stream)
    engine.scheduler.add(long)
    for _ in range(10):
        assert [output.sequence for output in engine.step()] == [stream]
    assert long.num_computed == 70


def test_a_short_prompt_does_not_wait_for_a_long_one():
    engine, _ = fake_engine(max_num_batched_tokens=8)
    long, short = make_sequence(LONG), make_sequence([5, 5, 5])
    engine.scheduler.add(long)
    engine.step()
    engine.scheduler.add(short)
    assert [output.sequence for output in engine.step()] == [short]
    assert long.num_computed == 8 + 5


def test_a_prefix_is_reused_in_whole_blocks_and_only_under_the_same_salt():
    engine, _ = fake_engine()
    run_to_end(engine, make_sequence(LONG[:18], max_tokens=1))
    same, salted, exact = (
        make_sequence(LONG[:30]),
        make_sequence(LONG[:30], salt="tenant"),
        make_sequence(LONG[:16]),
    )
    run_to_end(engine, same, salted, exact)
    # The last token is always computed: its logits give the first new token.
    assert [seq.num_cached_tokens for seq in (same, salted, exact)] == [16, 0, 12]


def test_equal_prompts_that_arrive_together_are_computed_once():
    engine, _ = fake_engine()
    sequences = [make_sequence(LONG[:17], max_tokens=1) for _ in range(3)]
    run_to_end(engine, *sequences)
    assert engine.scheduler.counters.computed_tokens == 17 + 1 + 1


def test_eviction_takes_the_oldest_prompt_from_its_end():
    engine, _ = fake_engine(num_blocks=8)
    old, recent = LONG[:13], [5] * 13
    for prompt in (old, recent, [4] * 12):
        run_to_end(engine, make_sequence(prompt, max_tokens=1))
    hashes = [make_sequence(p).block_hash(index, 4) for p in (old, recent) for index in range(3)]
    is_cached = [
        engine.scheduler.cache.pools[0].find(block_hash) is not None for block_hash in hashes
    ]
    assert is_cached == [True, True, False, True, True, True]


def test_preemption_loses_nothing():
    engine, _ = fake_engine(num_blocks=10)
    prompts = [[3, first] for first in range(4)]
    sequences = [make_sequence(prompt, max_tokens=30, temperature=0) for prompt in prompts]
    run_to_end(engine, *sequences)
    assert engine.scheduler.counters.preemptions > 0
    assert [[*sequence.token_ids] for sequence in sequences] == [greedy(p, 30) for p in prompts]


def test_prompt_logprobs_are_whole_when_the_prompt_is_cached_and_come_in_slices():
    engine, backend = fake_engine(max_logprob_tokens=5)
    run_to_end(engine, make_sequence(LONG[:20]))
    scored = make_sequence(LONG[:20], prompt_logprobs=0)
    run_to_end(engine, scored)
    rows = np.array([logits_after(LONG[:end]) for end in range(1, 20)])
    expected = rows[range(19), LONG[1:20]] - np.log(np.exp(rows).sum(axis=1))
    np.testing.assert_allclose([s.logprob for s in scored.prompt_logprobs], expected, atol=1e-5)
    assert max(len(batch.wanted_rows) for batch in backend.batches) == 5


def test_a_sequence_with_no_token_left_fails_alone():
    engine, _ = fake_engine()
    impossible = make_sequence([1], stop_token_ids=range(6), min_tokens=2)
    neighbour = make_sequence([2], temperature=0)
    outputs = run_to_end(engine, impossible, neighbour)
    assert [output.sequence for output in outputs if output.failed] == [impossible]
    assert [*neighbour.token_ids] == greedy([2], 8)
