"""`keep_alive`: how long a model stays loaded after its last request, as Ollama spells it."""

import re

from stoker.protocol.errors import RequestError

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(f"[+-]?(?:{_NUMBER}|(?:{_TERM.pattern})+)")
_MAX_LENGTH = 64
_NO_LIMIT_SECONDS = 100 * 365 * 86400  # a later expiry is no date that clients can read


def parse_keep_alive(given: object) -> float | None:
    """Seconds, from a number of them or a duration such as 1h30m. -1 stands for no limit."""
    if given is None:
        return None
    seconds = _seconds(given.strip()) if isinstance(given, str) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:
        raise RequestError(
            "keep_alive must be seconds or a duration such as 90s, 5m or 1h30m, and negative "
            f"for no limit, not {given!r:.80}",
            "keep_alive",
        )
    return float(seconds) if 0 <= seconds < _NO_LIMIT_SECONDS else -1.0


def _seconds(text: str) -> float | None:
    if len(text) > _MAX_LENGTH or not _DURATION.fullmatch(text):
        return None
    terms = [float(count) * _UNIT_SECONDS[unit] for count, unit in _TERM.findall(text)]
    return (-sum(terms) if text.startswith("-") else sum(terms)) if terms else float(text)
