"""Which request has which block of recurrent state."""

from collections.abc import Sequence


class States:
    """vLLM limits the requests that run, but one whose input is streamed can wait outside that
    limit and keep its pages. So when no block is free, the longest idle request loses its own.
    """

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))  # a stack, so that little memory is touched
        self._held: dict[str, int] = {}  # the longest idle first

    def __getitem__(self, request_id: str) -> int:
        return self._held[request_id]

    def assign(self, request_ids: Sequence[str]) -> set[str]:
        """Sees that each request of a step has a block, and returns those that had none."""
        held = self._held
        step = {id_: held.pop(id_) for id_ in request_ids if id_ in held}
        lacking = [id_ for id_ in request_ids if id_ not in step]
        for id_ in lacking:
            step[id_] = self._free.pop() if self._free else held.pop(next(iter(held)))
        held |= step
        return set(lacking)

    def release(self, request_id: str) -> None:
        if request_id in self._held:
            self._free.append(self._held.pop(request_id))
