"""What comes before a request's last turn: `context` adds to it, and `truncate` takes from it."""

from itertools import takewhile

from msgspec.structs import replace

from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Generator, ModelCard
from stoker.protocol.request import (
    SYSTEM_ROLES,
    ChatPrompt,
    GenerationRequest,
    TokenPrompt,
    Truncation,
)

_ANSWERS_SHARE = 4  # truncation keeps up to a quarter of the context free
_USUAL_ROOM = 2048  # tokens, for an answer with no num_predict


async def after_context(
    generator: Generator, request: GenerationRequest, context: list[int]
) -> GenerationRequest:
    """The request as the next turn of the conversation whose tokens are `context`.

    A template writes only whole conversations, with a BOS token or a system prompt of its own. So
    the turn's tokens are the end that two conversations share, whose first answers differ.
    """
    (chat,) = request.prompts
    assert isinstance(chat, ChatPrompt)

    async def tokens_after(answer: str) -> list[int]:
        opening = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]
        whole = replace(chat, messages=[*opening, *chat.messages])
        return await generator.tokenize(request.model, whole)

    one, other = await tokens_after("yes"), await tokens_after("no")
    pairs = zip(reversed(one), reversed(other), strict=False)
    num_shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    turn = one[len(one) - num_shared :]
    # An answer that ended by itself has the token that closes its turn already.
    is_closed = turn[:1] == context[-1:]
    return replace(request, prompts=[TokenPrompt(context + turn[is_closed:])])


def can_be_truncated(request: GenerationRequest) -> bool:
    """A chat's last turn always stays, and so does all around a gap."""
    (prompt,) = request.prompts
    return (
        len(_turn_starts(prompt)) > 1 if isinstance(prompt, ChatPrompt) else not request.is_infill
    )


async def truncated(
    generator: Generator, request: GenerationRequest, card: ModelCard
) -> tuple[GenerationRequest, int]:
    """Leaves out a chat's oldest turns, or another prompt's first tokens, to make room.

    Also returns the number of messages that it has left out.
    """
    if card.max_model_len is None or not can_be_truncated(request):
        return request, 0
    room = min(request.params.max_tokens or _USUAL_ROOM, card.max_model_len // _ANSWERS_SHARE)
    limit = card.max_model_len - room
    (chat,) = request.prompts
    if not isinstance(chat, ChatPrompt):
        return replace(request, truncation=Truncation(limit)), 0

    def from_message(start: int) -> ChatPrompt:
        kept = [each for each in chat.messages[:start] if each["role"] in SYSTEM_ROLES]
        return replace(chat, messages=[*kept, *chat.messages[start:]])

    async def fits(start: int) -> bool:
        try:
            return len(await generator.tokenize(card.name, from_message(start))) <= limit
        except StokerError as error:
            # Another fault is for generation to report. Some workers can generate but not count.
            return getattr(error, "code", None) != "context_length_exceeded"

    if await fits(0):
        return request, 0
    starts = _turn_starts(chat)
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await fits(starts[middle]) else (middle + 1, high)
    rest = from_message(starts[low])
    return replace(request, prompts=[rest]), len(chat.messages) - len(rest.messages)


def _turn_starts(chat: ChatPrompt) -> list[int]:
    """Only a user's message begins a turn, so no result loses its call."""
    return [at for at, each in enumerate(chat.messages) if each["role"] == "user"]
