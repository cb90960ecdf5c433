"""Validates request bodies: which fields each JSON object may have, at any depth.

A field that could change the output is never dropped unnoticed: it is read, or it is refused.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import to_json

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError

B = TypeVar("B", bound="Body")
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Path = tuple[str | int, ...]
# What becomes of unsupported fields. "skip" is for reading a request that another server judges.
Policy = Literal["refuse", "log", "skip"]

_MAX_NAMED = 40  # fields in one error or log line
_MAX_NAME_LENGTH = 100
# Marks for caching, and what frameworks leave on the parts of an answer that they send back.
_ECHOED_MARKS = {
    "cache_control",
    "prompt_cache_breakpoint",
    "index",
    "partial_json",
    "provider_data",
    "provider_specific_fields",
}
# Bookkeeping that cannot change an answer.
_IGNORED = {
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "prediction",
    "request_id",
    "include_obfuscation",
}
# Features that Stoker lacks, with the value that asks for none of it.
_ACCEPTED_WHEN_OFF: dict[str, object] = {
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "suffix": "",
    "modalities": ["text"],
    "priority": 0,
    "bad_words": [],
    "functions": [],
    "echo": False,
    "return_token_ids": False,
    # SGLang's router adds these to every request.
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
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
    of an unlisted field, nor one of `_ECHOED_MARKS`.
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


class Body(BaseModel):
    """A request's body. Its fields are the known ones, and its class variables as in `Fields`.

    class Rerank(Body):
        aliases: ClassVar = {"texts": "documents"}
        ignored: ClassVar = Body.ignored | {"trace"}
        accepted_when_off: ClassVar = {"raw_scores": False}
        advice: ClassVar = {"raw_scores": "send use_activation: false"}
        nested: ClassVar = {"documents": Fields({"text"}, ignored={"id"})}
    """

    model_config = ConfigDict(extra="forbid", strict=True)
    nested: ClassVar[Mapping[str, Fields | ByType]] = {}
    aliases: ClassVar[dict[str, str]] = {}
    ignored: ClassVar[set[str]] = _IGNORED
    accepted_when_off: ClassVar[dict[str, object]] = _ACCEPTED_WHEN_OFF
    advice: ClassVar[dict[str, str]] = {}

    @classmethod
    @cache
    def rules(cls) -> Fields:
        """The rules for the whole body. A field that is itself a `Body` brings its own."""
        bodies = {
            name: kind.rules()
            for name, info in cls.model_fields.items()
            if isinstance(kind := info.annotation, type) and issubclass(kind, Body)
        }
        nested = {name: each for name, each in cls.nested.items() if name in cls.model_fields}
        return Fields(
            set(cls.model_fields),
            bodies | nested,
            {alias: name for alias, name in cls.aliases.items() if name in cls.model_fields},
            cls.ignored,
            cls.accepted_when_off,
            cls.advice,
        )

    @model_validator(mode="wrap")
    @classmethod
    def _filter_fields(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return validate(data)
        field_filter = _FieldFilter()
        kept = field_filter.clean(data, cls.rules())
        kept = {name: value for name, value in kept.items() if value is not None}
        takes_anything = cls.model_config.get("extra") == "ignore"
        with unsupported_fields("skip") if takes_anything else nullcontext():
            problems = field_filter.finish()
        if not problems:
            return validate(kept)
        try:
            validate(kept)
        except ValidationError as error:
            problems += validation_errors(error.errors())
        raise join_errors(problems)


class _FieldFilter:
    """One pass over a body, which copies what is kept and collects what is unsupported."""

    def __init__(self) -> None:
        # By path without indices, so that a field that is in every message is named once.
        self._unsupported: dict[Path, tuple[str, str | None]] = {}
        self._conflicts: dict[Path, RequestError] = {}

    def clean(self, value: Any, rules: Fields | ByType, path: Path = ()) -> Any:
        """`value` with aliases resolved, and with only the fields that are kept."""
        if isinstance(value, list):
            return [
                self._object(each, rules, (*path, index))
                if each and isinstance(each, dict)
                else each
                for index, each in enumerate(value)
            ]
        return self._object(value, rules, path) if isinstance(value, dict) else value

    def finish(self) -> list[RequestError]:
        """The errors to refuse the request with. The policy may log unsupported fields instead."""
        problems = list(self._conflicts.values())
        if not self._unsupported or _policy.get() == "skip":
            return problems
        found = list(self._unsupported.values())
        named, more = found[:_MAX_NAMED], " and more" * (len(found) > _MAX_NAMED)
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
        given_as: dict[str, str] = {}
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
                kept[name], given_as[name] = value, key
            elif value is not None and value != kept[name]:
                first, second = _dotted((*path, given_as[name])), _dotted((*path, key))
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
        if (
            path
            and key not in rules.accepted_when_off
            and (key in _ECHOED_MARKS or value in ("", [], {}))
        ):
            return False
        if value is not None and len(self._unsupported) <= _MAX_NAMED:
            place = (*path, key)
            if (kind := _without_indices(place)) not in self._unsupported:
                self._unsupported[kind] = (_dotted(place), advice)
        return False


@contextmanager
def unsupported_fields(policy: Policy) -> Iterator[None]:
    """Sets what becomes of unsupported fields in bodies that are validated in this context."""
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def validated(kind: type[B], fields: object) -> B:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise join_errors(validation_errors(error.errors())) from None


def validation_errors(errors: Sequence[Any], depth: int = 0) -> list[RequestError]:
    """Pydantic's errors, one for each field, without the first `depth` keys of each location."""
    problems: dict[Path, RequestError] = {}
    for error in errors[:_MAX_NAMED]:
        path = error["loc"][depth:]
        param = _dotted(path) or None
        if error["type"] == "value_error":
            cause = error["ctx"]["error"]
            problem = RequestError(str(cause), param or getattr(cause, "param", None))
        elif param is None:
            problem = RequestError("the body must be a JSON object")
        else:
            problem = RequestError(f"{param}: {error['msg']}", param)
        problems.setdefault(path[:1], problem)
    return list(problems.values())


def join_errors(problems: Sequence[RequestError]) -> RequestError:
    return RequestError("; ".join(map(str, problems)), problems[0].param)


def _dotted(path: Path) -> str:
    """A path as errors name it: `messages[0].content`."""
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return text.removeprefix(".")[:_MAX_NAME_LENGTH]


def _without_indices(path: Path) -> Path:
    return tuple(key for key in path if isinstance(key, str))
