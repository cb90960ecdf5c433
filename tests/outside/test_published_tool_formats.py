"""A whole tool loop in each family's published templates, of those that the `trl` package holds."""

import copy
import json
import os
from pathlib import Path

import llguidance
import pytest
import transformers
from support.calls import ARGUMENTS, CALLS, WEATHER, parse_under_every_split
from support.tiny import save_tiny_tokenizer

from stoker.protocol.request import ChatPrompt
from stoker.protocol.structured_outputs import ToolUse, callable_tools
from stoker.text.renderer import Renderer
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers import formats
from stoker.text.tool_parsers.grammar import build_grammar
from stoker.text.tool_parsers.parser import OutputSpec

pytestmark = pytest.mark.outside

FOLDER = Path(os.environ.get("TRL_PATH", "absent"), "trl/chat_templates")
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
    for name, schema in (("get.weather", WEATHER), ("now", {"type": "object", "properties": {}}))
]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
IDS = ("abcdefghi", "jklmnopqr")
RESULTS = [{"role": "tool", "content": f"Result {each}", "tool_call_id": each} for each in IDS]
# These show tools, calls and results themselves, so the prompt must be that of transformers.
WHOLE = {
    "glm4moe": formats.GLM45,
    "glm4_7": formats.GLM45,
    "lfm2_v2": formats.LFM2,
    "lfm2_2_5": formats.LFM2,
    "lfm2_2_5_v3": formats.LFM2,
    "lfm2_2_5_v4": formats.LFM2,
    "mistral_medium_3_5": formats.MISTRAL_ARGS,
    "olmo3_instruct": formats.OLMO3,
    "qwen3_8": formats.QWEN_XML,
    "qwen3_coder_next": formats.QWEN_XML,
    "qwen3_instruct_2507": formats.HERMES,
    "qwen3_thinking_2507": formats.HERMES,
}
# These show no tools, and take arguments as text.
DEEPSEEK = {
    "deepseekv3": formats.DEEPSEEK_V3,
    "deepseekv3_v2": formats.DEEPSEEK_V3,
    "deepseekv3_v4": formats.DEEPSEEK_V3,
    "deepseekv3_v5": formats.DEEPSEEK_V31,
}
# For these, Stoker writes the calls.
PARTIAL = {
    "deepseekv3_v3": formats.DEEPSEEK_V3,
    "lfm2": formats.LFM2,
    "lfm2_v3": formats.LFM2,
    "olmo3_think": formats.OLMO3,
}
FORMATS = WHOLE | DEEPSEEK | PARTIAL
# The first thing that follows an answer with calls.
ENDS = ("<|im_end|>", "<|observation|>", "</s>", "<｜end▁of▁sentence｜>")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Stoker's and that of transformers."""
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tiny_tokenizer(folder)
    oracle = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )
    oracle.add_tokens([formats.DEEPSEEK_V3.marker, *ENDS])
    oracle.save_pretrained(folder)
    return Tokenizer.read(folder), oracle


def loop(read_arguments=str):
    calls = [
        {
            "id": at,
            "type": "function",
            "function": {"name": name, "arguments": read_arguments(text)},
        }
        for at, (name, _), text in zip(IDS, CALLS, (ARGUMENTS, "{}"), strict=True)
    ]
    return [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *RESULTS]


def follows(grammar, text):
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_loop_goes_round(name, tokenizers):
    (tokenizer, oracle), source = tokenizers, (FOLDER / f"{name}.jinja").read_text()
    renderer = Renderer(tokenizer, {"default": source}, 2**20)
    fmt = FORMATS[name]
    assert renderer.dialect.calls is fmt

    prompt = renderer.render(ChatPrompt(loop(), TOOLS)).text
    _, marker, rest = prompt.partition("Rain?")[2].partition(fmt.marker)
    assert "A tool." in prompt and "Oslo" in prompt
    assert all(each["content"] in rest for each in RESULTS)

    said = marker + min((rest.partition(end)[0] for end in ENDS), key=len)
    tools = [each._replace(is_strict=True) for each in callable_tools(TOOLS, ToolUse())]
    for must_call in (False, True):
        spec = OutputSpec("no", fmt, tools, must_call)
        assert parse_under_every_split(spec, said) == ("", "", [each for _, each in CALLS])
        grammar = build_grammar(spec, None, True, str, lambda _: (True, 0))
        assert follows(grammar, said)
        assert not follows(grammar, said.replace("days", "date"))

    if name not in PARTIAL:
        shown = TOOLS if name in WHOLE else None
        expected = oracle.apply_chat_template(
            loop(json.loads if name in WHOLE else str),
            copy.deepcopy(shown),
            chat_template=source,
            add_generation_prompt=True,
        )
        assert renderer.encode(ChatPrompt(loop(), shown)) == expected["input_ids"]
