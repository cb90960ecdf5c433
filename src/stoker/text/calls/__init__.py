"""Tool parsers and reasoning parsers: each model family's format, its grammar and its parser."""

from stoker.text.calls.formats import HARMONY_CHANNELS
from stoker.text.calls.harmony import HarmonyParser
from stoker.text.calls.parser import AnswerForm, OutputParser


def parser_for(spec: AnswerForm) -> OutputParser | HarmonyParser | None:
    """None if the output is all content, and so needs no parser."""
    if spec.calls is None and spec.thinking == "no":
        return None
    return HarmonyParser(spec) if spec.thoughts is HARMONY_CHANNELS else OutputParser(spec)
