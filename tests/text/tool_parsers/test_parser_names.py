"""vLLM's parser names, against what a template would be taken for."""

import pytest

from stoker.protocol.errors import StokerError
from stoker.text.tool_parsers import formats
from stoker.text.tool_parsers.formats import Dialect, detect_dialect


@pytest.mark.parametrize(
    ("template", "parsers", "expected"),
    [
        ("<tool_call><think>", (None, None), (formats.HERMES, formats.THINK_TAGS)),
        ("<tool_call><think>", ("qwen3_coder", None), (formats.QWEN_XML, formats.THINK_TAGS)),
        ("", ("hermes", "deepseek_r1"), (formats.HERMES, formats.THINK_TAGS)),
        ("", ("mistral", None), (formats.MISTRAL, None)),
        ("[TOOL_CALLS][ARGS]", ("mistral", None), (formats.MISTRAL_ARGS, None)),
        ("", ("openai", None), (formats.HARMONY, formats.HARMONY_CHANNELS)),
        ("", (None, "openai_gptoss"), (formats.HARMONY, formats.HARMONY_CHANNELS)),
    ],
)
def test_a_parser_name_overrides_the_template(template, parsers, expected):
    assert detect_dialect([template], *parsers) == Dialect(*expected)


@pytest.mark.parametrize(
    ("parsers", "words"),
    [
        (("pythonic", None), "--tool-call-parser pythonic is not supported.*hermes, llama3_json"),
        ((None, "granite"), "--reasoning-parser granite is not supported.*deepseek_r1"),
        (("openai", "qwen3"), "does not go with"),
        (("hermes", "openai_gptoss"), "does not go with"),
    ],
)
def test_a_parser_that_we_lack_is_refused(parsers, words):
    with pytest.raises(StokerError, match=words):
        detect_dialect([""], *parsers)
