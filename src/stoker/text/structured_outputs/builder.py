"""Turns `structured_outputs` into Lark rules: a JSON schema, a regex, a choice or a grammar."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import llguidance
import msgspec

from stoker.protocol.errors import RequestError
from stoker.protocol.structured_outputs import MAX_STRUCTURE_BYTES
from stoker.text.structured_outputs.json_schema.grammar import IndentedJsonGrammar, JsonGrammar
from stoker.text.structured_outputs.json_schema.limits import (
    Deadline,
    OutOfTimeError,
    UnenforceableError,
)
from stoker.text.structured_outputs.json_schema.reader import GrammarProbe, SchemaReader
from stoker.text.structured_outputs.json_schema.rules import ANY_OBJECT, Rules, any_of, literal
from stoker.text.structured_outputs.validator import MAX_COMPILE_SECONDS

# A rule with one of these cannot be rolled back, as a draft needs.
_IRREVERSIBLE = re.compile(r"^[ \t]*[\w?!-]+[ \t]*\[[^\n]*?\b(stop|max_tokens) *=", re.MULTILINE)


class GrammarBuilder(Rules):
    """The rules of one request, whose schemas share a time limit."""

    def __init__(self, to_lark: Callable[[str], str], probe: GrammarProbe) -> None:
        super().__init__()
        self._to_lark, self._probe = to_lark, probe
        self._known: dict[tuple[bytes, type, bool], str] = {}  # tools often share a schema
        # By strictness, so that lenient tools cannot use up the time of strict ones.
        self._seconds_left = dict.fromkeys((False, True), MAX_COMPILE_SECONDS)

    def structured_output(self, params: Mapping[str, Any]) -> str:
        ((kind, value),) = params.items()
        param = "structured_outputs"
        if kind == "choice":
            return self.terminal(any_of(map(literal, value)))
        if kind == "regex":
            if (len(value) - len(value.rstrip("\\"))) % 2:  # which llguidance would ignore
                raise RequestError("the regex cannot be enforced: it ends in a lone backslash")
            return f"/{llguidance.regex_to_lark(value)}/"
        if kind == "grammar":
            if found := _IRREVERSIBLE.search(value):
                raise RequestError(f"a rule's {found[1]}= is not supported", param)
            return self.nested(lark_grammar=self._to_lark(value))
        schema = value if kind == "json" else ANY_OBJECT
        try:
            return self.json_schema(schema, JsonGrammar, is_strict=True)
        except UnenforceableError as error:
            raise RequestError(f"{param} cannot be enforced: {error}", param) from None

    def json_schema(
        self, schema: Mapping[str, Any], writer: type[JsonGrammar], *, is_strict: bool
    ) -> str:
        """`writer` gives the values their syntax. Raises UnenforceableError."""
        if len(text := msgspec.json.encode(schema)) > MAX_STRUCTURE_BYTES:
            raise UnenforceableError(f"it is over {MAX_STRUCTURE_BYTES} bytes")
        if (key := (text, writer, is_strict)) not in self._known:
            deadline = Deadline(self._seconds_left[is_strict])
            try:
                with self.attempt():
                    reader = SchemaReader(schema, is_strict, deadline, self._probe)
                    self._known[key] = self._write(schema, writer, reader)
            except RecursionError:
                raise UnenforceableError("it nests too deeply, or is defined by itself") from None
            except OutOfTimeError:
                deadline.spend(MAX_COMPILE_SECONDS)
                cause = f"compiling it takes longer than the limit of {MAX_COMPILE_SECONDS:g} s"
                raise UnenforceableError(cause) from None
            finally:
                self._seconds_left[is_strict] = deadline.seconds_left
        return self._known[key]

    def any_object(self, writer: type[JsonGrammar]) -> str:
        """The fallback for a schema that is not enforced, so it has a time limit of its own."""
        if (key := (b"", writer, False)) not in self._known:
            reader = SchemaReader(ANY_OBJECT, False, Deadline(MAX_COMPILE_SECONDS), None)
            self._known[key] = self._write(ANY_OBJECT, writer, reader)
        return self._known[key]

    def _write(
        self, schema: Mapping[str, Any], writer: type[JsonGrammar], reader: SchemaReader
    ) -> str:
        # A model keeps to the layout that it begins with, so only the root matters.
        if writer is JsonGrammar and schema.get("type") == "object" and "properties" not in schema:
            writer = IndentedJsonGrammar
        return writer(self, reader).start((schema,))
