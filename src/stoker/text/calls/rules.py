"""A grammar for llguidance, gathered rule by rule."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import llguidance

ANY_TEXT = r"(?s:.*)"
ANY_OBJECT = {"type": "object"}

# One space at most, since a model that is given the choice can go on with whitespace for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_HAS_ESCAPE_OPTION = not version("llguidance").startswith("1.7.")


class Rules:
    """Each method that adds something returns the name by which other rules can use it."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._terminals: dict[str, str] = {}  # names, by body
        self._grammars: dict[str, dict[str, Any]] = {}  # tools often share one

    def finish(self, start: str) -> str:
        lines = [
            f"start: {start}",
            *(name + body for name, body in self._bodies.items()),
            *(f"{name}: {body}" for body, name in self._terminals.items()),
        ]
        main = {"lark_grammar": "\n".join(lines)}
        return json.dumps({"grammars": [main, *self._grammars.values()]})

    def reserve(self) -> str:
        """For a rule that may refer to itself. It must then be defined."""
        self._bodies[name := f"r{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str, attribute: str = "") -> str:
        self._bodies[name] = f"{attribute}: {body}"
        return name

    def rule(self, body: str) -> str:
        return self.define(self.reserve(), body)

    def lazy(self, pattern: str) -> str:
        """Ends at its first match, even where another pattern could go on."""
        return self.define(self.reserve(), regex(pattern), "[lazy]")

    def terminal(self, body: str) -> str:
        """Only here can patterns be intersected and negated."""
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def json(self, schema: Mapping[str, Any], is_lenient: bool = False) -> str:
        options = {**_JSON_OPTIONS, "lenient": is_lenient, "coerce_one_of": is_lenient}
        # Without it, a model that begins to escape "é" must finish it as a control character.
        # With it, an escaped key would evade its property's schema.
        if _HAS_ESCAPE_OPTION and schema == ANY_OBJECT:
            options["json_allow_general_unicode_escapes"] = True
        return self.nested(json_schema={**schema, "x-guidance": options})

    def nested(self, **grammar: Any) -> str:
        named = {"name": f"g{len(self._grammars)}", **grammar}
        return f"@{self._grammars.setdefault(json.dumps(grammar), named)['name']}"


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, '')}/" if pattern else ""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def required_keys(schema: Mapping[str, Any]) -> list[str]:
    listed = schema.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []
