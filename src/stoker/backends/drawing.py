"""Sampling from logits in host memory, for back ends that have no sampler of their own."""

from collections.abc import Callable, Sequence

from stoker.core.arrays import Floats
from stoker.core.draw import Draw, draw_tokens


def fastest_draw() -> Callable[[Floats, Sequence[Draw]], list[int]]:
    """The native sampler if it was built, or else NumPy's."""
    try:
        from stoker.backends.native import _kernels
    except ImportError:
        return draw_tokens
    plan = _kernels.Plan(_kernels.instruction_sets()[0], threads=1)
    return lambda logits, draws: plan.draw(logits, logits.shape[1], logits.shape[1], tuple(draws))
