"""The plain ways to run experts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.backends.torch import experts
from stoker.backends.torch.functions import gate


@pytest.mark.parametrize("way", [experts.in_runs, experts.in_tiles])
@pytest.mark.parametrize("num_tokens", [1, 50])
def test_only_the_chosen_experts_are_read(way, num_tokens):
    torch.manual_seed(0)
    x, first, second = torch.randn(num_tokens, 8), torch.randn(9, 12, 8), torch.randn(9, 8, 6)
    chosen = torch.tensor([2, 3, 7])[torch.rand(num_tokens, 3).argsort()[:, :2]]
    gating, used = (1.0, 0.0, 7.0, 1.0), set()

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if args and args[0] is first:
                used.update(torch.as_tensor(args[2]).flatten().tolist())
            return func(*args, **(kwargs or {}))

    with Reads():
        actual = way(x, chosen, gating, first, None, None, second, None, None)
    assert used == set(chosen.flatten().tolist())
    hidden = gate(torch.einsum("ti,tkoi->tko", x, first[chosen]).flatten(0, 1), gating)
    expected = torch.einsum("pi,poi->po", hidden, second[chosen.flatten()])
    torch.testing.assert_close(actual.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("num_tokens", [1, 3, 50])
def test_weights_laid_by_input_give_the_same_and_others_are_not_read(num_tokens):
    torch.manual_seed(0)
    x, first, second = torch.randn(num_tokens, 8), torch.randn(9, 12, 8), torch.randn(9, 8, 6)
    biases, gating = (torch.randn(9, 12), torch.randn(9, 8)), (1.0, 0.0, 7.0, 1.0)
    chosen = torch.tensor([2, 3, 7])[torch.rand(num_tokens, 3).argsort()[:, :2]]
    expected = experts.in_tiles(x, chosen, gating, first, None, biases[0], second, None, biases[1])

    for weights in (first, second):
        weights[[0, 1, 4, 5, 6, 8]] = torch.nan
    first, second = experts.by_input(first), experts.by_input(second)
    actual = experts.in_runs(x, chosen, gating, first, None, biases[0], second, None, biases[1])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
