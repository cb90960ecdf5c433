"""Tool calls and reasoning: how each family of models writes them, and taking them apart."""

from stoker.text.calls.formats import HARMONY_CHANNELS
from stoker.text.calls.harmony import HarmonyParser
from stoker.text.calls.parser import AnswerForm, AnswerParser


def parser_for(form: AnswerForm) -> AnswerParser | HarmonyParser | None:
    """None if the answer is all content."""
    if form.calls is None and form.thinking == "no":
        return None
    return HarmonyParser(form) if form.thoughts is HARMONY_CHANNELS else AnswerParser(form)
