"""Which fields a JSON object of a request may have, at any depth.

A field that could change the answer is never dropped unnoticed: it is read, or it is refused.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError

Path = tuple[str | int, ...]
# What becomes of unsupported fields. "skip" is for reading a request that another server judges.
Policy = Literal["refuse", "log", "skip"]

MAX_NAMED = 40  # fields in one error or log line
_MAX_NAME_LENGTH = 100
# Marks for caching, and what frameworks leave on the parts of an answer that they send back.
_NOTES = {
    "cache_control",
    "prompt_cache_breakpoint",
    "index",
    "partial_json",
    "provider_data",
    "provider_specific_fields",
}

logger = logging.getLogger(__name__)

_policy: ContextVar[Policy] = ContextVar("unsupported_fields", default="refuse")


@dataclass(frozen=True)
class Fields:
    """The rules for an object, or for each object of a list. Other values are left as they are.

    known: kept. So are the keys of `nested`, whose values are checked in turn.
    aliases: other spellings, each with the known name. Two that disagree are refused.
    ignored: hints and bookkeeping, which cannot make an answer wrong. They are dropped.
    accepted_when_off: features that Stoker lacks, each with the value that asks for none of it,
        or a tuple of such values. That value is dropped, and any other is refused.
    advice: what to send instead, for the error. These are refused even where `is_open`.
    is_open: any other field is kept, for a chat template to read. Otherwise it is refused.

    A null asks for nothing, so it is never refused. Below the top level, neither is an empty value
    of an unlisted field, nor one of `_NOTES`.
    """

    known: Collection[str] = ()
    nested: Mapping[str, "Fields | ByType"] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    ignored: Collection[str] = ()
    accepted_when_off: Mapping[str, object] = field(default_factory=dict)
    advice: Mapping[str, str] = field(default_factory=dict)
    is_open: bool = False


@dataclass(frozen=True)
class ByType:
    """Rules chosen by the object's `type`, which is always kept.

    An object of another type is left as it is, for its reader to refuse by that type.
    """

    types: Mapping[str, Fields]
    default: str | None = None  # the type of an object that names none


class Screening:
    """One pass over a body, which leaves the body itself unchanged."""

    def __init__(self) -> None:
        # By path without indices, so that a field that is in every message is named once.
        self._unsupported: dict[Path, tuple[str, str | None]] = {}
        self._conflicts: dict[Path, RequestError] = {}

    def clean(self, value: Any, rules: Fields | ByType, path: Path = ()) -> Any:
        """`value` in Stoker's spelling, with only the fields that are kept."""
        if isinstance(value, list):
            return [
                self._object(each, rules, (*path, index))
                if each and isinstance(each, dict)
                else each
                for index, each in enumerate(value)
            ]
        return self._object(value, rules, path) if isinstance(value, dict) else value

    def finish(self) -> list[RequestError]:
        """What the request is refused for. What the operator lets pass is logged instead."""
        problems = list(self._conflicts.values())
        if not self._unsupported or _policy.get() == "skip":
            return problems
        found = list(self._unsupported.values())
        named, more = found[:MAX_NAMED], " and more" * (len(found) > MAX_NAMED)
        if _policy.get() == "log":
            names = ", ".join(ascii(name) for name, _ in named)
            logger.warning("Ignored the parameters %s%s", names, more)
            return problems
        names = ", ".join(name for name, _ in named) + more
        subject = f"parameters {names} are" if len(found) > 1 else f"parameter {names} is"
        advice = "".join(f"; for {name}, {text}" for name, text in named if text)
        return [RequestError(f"the {subject} not supported{advice}", named[0][0]), *problems]

    def _object(self, given: Json, rules: Fields | ByType, path: Path) -> Json:
        is_typed = isinstance(rules, ByType)
        if isinstance(rules, ByType):
            kind = given.get("type") or rules.default
            if not isinstance(kind, str) or kind not in rules.types:
                return given
            rules = rules.types[kind]
        kept: Json = {}
        spellings: dict[str, str] = {}
        for key, value in given.items():
            name = rules.aliases.get(key, key)
            if name in rules.nested:
                value = self.clean(value, rules.nested[name], (*path, key))
            elif not (
                name in rules.known
                or (is_typed and name == "type")
                or self._keeps_other(key, value, rules, path)
            ):
                continue
            if kept.get(name) is None:
                kept[name], spellings[name] = value, key
            elif value is not None and value != kept[name]:
                first, second = dotted((*path, spellings[name])), dotted((*path, key))
                problem = RequestError(f"{first} and {second} disagree; give only one", second)
                self._conflicts.setdefault(_without_indices((*path, name)), problem)
        return kept

    def _keeps_other(self, key: str, value: object, rules: Fields, path: Path) -> bool:
        if key in rules.ignored:
            return False
        advice = rules.advice.get(key)
        if key in rules.accepted_when_off:
            off = rules.accepted_when_off[key]
            if value in (values := off if isinstance(off, tuple) else (off,)):
                return False
            advice = advice or f"only {to_json(values[0]).decode()} is accepted"
        if rules.is_open and advice is None:
            return True
        if path and key not in rules.accepted_when_off and (key in _NOTES or value in ("", [], {})):
            return False
        if value is not None and len(self._unsupported) <= MAX_NAMED:
            place = (*path, key)
            if (kind := _without_indices(place)) not in self._unsupported:
                self._unsupported[kind] = (dotted(place), advice)
        return False


@contextmanager
def unsupported_fields(policy: Policy) -> Iterator[None]:
    """For the bodies that are validated inside."""
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def dotted(path: Path) -> str:
    """As errors name a field: `messages[0].content`."""
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return text.removeprefix(".")[:_MAX_NAME_LENGTH]


def _without_indices(path: Path) -> Path:
    return tuple(key for key in path if isinstance(key, str))
