"""`--kv-disk-cache` on the real back ends, and behind a router."""

import gc
import shutil

import pytest
from safetensors.numpy import load_file, save_file
from support.routing import Router, Worker, fresh_tokens
from support.server import wait_until
from support.tiny import random_tokens

from stoker import LLM, SamplingParams

PROMPT = random_tokens(100)


def ask(checkpoint, folder, **options):
    """After a restart."""
    llm = LLM(checkpoint, kv_disk_cache=folder, kv_cache_tokens=512, threads=1, **options)
    (result,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=4, logprobs=0))
    llm._engine.engine.connector.flush()
    del llm
    gc.collect()
    return result.num_cached_tokens, result.outputs[0]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "native"},
        {"backend": "openvino"},
        {"device": "cpu", "dtype": "bf16"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_restart_continues_from_disk(tiny_llama, tmp_path, options):
    # Steps of one block, so that both runs compute the last tokens alike.
    options = options | {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    (cold, first), (warm, second) = (ask(tiny_llama, tmp_path, **options) for _ in range(2))
    assert (cold, warm) == (0, 96)
    assert second == first


def test_other_weights_or_another_precision_miss(tiny_llama, tmp_path):
    cache, moved = tmp_path / "cache", shutil.copytree(tiny_llama, tmp_path / "model")
    ask(tiny_llama, cache)
    assert ask(moved, cache)[0] == 96
    assert ask(moved, cache, weights="int4")[0] == 0
    tensors = load_file(moved / "model.safetensors")
    tensors["model.embed_tokens.weight"][PROMPT[0]] *= -1  # which no other prompt would show
    save_file(tensors, moved / "model.safetensors")
    assert ask(moved, cache)[0] == 0


def test_a_router_prefers_memory_to_disk_and_disk_to_nothing(tiny_llama, tmp_path):
    on_disk, on_both = fresh_tokens(200), fresh_tokens(200)
    with Worker(tiny_llama, "--kv-disk-cache", tmp_path) as worker:
        for prompt in (on_disk, on_both):
            worker.complete(prompt=prompt, max_tokens=1)
        worker.process.terminate()
        assert worker.process.wait() == 0
    with (
        Worker(tiny_llama) as plain,
        Worker(tiny_llama, "--kv-disk-cache", tmp_path) as restarted,
        Router([plain, restarted]) as router,
    ):
        plain.complete(prompt=on_both, max_tokens=1)

        def scores():
            return router.post("/score_completions", model="tiny", prompt=on_both).json

        wait_until(lambda: scores() == {plain.url: 6, restarted.url: 3})
        router.wait_for(plain, other_sequences=0)
        assert router.place(prompt=on_disk) == (restarted.url, 192, 192)
        assert router.place(prompt=on_both) == (plain.url, 192, 192)
