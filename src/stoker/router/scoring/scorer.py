"""From a prompt to each pod's score."""

from collections.abc import Iterable, Mapping
from itertools import product

from stoker.protocol.request import ChatPrompt
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.scores import pod_scores, score_unit
from stoker.router.scoring.base import ScoreRequest, Scores
from stoker.text.renderer import Renderer

MAX_SCORED_TOKENS = 2**20


def encode_for_scoring(renderer: Renderer, request: ScoreRequest) -> tuple[list[list[int]], str]:
    """The tokens that a pod may make, and the text that a conversation was rendered to.

    Events do not say which server a pod runs, but it holds only the tokens that it makes.
    """
    if not isinstance(request.prompt, ChatPrompt):
        return [renderer.encode(request.prompt, MAX_SCORED_TOKENS)], ""
    rendered = renderer.render(request.prompt, request.chat_template)
    if request.chat_template is not None:
        return [renderer.encode(rendered, MAX_SCORED_TOKENS)], rendered.text
    return renderer.encode_every_way(request.prompt, MAX_SCORED_TOKENS), rendered.text


def score_tokens(
    index: KVIndex,
    request: ScoreRequest,
    models: set[tuple[str, str | None]],
    encodings: list[list[int]],
    rendered: str,
) -> Scores:
    """`models` has each name that caches of the model go by, with the adapter if it is one."""
    if max(map(len, encodings)) < min(score_unit(index, model) for model, _ in models):
        return Scores(None, rendered)
    scores = best_scores(
        pod_scores(index, model, token_ids, request.pods, lora_name, request.cache_salt)
        for (model, lora_name), token_ids in product(models, encodings)
    )
    return Scores(scores, rendered)


def best_scores(several: Iterable[Mapping[str, float]]) -> dict[str, float]:
    best: dict[str, float] = {}
    for scores in several:
        best |= {pod: max(score, best.get(pod, score)) for pod, score in scores.items()}
    return best
