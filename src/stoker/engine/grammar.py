"""The interface between the engine and a grammar."""

from typing import Protocol

from stoker.protocol.arrays import Ints


class GrammarMatcher(Protocol):
    """Holds one sequence to a grammar. It never raises: after a failure, it allows nothing."""

    def is_ready(self) -> bool:
        """Gets the next mask under way. If that leaves it unfinished, ask again in a later step,
        and call nothing else meanwhile.
        """

    def allowed_prefix(self, draft: list[int]) -> list[int]: ...

    def masks(self, draft: list[int]) -> list[Ints]:
        """The tokens that may come next, and after each drafted one, as `Edit.allowed`."""

    def advance(self, token: int) -> bool:
        """Returns whether the answer is now complete, with no way to go on."""

    @property
    def failure(self) -> str | None: ...
