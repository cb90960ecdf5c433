"""The Jinja dialect of Hugging Face chat templates, in a sandbox: templates are untrusted."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.utils
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stoker.protocol.errors import RequestError, StokerError

MAX_RENDER_SECONDS = 2.0  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_RENDERED_LENGTH = 2**26

_MAX_INTEGER_BITS = 2**16
_TAG = re.compile(r"[<\[]/?[A-Za-z]\w*[>\]]")
_REPEATABLE = (jinja2.nodes.For, jinja2.nodes.Macro, jinja2.nodes.CallBlock, jinja2.nodes.Block)

_deadline: ContextVar[tuple[float, float]] = ContextVar("deadline")  # by the wall, and by the CPU


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks assistant text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def check_time(self) -> None:
        by_wall, by_cpu = _deadline.get()
        if time.monotonic() > by_wall and time.thread_time() > by_cpu:  # the second is slow to read
            raise RequestError(
                f"the chat template takes longer than the limit of {MAX_RENDER_SECONDS:g} s to "
                "render these messages",
                "messages",
            )

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """An operator cannot be interrupted, so one whose result would be vast is refused."""
        if isinstance(left, int) and isinstance(right, int):
            own = left.bit_length()
            if (own * right if operator == "**" else own + right.bit_length()) > _MAX_INTEGER_BITS:
                raise SecurityError("it computes too large a number")
        for items, count in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(count, int):
                _check_length(len(items) * count)
        return super().call_binop(context, operator, left, right)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja guards the methods of instances only, so `dict.update(message, ...)` would pass.
        if isinstance(obj, type) and attr != "fromkeys":
            return False
        return super().is_safe_attribute(obj, attr, value)


class _Namespace(jinja2.utils.Namespace):
    """Holds no private names: Python and its libraries would take them for their own hooks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which would change the tokens.
    layout = {key: more[key] for key in ("separators", "sort_keys") if key in more}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _json_or_text(text: str) -> Any:
    """The value that a text is the JSON of, or else the text."""
    try:
        value = json.loads(text)
        # JSON's escapes could hide a control token from the escaping that messages have had.
        revealed = {*_TAG.findall(_to_json(value))} - {*_TAG.findall(text)} if "\\" in text else ()
    except (ValueError, RecursionError):
        return text
    return text if revealed else value


def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.filters["json_or_text"] = _json_or_text  # for the template of tekken v3
    environment.globals["namespace"] = _Namespace
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def parse_template(source: str) -> jinja2.nodes.Template:
    with _syntax_errors():
        return _environment().parse(source)


def compile_template(source: str) -> jinja2.Template:
    """Inserts a check of the time limit into every loop, macro and block."""
    environment = _environment()
    with _syntax_errors():
        tree = environment.parse(source)
        for node in list(tree.find_all(_REPEATABLE)):
            check = jinja2.nodes.Call(
                jinja2.nodes.EnvironmentAttribute("check_time"), [], [], None, None
            )
            statement = jinja2.nodes.ExprStmt(check).set_lineno(node.lineno)
            node.body.insert(0, statement.set_environment(environment))  # type: ignore[attr-defined]
        return environment.from_string(tree)


@contextmanager
def _syntax_errors() -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        raise StokerError(
            f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
        ) from None
    except (RecursionError, SyntaxError):  # the latter is Python's, about Jinja's output
        raise StokerError("the chat template nests too deeply") from None


def render_template(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    """Raises RequestError past the limits of time and length."""
    _deadline.set((time.monotonic() + MAX_RENDER_SECONDS, time.thread_time() + MAX_RENDER_SECONDS))
    pieces, length = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        _check_length(length := length + len(piece))
    return "".join(pieces)


def _check_length(length: int) -> None:
    if length > MAX_RENDERED_LENGTH:
        raise RequestError(
            f"the chat template writes more than the limit of {MAX_RENDERED_LENGTH} characters",
            "messages",
        )
