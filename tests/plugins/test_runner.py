"""A back end under a host's pages."""

import numpy as np
import pytest
from support.adapters import save_adapter
from support.families import FAMILIES
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker.backends.base import Chunk
from stoker.plugins.runner import Runner, engine_config, refuse_other_models
from stoker.protocol.errors import StokerError


def runner_of(checkpoint, page_size, cache_bytes=None, **settings):
    config = engine_config(str(checkpoint), "main", backend="native", threads=1, **settings)
    return Runner(config, page_size, cache_bytes)


def test_a_page_may_hold_several_blocks(tiny_llama):
    tokens, rows = random_tokens(150), []
    for page_size, pages, others in (32, [7, 1, 4, 2, 6, 0], [3, 5]), (96, [2, 0], [1]):
        runner = runner_of(tiny_llama, page_size)
        runner.allocate(8)
        runner.forward([Chunk(tokens[:70], 0, pages, 0), Chunk(tokens[90:], 0, others, 0)])
        rows.append(runner.forward([Chunk(tokens[70:], 70, pages, 1)]).to_array().copy())
    np.testing.assert_array_equal(*rows)


def test_a_page_must_be_whole_blocks(tiny_llama):
    with pytest.raises(StokerError, match="multiple of 32"):
        runner_of(tiny_llama, 48)


def test_the_cache_is_sized_in_tokens_or_bytes(tiny_llama):
    runner = runner_of(tiny_llama, 64, kv_cache_tokens=650)
    assert runner.affordable_pages() == 11
    assert runner_of(tiny_llama, 64, 20 * runner.page_bytes + 1).affordable_pages() == 20
    with pytest.raises(StokerError, match="is free"):
        runner_of(tiny_llama, 64, 1 << 50).affordable_pages()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), **FAMILIES["qwen3.5"])


def test_requests_keep_their_recurrent_states_apart(hybrid):
    tokens, runner = random_tokens(100), runner_of(hybrid, 64, max_num_seqs=2)
    runner.allocate(3)
    alone = runner.forward([Chunk(tokens, 0, [0, 1], 1)]).to_array().copy()
    runner.forward([Chunk(tokens[:70], 0, [2, 0], 0, state_id=1)])
    runner.forward([Chunk(tokens[50:], 0, [1], 0, state_id=0)])
    found = runner.forward([Chunk(tokens[70:], 70, [2, 0], 1, state_id=1)]).to_array()
    np.testing.assert_array_equal(found, alone)


def test_states_take_at_most_half_of_the_cache_unless_told(hybrid, tiny_llama, caplog):
    def counts(*arguments, **settings):
        states = runner_of(hybrid, 32, *arguments, **settings).states
        return states.num_running, states.num_checkpoints

    state_bytes = runner_of(hybrid, 32).state_bytes
    runner = runner_of(hybrid, 32, 11 * state_bytes)
    assert runner.affordable_pages() == 6 * state_bytes // runner.page_bytes
    assert "At most 2 requests run at once, not 64" in caplog.text
    assert counts(11 * state_bytes) == (2, 3)
    assert counts(11 * state_bytes, enable_prefix_caching=False) == (5, 0)
    assert counts(11 * state_bytes, state_cache_slots=9) == (4, 5)
    assert counts(max_num_seqs=1) == (1, 64)
    assert counts(max_num_seqs=1, kv_cache_tokens=2560) == (1, 10)
    assert runner_of(tiny_llama, 32).num_states == 0


def resume(runner, tokens, pages, num_cached, salt=(), state_id=0):
    """A host's part: what is left of a prompt, of which it has `num_cached` tokens in `pages`."""
    runner.states.begin(state_id, start := runner.states.find(salt, tokens, num_cached))
    return Chunk(tokens[start.length :], start.length, pages, 1, state_id=state_id)


