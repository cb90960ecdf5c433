"""One model's entries in the weight cache: its weights, its tower's, and their compiled graphs."""

from collections.abc import Sequence
from typing import Any

from stoker.backends.native.weight_cache import Layout, WeightCache, open_weight_cache
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.protocol.arrays import Bytes


class Entries:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config, self._checkpoint = config, checkpoint
        self._opened: list[WeightCache[Any]] = []

    def open(
        self, settings: object, layout: type[Layout], contents: str
    ) -> WeightCache[Layout] | None:
        """As `open_weight_cache`."""
        kept = open_weight_cache(self._config, self._checkpoint, settings, layout, contents)
        self._opened += [kept] if kept else []
        return kept

    def write(self, kept: WeightCache[Layout], layout: Layout, pieces: Sequence[Bytes]) -> bool:
        """Not if it would push out an earlier one, for every start would then be a first one."""
        beside = sum(each.file_bytes for each in self._opened if each is not kept)
        return kept.write(layout, pieces, beside)
