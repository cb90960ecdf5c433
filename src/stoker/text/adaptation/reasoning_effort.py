"""Maps a client's reasoning effort to the nearest one that a template takes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_NONSENSE = "immoderate"
_USUAL = ("low", "medium", "high")  # what a model knows whose template passes on any word


@dataclass(frozen=True)
class Efforts:
    known: tuple[str, ...] = ()  # the lowest first; none if the template does not read the effort
    has_switch: bool = True  # it reads `enable_thinking`

    @classmethod
    def probe(cls, render: Callable[[dict[str, Any]], str | None], words: Collection[str]) -> Self:
        """`render` takes variables, and gives None for a refusal. `words` are the template's."""

        def with_effort(effort: str) -> str | None:
            return render({"reasoning_effort": effort, "enable_thinking": True})

        otherwise = with_effort(_NONSENSE)
        texts = {effort: text for effort in EFFORTS if (text := with_effort(effort)) is not None}
        if otherwise is None:
            known = list(texts)
        elif _NONSENSE in otherwise:
            known = [effort for effort in texts if effort in _USUAL or effort in words]
        elif set(texts.values()) <= {otherwise}:
            known = []
        else:  # one that it names may be its default, and so look like any other word
            known = [each for each, text in texts.items() if text != otherwise or each in words]
        on, off = (render({"enable_thinking": value}) for value in (True, False))
        return cls(tuple(known), on != off)

    def fit(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """Sets `reasoning_effort` to the nearest known one; the higher, if two are as near."""
        effort = variables.get("reasoning_effort")
        if effort is None and variables.get("enable_thinking") is False and not self.has_switch:
            effort = "none"
        if not self.known or effort not in EFFORTS:
            return variables
        rank = EFFORTS.index(effort)
        nearest = min(reversed(self.known), key=lambda each: abs(EFFORTS.index(each) - rank))
        return {**variables, "reasoning_effort": nearest}
