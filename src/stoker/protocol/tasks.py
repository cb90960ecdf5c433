"""Matching a request to a model that does what it asks."""

from collections.abc import Iterable

from stoker.protocol.errors import RequestError
from stoker.protocol.generator import ModelCard, Task

_WORDS: dict[Task, tuple[str, str]] = {
    "generate": ("generate text", "/v1/chat/completions or /v1/completions"),
    "embed": ("make embeddings", "/v1/embeddings"),
    "rerank": ("rerank", "/v1/rerank"),
}


def check_task(card: ModelCard, task: Task) -> None:
    if card.task is not None and card.task != task:
        raise RequestError(
            f"the model {card.name!r} does not {_WORDS[task][0]}; it serves {_WORDS[card.task][1]}",
            "model",
        )


def default_model(cards: Iterable[ModelCard], task: Task | None) -> str:
    """For a request that names none. `cards` are at least one, without aliases and adapters.

    With no task, as when tokenising, language models come first.
    """
    cards = list(cards)
    names = {card.name for card in cards if card.task == (task or "generate")}
    names = names or {card.name for card in cards if task is None or card.task is None}
    if task in (None, "generate"):
        names |= {card.name for card in cards if card.task is None}
    if not names and task is not None:
        check_task(cards[0], task)
    if len(names) > 1:
        raise RequestError(f"model is required: one of {', '.join(sorted(names))}", "model")
    return names.pop()
