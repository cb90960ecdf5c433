"""Watches an answer go by, for its first token and its usage. It keeps only a few bytes."""

import re

from stoker.router.gateway.picking import Pick

# The Responses and Messages APIs open a stream with other events, before any token is computed.
_TOKEN_EVENT = re.compile(rb'"(?:choices|delta)":')
# In generated text, a quote is escaped, so these match only keys.
_COUNT = re.compile(
    rb'"(?:(cached_tokens|cache_read_input_tokens)|completion_tokens|output_tokens)": ?(\d{1,9})\b'
)
_OVERLAP_BYTES = 64  # longer than any match, which a chunk may cut
_USAGE_BYTES = 2**16  # usage comes last, so the start of a larger chunk is not searched


class AnswerWatcher:
    def __init__(self, pick: Pick, is_stream: bool) -> None:
        self._pick = pick
        self._is_stream = is_stream
        self._is_answered = False
        self._tail = b""
        self._cached_tokens = self._output_tokens = 0

    def see(self, data: bytes) -> None:
        data = self._tail + data[-_USAGE_BYTES:]
        self._tail = data[-_OVERLAP_BYTES:]
        if self._is_stream and not self._is_answered and _TOKEN_EVENT.search(data):
            self._is_answered = True
            self._pick.answered(is_first_token=True)
        for is_cached, count in _COUNT.findall(data):
            if is_cached:
                self._cached_tokens = int(count)
            else:
                self._output_tokens = int(count)

    def end(self) -> None:
        if not self._is_answered:
            self._pick.answered(is_first_token=False)
        self._pick.used(self._cached_tokens, self._output_tokens)
        self._pick.close()
