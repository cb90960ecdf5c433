from functools import cache

import pytest
from support import scripted
from support.calls import NO_TOOLS, TOOLS, save_markup_checkpoint
from support.tiny import CHAT_TEMPLATE

from stoker import LLM, SamplingParams
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.structured_outputs import ToolUse


@pytest.fixture(scope="session")
def markup_model(tmp_path_factory):
    return save_markup_checkpoint(tmp_path_factory.mktemp("markup"))


@pytest.fixture(scope="module")
def ask(markup_model):
    """The template holds `signs` and ends with `ending`, and the model wants to say `script`."""

    @cache
    def engine(signs, ending):
        # It shows tools, but briefly: whole schemas would fill the tiny model's context.
        brief = "{{ tool.function.name }}{{ tool.function.description }}"
        tools = f"{{% for tool in (tools or [])[:8] %}}{brief}{{% endfor %}}"
        tools = "" if signs == NO_TOOLS else tools
        template = f"{{# {signs} #}}{tools}{CHAT_TEMPLATE}{ending}"
        return LLM(markup_model, chat_template=template, threads=1)._engine

    def ask(signs, script=None, use=ToolUse(), ending="", progress=None, tools=TOOLS, **params):  # noqa: B008
        request = GenerationRequest(
            [ChatPrompt([{"role": "user", "content": "Hi"}], tools)],
            SamplingParams(**{"max_tokens": 400, **params}),
            cache_salt=script and f"say:{script}",
            tool_use=use,
            progress={0: progress} if progress else {},
        )
        return [delta for _, delta in engine(signs, ending).run([request])]

    with pytest.MonkeyPatch.context() as patch:
        scripted.install(patch.setattr)
        yield ask
