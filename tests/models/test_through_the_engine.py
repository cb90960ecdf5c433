"""Families with experts, windows or state, in a mixed batch and again from each tier of cache."""

import gc

import numpy as np
import pytest
from support.families import FAMILIES
from support.mistakes import MISTAKES
from support.routing import CHAT, Router, Worker
from support.server import wait_until
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker import LLM, SamplingParams

NAMES = [name for name in FAMILIES if name.startswith(("gemma", "qwen3.5")) or "moe" in name]
NAMES += ["mixtral", "gpt-oss", "mistral-window", "granite4-mamba"]
# With the error that a logprob may have: at the median, and at worst.
BACKENDS = {
    "native": ({"backend": "native"}, None, None),
    "openvino": ({"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"}, 1e-4, 1e-3),
    "torch": ({"backend": "torch", "device": "cpu"}, 1e-4, 1e-3),
    "cuda": ({"device": "cuda", "dtype": "f32"}, 1e-4, 1e-3),
}
# As measured. Native rounds alike on every CPU, but the random weights may differ in a last bit.
NATIVE_ERRORS = {
    "qwen3-moe": (0.0534, 0.293),
    "granite-moe": (0.0047, 0.026),
    "granite4-moe": (0.0048, 0.023),
    "gemma3": (0.0382, 0.191),
    "gemma4-edge": (0.0094, 0.061),
    "gemma4-moe": (0.0108, 0.192),
    "gemma4-unified": (0.0079, 0.051),
    "qwen3.5": (0.0815, 0.534),
    "qwen3.5-moe": (0.0787, 0.906),
    "mixtral": (0.0653, 0.637),
    "gpt-oss": (0.0367, 0.242),
    "mistral-window": (0.0500, 0.351),
    "qwen4-moe": (0.0107, 0.072),
    "lfm2-moe": (0.0353, 0.19),
    "glm4-moe": (0.0333, 0.281),
    "glm4-moe-lite": (0.0576, 0.418),
    "granite4-mamba": (0.006, 0.065),
}
NATIVE_MARGINS = 1.5, 2
LIMITS = {"max_num_batched_tokens": 45, "max_num_seqs": 3, "kv_cache_tokens": 1024, "threads": 1}
PROMPTS = [random_tokens(length, seed=length) for length in (215, 120, 2)]
SCORE = "/score_chat_completions"
PARAMS = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=5)


@pytest.fixture(scope="module", params=NAMES)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family") / request.param
    return save_tiny_checkpoint(folder, **FAMILIES[request.param])


def native_limits(name):
    return np.multiply(NATIVE_ERRORS[name], NATIVE_MARGINS)


def logprob_errors(checkpoint, results):
    texts = [each.prompt_token_ids + each.outputs[0].token_ids for each in results]
    errors = []
    for result, logits in zip(results, reference_logits(checkpoint, texts), strict=True):
        rows = logits[len(result.prompt_token_ids) - 1 : -1]
        expected = rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)
        for row, top in zip(expected, result.outputs[0].logprobs, strict=True):
            errors += [abs(row[token] - given.logprob) for token, given in top.items()]
    return errors


@pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=[pytest.mark.cuda] * (name == "cuda")) for name in BACKENDS],
)
def test_logprobs_match_transformers_when_cached_too(checkpoint, backend, tmp_path):
    options, median_limit, worst_limit = BACKENDS[backend]
    if backend == "native":
        median_limit, worst_limit = native_limits(checkpoint.name)
    rounds = []
    for num_rounds in (2, 1):
        llm = LLM(checkpoint, kv_disk_cache=tmp_path, max_model_len=256, **options, **LIMITS)
        rounds += [llm.generate(PROMPTS, PARAMS, use_tqdm=False) for _ in range(num_rounds)]
        llm._engine.engine.connector.flush()
        del llm
        gc.collect()
    hits = [[result.num_cached_tokens for result in results] for results in rounds]
    assert hits == [[0, 0, 0], [192, 96, 0], [192, 96, 0]]
    errors = logprob_errors(checkpoint, [result for results in rounds for result in results])
    assert np.median(errors) < median_limit and max(errors) < worst_limit, (
        np.median(errors),
        max(errors),
    )
    if backend == "native":
        first, *later = ([result.outputs for result in results] for results in rounds)
        assert later == [first, first]


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("name", ["granite-moe", "qwen3.5-moe"])  # the least and greatest errors
def test_a_mistake_exceeds_the_native_limits(name, mistake, tmp_path, monkeypatch):
    save_tiny_checkpoint(tmp_path, **FAMILIES[name])
    mistake(monkeypatch)
    llm = LLM(tmp_path, max_model_len=256, backend="native", **LIMITS)
    errors = logprob_errors(tmp_path, llm.generate(PROMPTS, PARAMS, use_tqdm=False))
    median_limit, worst_limit = native_limits(name)
    assert np.median(errors) > median_limit and max(errors) > worst_limit


def test_a_hybrids_second_turn_is_routed_to_its_first_and_reuses_it(tmp_path):
    save_tiny_checkpoint(tmp_path, **FAMILIES["qwen3.5"], max_position_embeddings=2048)
    first = [{"role": "user", "content": "0123456789" * 99}]
    with Worker(tmp_path) as one, Worker(tmp_path) as other, Router([one, other]) as router:
        reply = router.post(CHAT, messages=first, max_tokens=40, temperature=0)
        length, holder = reply.json["usage"]["prompt_tokens"], reply.headers["x-stoker-worker"]
        assert 1000 <= length < 1040
        second = [*first, reply.json["choices"][0]["message"], {"role": "user", "content": "Go on"}]
        scored = {"model": "tiny", "messages": second}
        wait_until(lambda: router.post(SCORE, **scored).json["podScores"].get(holder, 0) >= 30)
        worker, expected, cached = router.place(CHAT, messages=second)
    assert (worker, expected) == (holder, cached)
    assert cached > 0.95 * length
