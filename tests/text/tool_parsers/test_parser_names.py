"""vLLM's parser names, against what a template would be taken for."""

import pytest

from stoker.protocol.errors import StokerError
from stoker.text.tool_parsers import formats
from stoker.text.tool_parsers.dialect import Dialect, detect_dialect


@pytest.mark.parametrize(
    ("template", "parsers", "expected"),
    [
        ("<tool_call><think>", (None, None), (formats.HERMES, formats.THINK_TAGS)),
        ("<tool_call><think>", ("qwen3_coder", None), (formats.QWEN_XML, formats.THINK_TAGS)),
        ("", ("hermes", "deepseek_r1"), (formats.HERMES, formats.THINK_TAGS)),
        ("", ("mistral", None), (formats.MISTRAL, None)),
        ("[TOOL_CALLS][ARGS]", ("mistral", None), (formats.MISTRAL_ARGS, None)),
        ("", ("mistral", "mistral"), (formats.MISTRAL, formats.MISTRAL_THINK)),
        ("", ("glm47", "glm47"), (formats.GLM45, formats.THINK_TAGS)),
        ("", ("deepseek_v3", None), (formats.DEEPSEEK_V3, None)),
        ("", ("deepseek_v31", None), (formats.DEEPSEEK_V31, None)),
        ("", ("lfm2", None), (formats.LFM2, None)),
        ("", ("olmo3", "olmo3"), (formats.OLMO3, formats.THINK_TAGS)),
        ("", ("openai", None), (formats.HARMONY, formats.HARMONY_CHANNELS)),
        ("", (None, "openai_gptoss"), (formats.HARMONY, formats.HARMONY_CHANNELS)),
    ],
)
def test_a_parser_name_overrides_the_template(template, parsers, expected):
    assert detect_dialect([template], *parsers) == Dialect(*expected)


@pytest.mark.parametrize(
    ("parsers", "words"),
    [
        (("pythonic", None), "--tool-call-parser pythonic is not supported.*hermes, lfm2"),
        ((None, "granite"), "--reasoning-parser granite is not supported.*deepseek_r1"),
        (("openai", "qwen3"), "does not go with"),
        (("hermes", "openai_gptoss"), "does not go with"),
    ],
)
def test_a_parser_that_we_lack_is_refused(parsers, words):
    with pytest.raises(StokerError, match=words):
        detect_dialect([""], *parsers)


def test_a_distillation_without_deepseeks_tokens_is_not_asked_for_its_calls():
    template = f"{formats.DEEPSEEK_V3.marker} ```json"
    assert detect_dialect([template], is_token=lambda _: True).calls is formats.DEEPSEEK_V3
    assert detect_dialect([template], is_token=lambda _: False).calls is None
