"""The sampler for accelerators gives what the host's gives."""

import numpy as np
import pytest
import torch

from stoker.backends.logits import HostLogits, LogitsProcessors, LogprobsQuery
from stoker.backends.sampling import NO_TOKEN, SamplingInput
from stoker.backends.torch.device_logits import DeviceLogits


def random_edit(rng, row, vocab_size):
    def some():
        tokens = rng.permutation(vocab_size)[: rng.integers(1, vocab_size + 1)].astype(np.int32)
        return tokens, rng.normal(size=len(tokens)).astype(np.float32) * 3

    mask = rng.integers(-(2**31), 2**31, max(vocab_size // 32, 1), np.int32) | 1
    parts = some(), (some()[0], 1.7), some(), mask
    return LogitsProcessors(row, *(part if rng.random() < 0.5 else None for part in parts))


@pytest.mark.parametrize("vocab_size", [1, 63, 5_000])
def test_tokens_and_scores(vocab_size):
    rng = np.random.default_rng(vocab_size)
    values = (rng.normal(size=(200, vocab_size)) * 3).astype(np.float32)
    values[:20] = values[:20].round()  # ties
    choices = ([0, 0.3, 1, 5], [0, 2, 40, 2**30], [1, 0.95, 0.5, 0], [0, 0, 0.05, 1])
    keys = rng.integers(2**64, size=190, dtype=np.uint64).tolist()
    draws = [
        SamplingInput(row, *(rng.choice(c).item() for c in choices), keys[row])
        for row in range(1, 190)
    ]
    edits = [random_edit(rng, row, vocab_size) for row in range(10, 190, 2)]
    device, host = DeviceLogits(torch.tensor(values), 190), HostLogits(values)
    tokens = device.sample(draws, edits)
    assert tokens == host.sample(draws, edits)

    queries = [LogprobsQuery(row, tokens[row - 1], row % 21) for row in range(20, 190)]
    for actual, expected in zip(device.logprobs(queries), host.logprobs(queries), strict=True):
        assert actual[:3] == pytest.approx(expected[:3], abs=1e-4)
        assert [token for token, _ in actual.top] == [token for token, _ in expected.top]
        assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_without_a_token_say_so(temperature):
    rows = [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, 3, -np.inf]]
    draws = [SamplingInput(row, temperature, 0, 0.9, 0, 1) for row in range(4)]
    assert DeviceLogits(torch.tensor(rows), 4).sample(draws) == [NO_TOKEN] * 3 + [1]
