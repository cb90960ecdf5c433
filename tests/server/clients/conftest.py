import anthropic
import openai
import pytest
from support.routing import Router
from support.scripted import SCRIPTED_STOKER
from support.server import Server

TEMPLATE = (
    "{# <tool_call> </think> #}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}|{{ m.reasoning_content }}|"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}|"
    "{{ m.content }}<|im_end|>{% endfor %}"
)
KEYS = ["--api-key", "key", "--api-key", "other"]


@pytest.fixture(scope="package")
def worker(tiny_llama):
    flags = ["--served-model-name", "tiny", "--chat-template", TEMPLATE, *KEYS]
    with Server(tiny_llama, *flags, program=SCRIPTED_STOKER) as running:
        running.api_key = "key"
        yield running


@pytest.fixture(scope="package")
def router(worker):
    with Router([worker], *KEYS) as running:
        running.api_key = "key"
        yield running


@pytest.fixture(params=["worker", "router"])
def server(request, worker, router):
    return worker if request.param == "worker" else router


@pytest.fixture
def gpt(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="key", max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0, timeout=120)
