"""The stop checker: finds stop strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Sequence


class StopStrings:
    """Releases text only once it cannot be the start of a stop string.

    The match that ends first wins, and the longest among those, so the result does not depend
    on how the text was split.
    """

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._stops = sorted(stops)
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show, and sets `matched` on a stop."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = []
        for stop in self._stops if may_stop else ():
            start = text.find(stop, max(len(self._held) - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        # What is passed over is released, so each character is tried about once.
        safe = next((at for at in range(len(text)) if self._could_grow(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_grow(self, text: str) -> bool:
        """Whether `text` is the beginning of a longer stop string."""
        after = bisect_right(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)


def partial_match_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
