"""Matches as llm-d's scores: blocks for each pod."""

from collections.abc import Collection, Sequence

from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys

_DEFAULT_BLOCK_SIZE = 16


def score_unit(index: KVIndex, model: str) -> int:
    """Tokens in a point: one size for all of a model's pods, so that their scores compare."""
    return min(index.block_sizes(model), default=_DEFAULT_BLOCK_SIZE)


def pod_scores(
    index: KVIndex,
    model: str,
    token_ids: Sequence[int],
    pods: Collection[str] = (),
    lora_name: str | None = None,
    cache_salt: str | None = None,
) -> dict[str, float]:
    """No `pods` means all. A pod with several ranks gets the score of its best."""
    matches = index.match(model, PromptKeys(token_ids, lora_name, cache_salt))
    unit = score_unit(index, model)
    wanted = set(pods)
    scores: dict[str, float] = {}
    for (pod, _, _), (num_tokens, weighted) in matches.items():
        if not wanted or pod in wanted:
            # Sums of weights carry rounding errors, as in 3.8000000000000003.
            score = num_tokens / unit if weighted == num_tokens else round(weighted / unit, 9)
            if score >= scores.get(pod, 0):
                scores[pod] = score
    return scores
