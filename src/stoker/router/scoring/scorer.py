"""From a prompt to each pod's score."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from stoker.multimodal.placement import EncodedPrompt
from stoker.protocol.request import ChatPrompt, Prompt
from stoker.router.image_estimates import needs_estimate, with_stand_ins
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.text.renderer import Renderer

MAX_SCORED_TOKENS = 2**20
UNKNOWN_IMAGE = "[image]"  # stands in, so that what comes before the first image is scored
_DEFAULT_BLOCK_SIZE = 16


@dataclass(frozen=True)
class ScoreRequest:
    prompt: Prompt
    model: str | None
    pods: Collection[str] = ()  # none means all
    cache_salt: str | None = None
    chat_template: str | None = None  # Jinja, in place of the model's


class CachedAs(NamedTuple):
    """How some caches name the blocks of a model or an adapter."""

    model: str
    lora_name: str | None = None
    adapter_digest: str = ""


class Scores(NamedTuple):
    by_pod: dict[str, float] | None  # None if the prompt is shorter than a block
    rendered: str  # a conversation's text; empty if only a worker can render it


def encode_for_scoring(
    renderer: Renderer, request: ScoreRequest
) -> tuple[list[EncodedPrompt], str]:
    """The tokens that a pod may make, and the text that a conversation was rendered to.

    Events do not say which server a pod runs, but it holds only the tokens that it makes.
    """
    if needs_estimate(renderer, request.prompt):
        request = replace(request, prompt=with_stand_ins(request.prompt, UNKNOWN_IMAGE))
    if not isinstance(request.prompt, ChatPrompt):
        return [renderer.encode_with_images(request.prompt, MAX_SCORED_TOKENS)], ""
    rendered = renderer.render(request.prompt, request.chat_template)
    if request.chat_template is not None:
        return [renderer.encode_with_images(rendered, MAX_SCORED_TOKENS)], rendered.text
    return renderer.encode_every_way(request.prompt, MAX_SCORED_TOKENS), rendered.text


def score_tokens(
    index: KVIndex,
    request: ScoreRequest,
    models: Mapping[CachedAs, Collection[str] | None],
    encodings: list[EncodedPrompt],
    rendered: str,
) -> Scores:
    """`models` has each way to name the blocks, with the pods for which it holds, or None."""
    if max(len(each.token_ids) for each in encodings) < min(
        score_unit(index, model) for model, *_ in models
    ):
        return Scores(None, rendered)
    several = []
    for ((model, name, digest), pods), encoded in product(models.items(), encodings):
        prompt = PromptKeys(encoded.token_ids, name, request.cache_salt, digest, encoded.image_keys)
        scores = _scores(index, model, prompt, request.pods)
        several.append({pod: n for pod, n in scores.items() if pods is None or pod in pods})
    return Scores(best_scores(several), rendered)


def score_unit(index: KVIndex, model: str) -> int:
    """Tokens per point of score: the same for all of a model's pods, so that scores compare."""
    return min(index.block_sizes(model), default=_DEFAULT_BLOCK_SIZE)


def pod_scores(
    index: KVIndex,
    model: str,
    token_ids: Sequence[int],
    pods: Collection[str] = (),
    lora_name: str | None = None,
    cache_salt: str | None = None,
    adapter_digest: str = "",
) -> dict[str, float]:
    """Cached blocks by pod, as in llm-d. No `pods` means all. A pod's best rank counts."""
    return _scores(index, model, PromptKeys(token_ids, lora_name, cache_salt, adapter_digest), pods)


def _scores(
    index: KVIndex, model: str, prompt: PromptKeys, pods: Collection[str]
) -> dict[str, float]:
    matches = index.match(model, prompt)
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


def best_scores(several: Iterable[Mapping[str, float]]) -> dict[str, float]:
    best: dict[str, float] = {}
    for scores in several:
        best |= {pod: max(score, best.get(pod, score)) for pod, score in scores.items()}
    return best
