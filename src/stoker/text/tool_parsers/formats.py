"""The formats in which models write tool calls and reasoning."""

import re
import secrets
import string
from dataclasses import dataclass, replace
from typing import Literal

GEMMA_QUOTE = '<|"|>'
END_PARAMETER = "</parameter>"
# That tag ends an XML value where it begins a line, ends one or meets a tag. Elsewhere it is text.
VALUE_ENDS = tuple(each.format(END_PARAMETER) for each in ("\n{}", "{}\n", "{}<", "{} <"))
END_ARG_VALUE = "</arg_value>"  # GLM's, which ends a value anywhere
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
    syntax: Literal["json", "xml", "glm", "gemma", "python"] = "json"  # of the arguments
    markup: tuple[str, ...] = ()  # other text of the format that may be a special token
    end_tokens: tuple[str, ...] = ()  # they end an answer, though a checkpoint may not list them
    # Inside unclosed reasoning, the marker begins a call only if this text follows. None: never.
    ends_reasoning: str | None = None
    turn_tokens: tuple[str, ...] = ()  # markup that also begins a turn, so no message may spell it
    result_role: str = "tool"  # what the format's templates call the messages that hold results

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
        head = self.head.replace("NAME", r"([A-Za-z0-9_.:-]+)") + r"(?=[{< \n])" * is_open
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
    ends_reasoning="",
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
LFM2 = CallFormat(
    "lfm2",
    "<|tool_call_start|>",
    head=r"NAME\(",
    tail="",
    lead=rf"{GAP}\[",
    separator=", ?",
    end=r"\]<\|tool_call_end\|>",
    syntax="python",
    markup=("<|tool_call_end|>",),
    ends_reasoning="",
)
OLMO3 = CallFormat(
    "olmo3",
    "<function_calls>",
    head=r"NAME\(",
    tail="",
    lead=GAP,
    separator=r"\n",
    end=r"\n?</function_calls>",
    syntax="python",
    markup=("</function_calls>",),
    result_role="environment",
)
DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END = "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DEEPSEEK_END = "<｜tool▁calls▁end｜>"
DEEPSEEK_V31 = CallFormat(
    "deepseek-v3.1",
    "<｜tool▁calls▁begin｜>",
    opener="<｜tool▁call▁begin｜>",
    head=f"NAME{DEEPSEEK_SEPARATOR}",
    tail=DEEPSEEK_CALL_END,
    separator=GAP,
    end=GAP + DEEPSEEK_END,
    markup=("<｜tool▁call▁begin｜>", DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END, DEEPSEEK_END),
    ends_reasoning="",
)
# Also R1.
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek-v3",
    head=rf"function{DEEPSEEK_SEPARATOR}NAME\n```json\n",
    tail=rf"\n```{DEEPSEEK_CALL_END}",
)
# GLM-4.5 and 4.6 put each tag on a line of its own, and 4.7 does not.
GLM45 = CallFormat(
    "glm45",
    "<tool_call>",
    head="NAME",
    tail="",
    lead=GAP,
    separator=f"{GAP}<tool_call>{GAP}",
    syntax="glm",
    markup=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", END_ARG_VALUE),
    end_tokens=("<|observation|>",),
    ends_reasoning="",
)
# GLM-4-0414. Each call is a turn of the assistant's whose first line is the tool's name.
GLM4 = CallFormat(
    "glm4",
    "",
    head=r"NAME ?\n",
    tail="",
    separator=rf"{GAP}<\|assistant\|>",
    markup=("<|assistant|>",),
    end_tokens=("<|observation|>",),
    turn_tokens=("<|assistant|>",),
    result_role="observation",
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


@dataclass(frozen=True)
class ReasoningFormat:
    begin: str
    end: str
    markup: tuple[str, ...]  # the parts of those that may be special tokens


THINK_TAGS = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"))
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
THOUGHT_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))
HARMONY_CHANNELS = ReasoningFormat(
    f"{CHANNEL}analysis{MESSAGE}",
    f"{CHANNEL}final{MESSAGE}",
    (START, CHANNEL, MESSAGE, END, "<|constrain|>"),
)