@pytest.mark.parametrize("family", ["qwen4-moe", "lfm2"])  # the first looks n-grams up
def test_a_prompt_resumes_near_an_earlier_end_at_a_fork_and_far_into_a_text(family, tmp_path):
    folder = save_tiny_checkpoint(tmp_path, **FAMILIES[family], max_position_embeddings=1024)
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 1024, "kv_cache_tokens": 1024}
    runner, fresh = (runner_of(folder, 32, **limits) for _ in range(2))
    for each in runner, fresh:
        each.allocate(64)
    first, pages = random_tokens(700), list(range(22))

    def cached(tokens, num_shared, salt=()):
        own = pages[: num_shared // 32] + list(range(30, 60))
        chunk = resume(runner, tokens, own, num_shared, salt)
        expected = fresh.forward([Chunk(tokens, 0, list(range(30)), 1)]).to_array()
        np.testing.assert_array_equal(runner.forward([chunk]).to_array(), expected)
        return chunk.past_len

    runner.forward([resume(runner, first, pages, 0)])
    assert cached(first[:690] + random_tokens(40, 1), 672) == 672
    assert cached(first[:600] + random_tokens(40, 2), 576) == 512
    assert cached(first[:600] + random_tokens(40, 3), 576) == 576
    assert cached(first, 672, salt=["another tenant"]) == 0
    assert cached(first, 480) == 0  # the host has evicted the later pages


def test_a_request_does_not_run_ahead_of_the_pages_that_it_shares(hybrid):
    runner, tokens = runner_of(hybrid, 32, max_num_seqs=2), random_tokens(200)
    runner.allocate(16)
    expected = runner.forward([Chunk(tokens, 0, list(range(8, 15)), 1)]).to_array().copy()
    runner.forward([resume(runner, tokens[:90], [8, 9, 10], 0)])  # its pages are then evicted
    writer = resume(runner, tokens[:70], [0, 1, 2], 0)
    reader = resume(runner, tokens, [0, 1, 3, 4, 5, 6, 7], 64, state_id=1)
    assert reader.past_len == 64
    np.testing.assert_array_equal(runner.forward([writer, reader]).to_array()[1:], expected)


def test_the_checkpoint_that_was_used_longest_ago_goes_first(hybrid):
    runner = runner_of(hybrid, 32, max_num_seqs=1, state_cache_slots=3)
    runner.allocate(2)
    prompts = [random_tokens(50, seed) for seed in range(3)]
    for index, num_cached in (0, 0), (1, 0), (0, 32), (2, 0):
        chunk = resume(runner, prompts[index], [0, 1], num_cached)
        runner.forward([chunk])
    assert [runner.states.find((), each, 32).length for each in prompts] == [32, 0, 32]
    with pytest.raises(RuntimeError, match="no recurrent state after 32 tokens"):
        runner.forward([Chunk(prompts[1][32:], 32, [0, 1], 1)])


def test_adapters_take_each_others_slots_between_steps(tiny_llama, tmp_path):
    runner, tokens = runner_of(tiny_llama, 32, enable_lora=True, max_loras=2), random_tokens(20)
    runner.allocate(3)
    adapters = [
        runner.adapters.read(name, str(save_adapter(tmp_path / name, seed)))
        for seed, name in enumerate("abc")
    ]
    adapters.append(None)
    rows = {}
    for step in (0, 1, 3), (2, 0), (1, 3, 2), (0, 1), (2,):
        slots = runner.adapters.slots([adapters[index] for index in step])
        chunks = [Chunk(tokens, 0, [at], 1, adapter_slot=slot) for at, slot in enumerate(slots)]
        for index, row in zip(step, runner.forward(chunks).to_array(), strict=True):
            assert rows.setdefault(index, row.tobytes()) == row.tobytes()
    assert len(set(rows.values())) == 4
    with pytest.raises(StokerError, match=r"adapter 'wide'.*--max-lora-rank"):
        runner.adapters.read("wide", str(save_adapter(tmp_path / "wide", rank=32)))


def test_what_only_stoker_serve_does_is_refused_by_name(tiny_llama, tmp_path, monkeypatch):
    with pytest.raises(StokerError, match="does not support an adapter as the model"):
        refuse_other_models(str(save_adapter(tmp_path / "adapter")), None)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(StokerError, match="does not support embedders, rerankers"):
        refuse_other_models(str(tmp_path), None)
    monkeypatch.setenv("STOKER_DRAFT_MODEL", str(tiny_llama))
    with pytest.raises(StokerError, match="does not support STOKER_DRAFT_MODEL"):
        runner_of(tiny_llama, 32)
