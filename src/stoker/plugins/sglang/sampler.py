"""Draws tokens with Stoker's sampler, once SGLang has applied its penalties and grammars.

SGLang's own sorts the vocabulary for top-p, and needs a GPU kernel for seeds.
"""

from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler

from stoker.backends.host_logits import fastest_draw
from stoker.core.draw import Draw
from stoker.core.sampling import SamplingParams
from stoker.engine.sampler import noise_seed, prepare_draw
from stoker.engine.sequence import Sequence

SAMPLER = "stoker"

_DEFAULTS = SamplingParams()


class StokerSampler(Sampler):
    def __init__(self) -> None:
        super().__init__()
        self._draw = fastest_draw()

    def _sample_from_probs(
        self, probs: torch.Tensor, info: Any, positions: torch.Tensor, simple_sampling_case: bool
    ) -> tuple[torch.Tensor, None]:
        """`probs` has had the temperature applied."""
        seeds = [None] * len(probs) if info.sampling_seeds is None else info.sampling_seeds.tolist()
        columns = (part.tolist() for part in (info.top_ks, info.top_ps, info.min_ps, positions))
        draws = []
        for row, (seed, top_k, top_p, min_p, at) in enumerate(zip(seeds, *columns, strict=True)):
            key = _key(seed, at + 1)
            draws.append(Draw(row, float(top_k != 1), top_k, top_p, min_p, key))
        tokens = self._draw(probs.log().numpy(), draws)
        # For a row with nothing to draw, SGLang's own gives an arbitrary token too.
        return torch.tensor(tokens, dtype=torch.int32).clamp_(min=0), None


def _key(seed: int | None, num_tokens: int) -> int:
    """The one that `stoker serve` uses for the token after so many."""
    empty = Sequence([], _DEFAULTS, 0, frozenset(), noise_seed(seed, 0))
    return prepare_draw(empty, 0, num_tokens).key
