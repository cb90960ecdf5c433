"""A grammar for llguidance, gathered rule by rule."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import llguidance

ANY_TEXT = r"(?s:.*)"
ANY_OBJECT = {"type": "object"}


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

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Removes the block's rules if it raises. Terminals stay: an unused one is not compiled."""
        num_rules, num_grammars = len(self._bodies), len(self._grammars)
        try:
            yield
        except Exception:
            while len(self._bodies) > num_rules:
                self._bodies.popitem()
            while len(self._grammars) > num_grammars:
                self._grammars.popitem()
            raise

    def reserve(self) -> str:
        """A name for a rule that may refer to itself, and that `define` must then fill in."""
        self._bodies[name := f"r{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str, attribute: str = "") -> str:
        self._bodies[name] = f"{attribute}: {body}"
        return name

    def rule(self, body: str) -> str:
        return self.define(self.reserve(), body)

    def lazy(self, pattern: str) -> str:
        """A rule that ends at the pattern's first match, even where another could go on."""
        return self.define(self.reserve(), regex(pattern), "[lazy]")

    def terminal(self, body: str) -> str:
        """A lexer terminal. Only in these can patterns be intersected and negated."""
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def nested(self, **grammar: Any) -> str:
        named = {"name": f"g{len(self._grammars)}", **grammar}
        return f"@{self._grammars.setdefault(json.dumps(grammar), named)['name']}"


def is_terminal(name: str) -> bool:
    return name.startswith("T")


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, '')}/" if pattern else ""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def repeat(body: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return f"({body}){{{least},{'' if most is None else most}}}"
