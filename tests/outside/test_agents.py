"""A real model completes a tool loop with each official client, and with an agent framework."""

import json

import anthropic
import pytest
from support.server import Server

pytestmark = pytest.mark.outside

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = {"role": "user", "content": "What is the weather in Oslo right now?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
RESULT = '{"temperature": 17, "sky": "cloudy"}'
GREEDY = {"model": MODEL, "temperature": 0}

AGENT = """
import sys
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, name, question = sys.argv[1:]
openai = OpenAIProvider(base_url=url + "/v1", api_key="none")
for model in (
    OpenAIChatModel(name, provider=openai),
    OpenAIResponsesModel(name, provider=openai),
    AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="none")),
):
    agent, cities = Agent(model, model_settings={"temperature": 0, "max_tokens": 200}), []

    @agent.tool_plain
    def get_weather(city: str) -> dict:
        '''Get the current weather in a city.'''
        cities.append(city)
        return {"temperature": 17, "sky": "cloudy"}

    answer = agent.run_sync(question).output
    print(cities, "17" in answer)
"""


@pytest.fixture(scope="module")
def server():
    # Pydantic AI leaves the temperature out of its requests to /v1/messages.
    greedy = "--override-generation-config", '{"temperature": 0}'
    with Server(MODEL, "--kv-cache-tokens", 4096, "--threads", 2, *greedy) as running:
        yield running


def test_chat_completions(server):
    tools = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]

    def turn(*messages):
        options = {"stream_options": {"include_usage": True}, "tools": tools}
        with server.client.chat.completions.stream(
            **GREEDY, **options, messages=messages
        ) as stream:
            return stream.get_final_completion()

    message = turn(QUESTION).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    second = turn(QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 100


def test_responses(server):
    def turn(*items):
        tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
        with server.client.responses.stream(**GREEDY, tools=tools, input=items) as stream:
            return stream.get_final_response()

    (call,) = turn(QUESTION).output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    second = turn(
        QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    )
    assert "17" in second.output_text and second.usage.input_tokens_details.cached_tokens > 100


def test_messages(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def turn(*messages):
        options = {"tools": [{**TOOL, "input_schema": SCHEMA}], "extra_body": GREEDY}
        with client.messages.stream(
            model=MODEL, max_tokens=200, messages=messages, **options
        ) as stream:
            return stream.get_final_message()

    (call,) = turn(QUESTION).content
    assert call.input == {"city": "Oslo"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = turn(
        QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}
    )
    assert "17" in second.content[0].text and second.usage.cache_read_input_tokens > 100


def test_pydantic_ai(server, run_program):
    printed = run_program("pydantic-ai-python", "-c", AGENT, server.url, MODEL, QUESTION["content"])
    assert printed.splitlines() == ["['Oslo'] True"] * 3
