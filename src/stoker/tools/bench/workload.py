"""What the load generator sends."""

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

COMMON_VOCAB_SIZE = 30_000  # below the size of the smallest vocabulary in common use


@dataclass(frozen=True)
class Workload:
    """Prompts are random token ids, so no server gains from its prefix cache."""

    num_prompts: int
    max_concurrency: int
    input_len: int
    output_len: int
    request_rate: float | None = None  # per second, with Poisson arrivals; None: all at once
    seed: int | None = None  # None: new prompts in every run
    vocab_size: int = COMMON_VOCAB_SIZE

    def body(self, model: str, rng: random.Random) -> dict[str, Any]:
        first = self.vocab_size // 30  # past the special tokens that vocabularies start with
        return {
            "model": model,
            "prompt": [rng.randrange(first, self.vocab_size) for _ in range(self.input_len)],
            "max_tokens": self.output_len,
            "ignore_eos": True,
            "temperature": 0.8,
            "top_k": 40,
            "top_p": 0.95,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def arrival_times(self, rng: random.Random) -> list[float]:
        """When to send each request, in seconds from the start."""
        rate = self.request_rate
        gaps = (rng.expovariate(rate) if rate else 0.0 for _ in range(self.num_prompts - 1))
        return list(accumulate(gaps, initial=0.0))
