"""The workers to which each would hand its cache if it were stopped now."""

import time
from collections.abc import Callable, Iterable

from stoker.protocol.kv_transfer import Heirs
from stoker.router.placement.target import Target

MAX_HEIRS = 8  # for each model

_RANKING_SECONDS = 1  # for which it is kept, since every worker's health check needs it


class HeirRanking:
    """Those with the most room come first: in a rolling restart, the ones that have restarted."""

    def __init__(self, targets: Callable[[], Iterable[Target]]) -> None:
        self._targets = targets
        self._ranked: dict[str, list[Target]] = {}  # by KV identity
        self._ranked_at = 0.0

    def refresh(self) -> None:
        self._ranked, self._ranked_at = {}, time.monotonic()
        for target in sorted(self._targets(), key=_rank):
            if target.transfer:
                self._ranked.setdefault(target.transfer.identity, []).append(target)

    def heirs_of(self, url: str, identities: Iterable[str]) -> Heirs:
        if time.monotonic() > self._ranked_at + _RANKING_SECONDS:
            self.refresh()
        urls = {}
        for identity in identities:
            best = [
                each for each in self._ranked.get(identity, [])[: MAX_HEIRS + 1] if each.url != url
            ]
            # A worker that only prefills would have to pass each prefix on.
            best = [each for each in best if each.role != "prefill"] or best
            urls[identity] = [each.url for each in best[:MAX_HEIRS]]
        return Heirs(url, urls)


def _rank(target: Target) -> tuple[bool, float]:
    return target.role == "prefill", target.load.cache_inflow / (target.cache_tokens or 1)
