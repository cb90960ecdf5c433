"""The interface between the engine and a grammar."""

from typing import Protocol

from stoker.core.arrays import Ints


class Guide(Protocol):
    """Holds one sequence to a grammar. It never raises: after a failure, it allows nothing."""

    def allowed_prefix(self, draft: list[int]) -> list[int]: ...

    def masks(self, draft: list[int]) -> list[Ints]:
        """The tokens that may come next, and after each drafted one, as `Edit.allowed`."""

    def advance(self, token: int) -> bool:
        """Returns whether the answer is now complete, with no way to go on."""

    @property
    def failure(self) -> str | None: ...
