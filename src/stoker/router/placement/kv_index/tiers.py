"""What a cached block is worth on each tier of memory."""

from collections.abc import Mapping

from stoker.protocol.errors import StokerError

OTHER_TIER = "other"  # every tier that has no weight of its own
DEFAULT_TIER_WEIGHTS = {"gpu": 1.0, "cpu": 0.8, "disk": 0.5, OTHER_TIER: 0.3}

_SYNONYMS = {"cpu_pinned": "cpu", "storage": "disk"}


class Tiers:
    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        """`weights` add to the defaults, or replace them."""
        given = {}
        for name, weight in (weights or {}).items():
            if not isinstance(weight, int | float) or not 0 <= weight <= 1:
                raise StokerError(f"the weight of tier {name} must be from 0 to 1, not {weight!r}")
            given[name.lower()] = float(weight)
        best_first = sorted((DEFAULT_TIER_WEIGHTS | given).items(), key=lambda item: -item[1])
        self.weights = dict(best_first)

    def name(self, announced: str) -> str:
        """The key in `weights` for a tier as an event names it."""
        return announced if announced in self.weights else _SYNONYMS.get(announced, OTHER_TIER)
