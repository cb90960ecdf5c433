"""Which formats a model writes: those that its chat template teaches, or that vLLM's names give."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from stoker.protocol.errors import StokerError
from stoker.text.tool_parsers.formats import (
    CHANNEL,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GEMMA4,
    GEMMA_QUOTE,
    GLM4,
    GLM45,
    GRANITE3,
    HARMONY,
    HARMONY_CHANNELS,
    HERMES,
    LFM2,
    LLAMA3,
    MESSAGE,
    MISTRAL,
    MISTRAL_ARGS,
    MISTRAL_THINK,
    OLMO3,
    QWEN_XML,
    START,
    THINK_TAGS,
    THOUGHT_CHANNEL,
    CallFormat,
    ReasoningFormat,
)

_Format = TypeVar("_Format")

# A template teaches the first of these formats whose strings it all contains.
_DETECTION = [
    (HARMONY, [START, CHANNEL, MESSAGE]),
    (GEMMA4, ["<|tool_call>", GEMMA_QUOTE]),
    (QWEN_XML, ["<tool_call>", "<function="]),
    (GLM45, ["<tool_call>", "<arg_key>", "<arg_value>"]),
    (GRANITE3, ["<|tool_call|>"]),
    (HERMES, ["<tool_call>"]),
    (MISTRAL_ARGS, ["[TOOL_CALLS]", "[ARGS]"]),
    (MISTRAL, ["[TOOL_CALLS]"]),
    (LLAMA3, ["<|python_tag|>"]),
    (LLAMA3, ["<|start_header_id|>", '"parameters"']),
    (LFM2, [LFM2.marker]),
    (LFM2, ["<|im_start|>", "List of tools: "]),  # the first templates show no calls
    (OLMO3, [OLMO3.marker, "<functions>"]),
    (DEEPSEEK_V3, [DEEPSEEK_V3.marker, "```json"]),
    (DEEPSEEK_V31, [DEEPSEEK_V31.marker]),
    (GLM4, ["<|assistant|>", "<|observation|>", "metadata"]),
]
# R1's distillations have its template, but neither its tokens nor its training in calls.
_ONLY_WITH_TOKENS = (DEEPSEEK_V3, DEEPSEEK_V31)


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

    @property
    def markup_within_turns(self) -> set[str]:
        return self.markup.difference(self.calls.turn_tokens if self.calls else ())


# By vLLM's names for `--tool-call-parser` and `--reasoning-parser`.
_TOOL_PARSERS = {
    **dict.fromkeys(("hermes", "granite4", "qwen3_json"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "mimo"), QWEN_XML),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA3),
    **dict.fromkeys(("glm45", "glm47"), GLM45),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "lfm2": LFM2,
    "olmo3": OLMO3,
    "mistral": MISTRAL,
    "granite": GRANITE3,
    "gemma4": GEMMA4,
    "openai": HARMONY,
}
_REASONING_PARSERS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "glm47"), THINK_TAGS),
    **dict.fromkeys(("qwen3", "mimo", "nemotron_v3", "olmo3"), THINK_TAGS),
    "mistral": MISTRAL_THINK,
    "gemma4": THOUGHT_CHANNEL,
    "openai_gptoss": HARMONY_CHANNELS,
}


def detect_dialect(
    templates: Iterable[str],
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
    is_token: Callable[[str], bool] | None = None,
) -> Dialect:
    """The formats that the templates teach, unless one of vLLM's parser names overrides them.

    `is_token` says whether the model's tokenizer has a text as one token.
    """
    source = "\n".join(templates).replace('\\"', '"')
    taught = (each for each, signs in _DETECTION if all(sign in source for sign in signs))
    tool_format = next(taught, None)
    if tool_format in _ONLY_WITH_TOKENS and is_token and not is_token(tool_format.marker):
        tool_format = None
    if tool_call_parser:
        tool_format = _named(_TOOL_PARSERS, tool_call_parser, "--tool-call-parser")
        if tool_format is MISTRAL and "[ARGS]" in source:  # vLLM has one name for both generations
            tool_format = MISTRAL_ARGS
    tagged = (THOUGHT_CHANNEL, MISTRAL_THINK, THINK_TAGS)
    found = (each for each in tagged if any(map(source.count, each.markup)))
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
