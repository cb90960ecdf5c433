"""Tools, a model that can write every format's markup, and what its answers come to."""

import json

import tokenizers

from stoker.protocol.outputs import join_deltas
from stoker.text.tool_parsers import parser_for
from support.tiny import save_tiny_checkpoint

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ['Kö"ln}', "Oslo"]},
        "days": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get.weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = '{"city": "Kö\\"ln}", "days": [1, 2]}'
CALLS = [("get.weather", json.loads(ARGUMENTS)), ("now", {})]
NO_TOOLS = "ignores tools"  # as the signs of a template, which then leaves them out

# As in real tokenizers, some of the markup is special tokens.
_SPECIAL = [
    *("[TOOL_CALLS]", "<|tool_call|>", "</think>"),
    *("[/THINK]", "<|tool_call_start|>", "<|assistant|>", "<｜tool▁calls▁begin｜>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
    *(
        "<|start|>",
        "<|channel|>",
        "<|message|>",
        "<|end|>",
        "<|constrain|>",
        "<|call|>",
        "<|return|>",
    ),
]


def save_markup_checkpoint(folder):
    save_tiny_checkpoint(folder, vocab_size=425, max_position_embeddings=1024)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def tool(schema, strict=True):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]


def summary(deltas):
    (whole,) = join_deltas(deltas)
    calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
    return whole.reasoning, whole.text, calls, whole.finish_reason


def parse_under_every_split(spec, text):
    """The reasoning, the content and each call's arguments, which no split may change."""

    def parse(*pieces):
        parser = parser_for(spec)
        parts = [*map(parser.push, pieces), parser.push("", is_last=True)]
        arguments = [""] * parser.num_calls
        for call in (call for part in parts for call in part.calls):
            arguments[call.index] += call.arguments
        return "".join(p.reasoning for p in parts), "".join(p.text for p in parts), arguments

    reasoning, content, arguments = whole = parse(text)
    assert parse(*text) == whole
    assert all(parse(text[:at], text[at:]) == whole for at in range(len(text)))
    return reasoning, content, list(map(json.loads, arguments))
