"""The formats of tool calls and reasoning, by vLLM's parser names or from a chat template."""

import re
import secrets
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from stoker.protocol.errors import StokerError

_Format = TypeVar("_Format")

GEMMA_QUOTE = '<|"|>'
END_PARAMETER = "</parameter>"
# That tag ends an XML value where it begins a line, ends one or meets a tag. Elsewhere it is text.
VALUE_ENDS = tuple(each.format(END_PARAMETER) for each in ("\n{}", "{}\n", "{}<", "{} <"))
# Harmony, which is gpt-oss's format.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"

# The patterns below serve both Python and the grammar. Whitespace is bounded, so it cannot loop.
GAP = r"[ \n]{0,2}"
ARGUMENT_KEYS = ("arguments", "parameters")  # models write either, whichever they were taught
_ARGUMENTS = f'"(?:{"|".join(ARGUMENT_KEYS)})": ?'
_JSON_HEAD = rf'\{{{GAP}"name": ?"NAME",{GAP}{_ARGUMENTS}'


@dataclass(frozen=True)
class CallFormat:
    """Calls are `marker lead call (separator call)* end`; one is `opener head arguments tail`."""

    name: str
    marker: str  # literal; empty if a call is known only by its head, at the start of an answer
    head: str = _JSON_HEAD  # with NAME for the tool's
    tail: str = rf"{GAP}\}}"
    alias: str = ""  # what some models write in place of the marker
    opener: str = ""  # literal; it begins a call even where the model has left the marker out
    lead: str = ""
    fences: tuple[str, ...] = ()  # literal; one may come before a head that starts the answer
    separator: str = ""
    end: str = ""
    syntax: Literal["json", "xml", "gemma"] = "json"  # of the arguments
    markup: tuple[str, ...] = ()  # other text of the format that may be a special token
    end_tokens: tuple[str, ...] = ()  # they end an answer, though a checkpoint may not list them
    # Inside unclosed reasoning, the marker begins a call only if this text follows. None: never.
    ends_reasoning: str | None = None

    @property
    def tags(self) -> tuple[str, ...]:
        """The marker and its alias; in a format without a marker, its optional tag."""
        return tuple(filter(None, (self.marker, self.alias))) or self.markup[:1]

    @property
    def starts(self) -> tuple[str, ...]:
        """Every literal that begins tool calls in content."""
        return (*self.tags, self.opener) if self.opener else self.tags

    @property
    def starts_in_reasoning(self) -> tuple[str, ...]:
        """Those that do so inside reasoning: fewer, as a model may think about its markup."""
        if self.ends_reasoning is None:
            return ()
        return (self.marker + self.ends_reasoning, *[f"\n{self.opener}"] * bool(self.opener))

    @property
    def any_fence(self) -> str:
        """A pattern for an optional code fence."""
        return f"(?:{'|'.join(map(re.escape, self.fences))})?" if self.fences else ""

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", name.replace(".", r"\."))

    def find_head(self) -> re.Pattern[str]:
        """Matches the head of a call of any tool, whose name is group 1."""
        is_open = self.head.endswith("NAME")  # then only the arguments show where it ends
        head = self.head.replace("NAME", r"([A-Za-z0-9_.:-]+)") + r"(?=\{)" * is_open
        return re.compile(re.escape(self.opener) + head)

    def new_call_id(self) -> str:
        if self.name.startswith("mistral"):  # its templates refuse any other form
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"


# Also Qwen 2.5, Qwen3 and Granite 4.
HERMES = CallFormat(
    "hermes",
    "<tool_call>",
    tail=rf"{GAP}\}}{GAP}</tool_call>",
    lead=GAP,
    separator=f"{GAP}<tool_call>{GAP}",
    markup=("</tool_call>",),
    ends_reasoning="\n",
)
QWEN_XML = CallFormat(
    "qwen-xml",
    "<tool_call>",
    opener="<function=",
    head="NAME>",
    tail="",
    lead=GAP,
    separator=f"(?:{GAP}</tool_call>)?{GAP}(?:<tool_call>{GAP})?",
    end=f"(?:{GAP}</tool_call>)?{GAP}",
    syntax="xml",
    markup=("</tool_call>",),
    ends_reasoning="\n",
)
LLAMA3 = CallFormat(
    "llama3",
    "",
    head=rf'\{{(?:"type": ?"function", ?)?"name": ?"NAME", ?{_ARGUMENTS}',
    lead=r"(?:<\|python_tag\|>)?",
    separator="; ?",
    markup=("<|python_tag|>",),
)
MISTRAL = CallFormat("mistral", "[TOOL_CALLS]", lead=r" ?\[", separator=", ?", end=r"\]")
MISTRAL_ARGS = CallFormat(
    "mistral-args",
    "[TOOL_CALLS]",
    head=r"NAME(?:\[CALL_ID\][A-Za-z0-9]{9})?\[ARGS\]",
    tail="",
    separator=r"\[TOOL_CALLS\]",
    markup=("[CALL_ID]", "[ARGS]"),
)
# Granite 3.1 is told to write the marker, and writes the alias.
GRANITE3 = CallFormat(
    "granite", "<|tool_call|>", alias="<tool_call>", lead=r" ?\[", separator=", ?", end=r"\]"
)
GEMMA4 = CallFormat(
    "gemma4",
    "<|tool_call>",
    head="call:NAME",
    tail=r"<tool_call\|>",
    separator=rf"{GAP}<\|tool_call>",
    syntax="gemma",
    markup=("<tool_call|>", GEMMA_QUOTE),
    end_tokens=("<|tool_response>",),
    ends_reasoning="",
)
_TO, _ASIDE = r" to=functions\.NAME", r"<\|channel\|>(?:commentary|analysis)"
HARMONY = CallFormat(
    "harmony",
    "",
    head=rf"(?:{_TO}{_ASIDE}|{_ASIDE}{_TO})(?: ?<\|constrain\|> ?json| json| code)?<\|message\|>",
    tail="",
    end_tokens=("<|call|>", "<|return|>"),
)
# For a model that knows no format: the one that asks least of it. It may indent, and add a fence.
_INDENT = r"[ \n]{0,5}"
PLAIN = CallFormat(
    "plain",
    "",
    head=rf'\{{{_INDENT}"name": ?"NAME", ?{_INDENT}{_ARGUMENTS}',
    fences=("```json\n", "```\n"),
    separator=r"\n",
    end=rf"(?:\n```)?{GAP}",
)

