"""From a prompt to each pod's score."""

from stoker.core.request import ChatPrompt
from stoker.core.scoring import ScoreRequest, Scores
from stoker.kvindex.index import KVIndex
from stoker.kvindex.scores import pod_scores, score_unit
from stoker.text.prompts import PromptEncoder

MAX_SCORED_TOKENS = 2**20


def encode_for_scoring(encoder: PromptEncoder, request: ScoreRequest) -> tuple[list[int], str]:
    """The tokens, and the text that a conversation was rendered to."""
    if not isinstance(request.prompt, ChatPrompt):
        return encoder.encode(request.prompt, MAX_SCORED_TOKENS), ""
    rendered = encoder.render(request.prompt, request.chat_template)
    prompt = request.prompt if request.chat_template is None else rendered
    return encoder.encode(prompt, MAX_SCORED_TOKENS), rendered.text


def score_tokens(
    index: KVIndex,
    request: ScoreRequest,
    models: set[tuple[str, str | None]],
    token_ids: list[int],
    rendered: str,
) -> Scores:
    """`models` has each name that caches of the model go by, with the adapter if it is one."""
    if len(token_ids) < min(score_unit(index, model) for model, _ in models):
        return Scores(None, rendered)
    scores: dict[str, float] = {}
    for model, lora_name in models:
        scores |= pod_scores(index, model, token_ids, request.pods, lora_name, request.cache_salt)
    return Scores(scores, rendered)
