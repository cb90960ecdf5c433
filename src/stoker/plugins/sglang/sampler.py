"""Draws tokens with Stoker's sampler, once SGLang has applied its penalties and grammars.

SGLang's own makes several passes over the vocabulary, and needs a GPU kernel for seeds.
"""

from random import Random
from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler
from sglang.srt.runtime_context import get_device

from stoker.backends.logits import fastest_sampler
from stoker.backends.sampling import SamplingInput
from stoker.engine.sampler import sampling_key, sampling_seed

SAMPLER = "stoker"


class StokerSampler(Sampler):
    def __init__(self) -> None:
        super().__init__()
        self._sampler = fastest_sampler()
        self._random = Random(get_device().random_seed)  # SGLang draws one if none is given

    def forward(
        self,
        output: Any,
        info: Any,
        return_logprob: bool,
        top_logprobs_nums: Any,
        token_ids_logprobs: Any,
        positions: torch.Tensor,
    ) -> Any:
        logits = output.next_token_logits.contiguous().numpy()
        tokens = self._sampler(logits, _sampling_inputs(info, positions.tolist(), self._random))
        # For a row with nothing to draw, SGLang's own gives an arbitrary token too.
        self._tokens = torch.tensor(tokens, dtype=torch.int32).clamp_(min=0)
        if not return_logprob:
            return self._tokens
        return super().forward(output, info, True, top_logprobs_nums, token_ids_logprobs, positions)

    def _sample_from_probs(self, *_: object) -> tuple[torch.Tensor, None]:
        """SGLang goes on to give these tokens' logprobs, as it defines them."""
        return self._tokens, None


def _sampling_inputs(info: Any, positions: list[int], random: Random) -> list[SamplingInput]:
    if info.sampling_seeds is None:
        # Greedy rows take none, so that health checks do not shift what --random-seed gives.
        seeds = [0 if top_k == 1 else random.getrandbits(63) for top_k in info.top_ks.tolist()]
    else:
        seeds = info.sampling_seeds.tolist()
    columns = (info.temperatures.flatten(), info.top_ks, info.top_ps, info.min_ps)
    rows = zip(seeds, positions, *(column.tolist() for column in columns), strict=True)
    return [
        # A greedy request has a top-k of 1.
        SamplingInput(
            row, 0.0 if top_k == 1 else temperature, top_k, top_p, min_p, _key(seed, at + 1)
        )
        for row, (seed, at, temperature, top_k, top_p, min_p) in enumerate(rows)
    ]


def _key(seed: int, num_tokens: int) -> int:
    """The one that `stoker serve` uses for the token after so many."""
    return sampling_key(sampling_seed(seed, 0), num_tokens)
