"""Decides how far each schema of a request is enforced."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from stoker.protocol.errors import RequestError
from stoker.protocol.structured_outputs import MAX_STRUCTURE_BYTES, Tool
from stoker.text.calls.argument_grammars import GemmaGrammar, XmlGrammar
from stoker.text.grammar_trials import MAX_COMPILE_SECONDS
from stoker.text.schemas.grammar import IndentedJsonGrammar, JsonGrammar
from stoker.text.schemas.limits import Deadline, OutOfTimeError, UnenforceableError
from stoker.text.schemas.reader import GrammarProbe, SchemaReader
from stoker.text.schemas.rules import ANY_OBJECT, Rules
from stoker.text.schemas.variants import required_keys

_GRAMMARS = {"json": JsonGrammar, "gemma": GemmaGrammar, "xml": XmlGrammar}


class SchemaRules:
    def __init__(self, rules: Rules, probe: GrammarProbe, binds_lenient: bool) -> None:
        self._rules, self._probe, self._binds_lenient = rules, probe, binds_lenient
        self._known: dict[tuple[bytes, str, bool], str] = {}  # tools often share a schema
        # By strictness, so that lenient tools cannot use up the time of strict ones.
        self._seconds_left = dict.fromkeys((False, True), MAX_COMPILE_SECONDS)

    def structure(self, schema: Mapping[str, Any]) -> str:
        try:
            return self._rule(schema, "json", is_strict=True)
        except UnenforceableError as error:
            param = "structured_outputs"
            raise RequestError(f"{param} cannot be enforced: {error}", param) from None

    def arguments(self, tool: Tool, syntax: str) -> str:
        if tool.is_strict:
            try:
                return self._rule(_closed(tool.parameters), syntax, is_strict=True)
            except UnenforceableError as error:
                message = f"the schema of the strict tool {tool.name} cannot be enforced: {error}"
                raise RequestError(message, "tools") from None
        # A grammar fixes the order of properties, which would cost a model that chooses for
        # itself any that it names out of order. So there the schema binds only if it is strict.
        if self._binds_lenient:
            with suppress(UnenforceableError):
                return self._rule(_closed(tool.parameters), syntax, is_strict=False)
        if (key := (b"", syntax, False)) not in self._known:
            reader = SchemaReader(ANY_OBJECT, False, Deadline(MAX_COMPILE_SECONDS), None)
            grammar = _grammar_for(ANY_OBJECT, syntax)
            self._known[key] = grammar(self._rules, reader).start((ANY_OBJECT,))
        return self._known[key]

    def _rule(self, schema: Mapping[str, Any], syntax: str, *, is_strict: bool) -> str:
        if len(text := msgspec.json.encode(schema)) > MAX_STRUCTURE_BYTES:
            raise UnenforceableError(f"it is over {MAX_STRUCTURE_BYTES} bytes")
        if (key := (text, syntax, is_strict)) not in self._known:
            deadline = Deadline(self._seconds_left[is_strict])
            try:
                with self._rules.attempt():
                    reader = SchemaReader(schema, is_strict, deadline, self._probe)
                    grammar = _grammar_for(schema, syntax)
                    self._known[key] = grammar(self._rules, reader).start((schema,))
            except RecursionError:
                raise UnenforceableError("it nests too deeply, or is defined by itself") from None
            except OutOfTimeError:
                deadline.spend(MAX_COMPILE_SECONDS)
                cause = f"compiling it takes longer than the limit of {MAX_COMPILE_SECONDS:g} s"
                raise UnenforceableError(cause) from None
            finally:
                self._seconds_left[is_strict] = deadline.seconds_left
        return self._known[key]


def _grammar_for(schema: Mapping[str, Any], syntax: str) -> type[JsonGrammar]:
    """A model keeps to the layout that it begins with, so only the root matters."""
    begins_freely = schema.get("type") == "object" and "properties" not in schema
    return IndentedJsonGrammar if syntax == "json" and begins_freely else _GRAMMARS[syntax]


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """An object with no arguments but those that it lists, unless it says otherwise."""
    listed = parameters.get("properties")
    is_complete = isinstance(listed, dict) and all(
        key in listed for key in required_keys(parameters)
    )
    is_complete &= parameters.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref", "if"})
    return {**({"additionalProperties": False} if is_complete else {}), **parameters, **ANY_OBJECT}
