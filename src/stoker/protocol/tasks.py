"""Matching a request to a model that does what it asks."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from stoker.protocol.errors import NO_MODEL, RequestError
from stoker.protocol.generator import ModelCard, Task
from stoker.protocol.pooling import PoolingTask

RequestTask = Literal["generate"] | PoolingTask


class TaskInfo(NamedTuple):
    verb: str
    route: str
    served_by: tuple[Task, ...]  # the tasks of models, in the order in which a default is sought


TASKS: dict[RequestTask, TaskInfo] = {
    "generate": TaskInfo("generate text", "/v1/chat/completions or /v1/completions", ("generate",)),
    "embed": TaskInfo("make embeddings", "/v1/embeddings", ("embed",)),
    "rerank": TaskInfo("rerank", "/v1/rerank", ("rerank",)),
    "score": TaskInfo("score pairs", "/score", ("rerank", "embed")),
    "classify": TaskInfo("classify texts", "/classify", ("classify", "rerank")),
    "token_classify": TaskInfo("classify tokens", "/pooling", ("token_classify",)),
}


def serves(card: ModelCard, task: RequestTask) -> bool:
    """A model whose server does not say what it is for may serve anything."""
    return card.task is None or card.task in TASKS[task].served_by


def check_task(card: ModelCard, task: RequestTask) -> None:
    if card.task is not None and not serves(card, task):
        raise RequestError(
            f"the model {card.name!r} does not {TASKS[task].verb}; "
            f"it serves {TASKS[card.task].route}",
            "model",
        )


def default_model(cards: Iterable[ModelCard], task: RequestTask | None) -> str:
    """For a request that names none. `cards` are without aliases and adapters.

    With no task, as when tokenising, language models come first.
    """
    if not (cards := list(cards)):
        raise RequestError(f"this server has {NO_MODEL}", "model")
    names: set[str] = set()
    for wanted in TASKS[task or "generate"].served_by:
        names = names or {card.name for card in cards if card.task == wanted}
    names = names or {card.name for card in cards if task is None or card.task is None}
    if task in (None, "generate"):
        names |= {card.name for card in cards if card.task is None}
    if not names and task is not None:
        check_task(cards[0], task)
    if len(names) > 1:
        raise RequestError(f"model is required: one of {', '.join(sorted(names))}", "model")
    return names.pop()
