"""Maps a client's reasoning effort to the nearest one that a template takes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from stoker.text.tool_parsers.formats import THINK_TAGS

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_NONSENSE = "immoderate"
_USUAL = ("low", "medium", "high")  # what a model knows whose template passes on any word


@dataclass(frozen=True)
class Efforts:
    known: tuple[str, ...] = ()  # the lowest first; none if the template does not read the effort
    switch: str | None = "enable_thinking"  # the variable that turns its reasoning on and off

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
        return cls(tuple(known), _find_switch(render))

    def fit(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """Sets `reasoning_effort` to the nearest known one; the higher, if two are as near."""
        if self.switch and "enable_thinking" in variables:
            variables = {self.switch: variables["enable_thinking"], **variables}
        effort = variables.get("reasoning_effort")
        if effort is None and variables.get("enable_thinking") is False and not self.switch:
            effort = "none"
        if not self.known or effort not in EFFORTS:
            return variables
        rank = EFFORTS.index(effort)
        nearest = min(reversed(self.known), key=lambda each: abs(EFFORTS.index(each) - rank))
        return {**variables, "reasoning_effort": nearest}


def _find_switch(render: Callable[[dict[str, Any]], str | None]) -> str | None:
    if render({"enable_thinking": True}) != render({"enable_thinking": False}):
        return "enable_thinking"
    # DeepSeek V3.1's name. Granite 3 has it too, but for a style of answer that no parser reads.
    on, off = (render({"thinking": value}) or "" for value in (True, False))
    return "thinking" if on != off and on.rstrip().endswith(THINK_TAGS.begin) else None
