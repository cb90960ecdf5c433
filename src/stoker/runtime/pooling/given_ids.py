"""Telling a model's own token ids from another tokenizer's, which would embed as noise."""

import logging
from collections.abc import Sequence

from stoker.protocol.errors import RequestError
from stoker.text.renderer import Renderer

logger = logging.getLogger(__name__)

_ADVICE = "LangChain's OpenAIEmbeddings sends OpenAI's ids unless check_embedding_ctx_length=False"


class IdChecker:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        (probe,) = renderer.tokenizer.encode_many([("a",)], add_special_tokens=True)
        # One mark is enough, since a client that cuts a long input loses the other.
        added = [at for at in (0, -1) if probe.ids and probe.sequence_ids[at] is None]
        self._mark = (added[0], probe.ids[added[0]]) if added else None
        self._has_warned = False

    def check(self, ids: Sequence[object], name: str, param: str, has_special_tokens: bool) -> None:
        try:
            self._renderer.check_token_ids(ids, param)
        except RequestError as error:
            raise RequestError(f"{error}. Send text: {_ADVICE}", param) from None
        if not ids or not has_special_tokens:
            return
        if self._mark is None:
            # Any ids in range spell some text, and a short one often tokenises back to them.
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "A client sent token ids, which cannot be verified for a model without special "
                    "tokens. %s",
                    _ADVICE,
                )
            return
        at, token = self._mark
        if ids[at] != token:
            raise RequestError(
                f"{name} does not {'end' if at else 'start'} with the token id {token} "
                f"({self._renderer.tokenizer.decode([token]).strip()}), so its ids seem to be "
                f"another tokenizer's. Send text: {_ADVICE}. If they are this model's, tokenise "
                "with its special tokens, or send add_special_tokens: false (in OpenAI's SDK, "
                "inside extra_body) to embed them as they are",
                param,
            )