# A template teaches the first of these formats whose strings it all contains.
_DETECTION = [
    (HARMONY, [START, CHANNEL, MESSAGE]),
    (GEMMA4, ["<|tool_call>", GEMMA_QUOTE]),
    (QWEN_XML, ["<tool_call>", "<function="]),
    (GRANITE3, ["<|tool_call|>"]),
    (HERMES, ["<tool_call>"]),
    (MISTRAL_ARGS, ["[TOOL_CALLS]", "[ARGS]"]),
    (MISTRAL, ["[TOOL_CALLS]"]),
    (LLAMA3, ["<|python_tag|>"]),
    (LLAMA3, ["<|start_header_id|>", '"parameters"']),
]


@dataclass(frozen=True)
class ReasoningFormat:
    begin: str
    end: str
    markup: tuple[str, ...]  # the parts of those that may be special tokens


THINK_TAGS = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"))
THOUGHT_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))
HARMONY_CHANNELS = ReasoningFormat(
    f"{CHANNEL}analysis{MESSAGE}",
    f"{CHANNEL}final{MESSAGE}",
    (START, CHANNEL, MESSAGE, END, "<|constrain|>"),
)


@dataclass(frozen=True)
class Dialect:
    """The formats that a model's tool parser and reasoning parser read. None: it has none."""

    calls: CallFormat | None
    reasoning: ReasoningFormat | None

    @property
    def markup(self) -> set[str]:
        """What must reach the parser as text, even if the tokenizer calls it special."""
        own = (*self.calls.tags, *self.calls.markup) if self.calls else ()
        return {*own, *(self.reasoning.markup if self.reasoning else ())}


# By vLLM's names for `--tool-call-parser` and `--reasoning-parser`.
_TOOL_PARSERS = {
    **dict.fromkeys(("hermes", "granite4"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "mimo"), QWEN_XML),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA3),
    "mistral": MISTRAL,
    "granite": GRANITE3,
    "gemma4": GEMMA4,
    "openai": HARMONY,
}
_REASONING_PARSERS = {
    **dict.fromkeys(
        ("deepseek_r1", "deepseek_v3", "qwen3", "mimo", "glm45", "nemotron_v3", "olmo3"), THINK_TAGS
    ),
    "gemma4": THOUGHT_CHANNEL,
    "openai_gptoss": HARMONY_CHANNELS,
}


def detect_dialect(
    templates: Iterable[str],
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> Dialect:
    """The formats that the templates teach, unless one of vLLM's parser names overrides them."""
    source = "\n".join(templates).replace('\\"', '"')
    taught = (each for each, signs in _DETECTION if all(sign in source for sign in signs))
    tool_format = next(taught, None)
    if tool_call_parser:
        tool_format = _named(_TOOL_PARSERS, tool_call_parser, "--tool-call-parser")
        if tool_format is MISTRAL and "[ARGS]" in source:  # vLLM has one name for both generations
            tool_format = MISTRAL_ARGS
    found = (each for each in (THOUGHT_CHANNEL, THINK_TAGS) if any(map(source.count, each.markup)))
    reasoning_format = HARMONY_CHANNELS if tool_format is HARMONY else next(found, None)
    if reasoning_parser:
        reasoning_format = _named(_REASONING_PARSERS, reasoning_parser, "--reasoning-parser")
    if reasoning_format is HARMONY_CHANNELS and tool_format is None:
        tool_format = HARMONY
    if (tool_format is HARMONY) != (reasoning_format is HARMONY_CHANNELS):
        raise StokerError(
            f"--reasoning-parser {reasoning_parser} does not go with this model's tool calls: "
            "gpt-oss's format has both, as the parsers openai and openai_gptoss"
        )
    return Dialect(tool_format, reasoning_format)


def _named(known: Mapping[str, _Format], name: str, flag: str) -> _Format:
    if name not in known:
        raise StokerError(
            f"{flag} {name} is not supported: choose one of {', '.join(sorted(known))}, "
            "or leave it out to detect the format from the chat template"
        )
    return known[name]
