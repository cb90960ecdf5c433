"""Tool parsers and reasoning parsers: each model family's format, its grammar and its parser."""

from stoker.text.tool_parsers.formats import HARMONY_CHANNELS
from stoker.text.tool_parsers.harmony import HarmonyParser
from stoker.text.tool_parsers.parser import OutputParser, OutputSpec


def parser_for(spec: OutputSpec) -> OutputParser | HarmonyParser | None:
    """None if the output is all content, and so needs no parser."""
    if spec.calls is None and spec.thinking == "no":
        return None
    return HarmonyParser(spec) if spec.reasoning is HARMONY_CHANNELS else OutputParser(spec)
