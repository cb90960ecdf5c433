"""Both samplers draw from the right distribution, and draw the same tokens."""

import numpy as np
import pytest

from stoker.backends.native import _kernels
from stoker.backends.sampling import NO_TOKEN, SamplingInput, sample_tokens

KEYS = np.random.default_rng(0).integers(2**64, size=4_000, dtype=np.uint64).tolist()


def native(instruction_set):
    plan = _kernels.Plan(instruction_set, 2)
    return lambda logits, draws: plan.sample(logits, logits.shape[1], logits.shape[1], tuple(draws))


@pytest.fixture(params=["numpy", _kernels.instruction_sets()[0]])
def draw(request):
    return sample_tokens if request.param == "numpy" else native(request.param)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "weights"),
    [
        (1, 0, 1, 0, [5, 40, 10, 30, 15]),
        (0.5, 0, 1, 0, [25, 1600, 100, 900, 225]),
        (0, 0, 1, 0, [0, 1, 0, 0, 0]),
        (1, 2, 1, 0, [0, 40, 0, 30, 0]),
        (1, 0, 0.8, 0, [0, 40, 0, 30, 15]),
        (1, 0, 0, 0, [0, 1, 0, 0, 0]),
        (1, 0, 1, 0.2, [0, 40, 10, 30, 15]),
        (1, 3, 0.8, 0, [0, 40, 0, 30, 0]),  # top-p is of what top-k left
    ],
)
def test_frequencies(draw, temperature, top_k, top_p, min_p, weights):
    logits = np.log(np.float32([[5, 40, 10, 30, 15]]))
    tokens = draw(logits, [SamplingInput(0, temperature, top_k, top_p, min_p, key) for key in KEYS])
    expected = np.array(weights) / sum(weights)
    actual = np.bincount(tokens, minlength=5) / len(KEYS)
    assert (abs(actual - expected) <= 4 * np.sqrt(expected * (1 - expected) / len(KEYS))).all()


def test_rows_without_a_token_say_so(draw):
    logits = np.float32([[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, 3, -np.inf]])
    for temperature in (0, 1):
        draws = [SamplingInput(row, temperature, 0, 0.9, 0, 1) for row in range(4)]
        assert draw(logits, draws) == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 1]


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
@pytest.mark.parametrize("vocab_size", [1, 63, 1_000, 20_011])
def test_native_draws_what_numpy_draws(instruction_set, vocab_size):
    rng = np.random.default_rng(vocab_size)
    logits = (rng.normal(size=(8, vocab_size)) * 3).astype(np.float32)
    logits[:2] = logits[:2].round()  # ties
    choices = ([0, 0.3, 1, 5], [0, 2, 40, 900], [1, 0.95, 0.5], [0, 0, 0.05])
    draws = [
        SamplingInput(number % 8, *(rng.choice(values).item() for values in choices), key)
        for number, key in enumerate(KEYS[:200])
    ]
    assert native(instruction_set)(logits, draws) == sample_tokens(logits, draws)
