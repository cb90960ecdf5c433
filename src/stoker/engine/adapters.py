"""LoRA adapters, and the turns that they take in the back end's slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.checkpoint.weights import LowRanks


@dataclass(frozen=True, eq=False)
class Adapter:
    """A sequence keeps its adapter to its end, whatever is loaded under that name meanwhile."""

    name: str
    source: str  # the hub name or folder
    digest: str  # of `changes`; slots and cached blocks go by this, and not by the name
    changes: LowRanks = field(repr=False)
    is_text_only: bool = False  # it also changes the vision tower, and that is not applied


@dataclass
class _Slot:
    number: int
    digest: str | None = None
    turn_ends_at: int = 0  # steps, as is the next
    wanted_at: int = 0


class SlotScheduler:
    """Decides which adapters may be in each step. A sequence of any other sits the step out.

    It keeps its blocks meanwhile, so nothing is computed twice. Adapters get slots in the order in
    which they came to need one, and give them up after a turn if others wait.
    """

    def __init__(self, num_slots: int, turn_steps: int) -> None:
        self._slots = [_Slot(number) for number in range(1, num_slots + 1)]
        self._turn_steps = turn_steps
        self._held: dict[str, _Slot] = {}  # by digest
        self._queue: list[str] = []
        self._step = 0

    def begin_step(self, levels: Mapping[str, int]) -> None:
        """`levels` has each running sequence's adapter, with its best strict priority."""
        self._step += 1
        for digest in self._held.keys() & levels.keys():
            self._held[digest].wanted_at = self._step
        in_order = dict.fromkeys([*self._queue, *levels])
        queue = [each for each in in_order if each in levels and each not in self._held]
        displaced = []
        for digest in sorted(queue, key=levels.__getitem__):
            if (slot := self._idle_slot() or self._due_slot(levels[digest], levels)) is None:
                break
            if slot.digest is not None:
                displaced.append(slot.digest)
            self._give(slot, digest)
        self._queue = [each for each in queue + displaced if each not in self._held]

    def claim(self, adapter: Adapter | None) -> bool:
        """Whether it may be in this step. One that has only now started takes an idle slot."""
        if adapter is None:
            return True
        if slot := self._held.get(adapter.digest):
            slot.wanted_at = self._step
        elif slot := self._idle_slot():
            self._give(slot, adapter.digest)
        return slot is not None

    def slot_of(self, adapter: Adapter | None) -> int:
        """Of one that is in this step."""
        return 0 if adapter is None else self._held[adapter.digest].number

    def _idle_slot(self) -> _Slot | None:
        """The one that has been unwanted for longest."""
        slot = min(self._slots, key=lambda slot: slot.wanted_at)
        return slot if slot.wanted_at < self._step else None

    def _due_slot(self, level: int, levels: Mapping[str, int]) -> _Slot | None:
        """One that a worse priority holds, or an equal one whose turn is over."""
        digest = max(self._held, key=lambda each: (levels[each], -self._held[each].turn_ends_at))
        slot = self._held[digest]
        is_over = levels[digest] == level and slot.turn_ends_at <= self._step
        return slot if levels[digest] > level or is_over else None

    def _give(self, slot: _Slot, digest: str) -> None:
        if slot.digest is not None:
            del self._held[slot.digest]
        slot.digest, slot.wanted_at = digest, self._step
        slot.turn_ends_at = self._step + self._turn_steps
        self._held[digest] = slot
