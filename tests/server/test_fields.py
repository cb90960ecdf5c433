"""How a body's fields are renamed, dropped and refused."""

import copy
from typing import Any, ClassVar

import pydantic
import pytest
from support.server import Server

from stoker.server.validation import (
    Body,
    ByType,
    Fields,
    join_errors,
    unsupported_fields,
    validation_errors,
)

PART = ByType({"text": Fields({"text"}, ignored={"cache_control"})}, default="text")


class Options(Body):
    is_brief: bool = False


class Example(Body):
    aliases: ClassVar = {"n_predict": "max_tokens"}
    accepted_when_off: ClassVar = {"typical_p": 1, "samplers": ([], ["all"])}
    advice: ClassVar = {"typical_p": "use min_p"}
    nested: ClassVar = {
        "messages": Fields(nested={"content": PART}, advice={"images": "send text"}, is_open=True)
    }

    max_tokens: int = 0
    messages: Any = None
    options: Options = Options()


def refusal(**body):
    with pytest.raises(pydantic.ValidationError) as caught:
        Example.model_validate(body)
    error = join_errors(validation_errors(caught.value.errors()))
    return error.param, str(error)


def test_what_asks_for_nothing_is_dropped_and_the_rest_is_kept():
    parts = [{"text": "a", "cache_control": {}, "other": None}, {"type": "image", "url": "b"}, "c"]
    given = {"n_predict": 3, "max_tokens": None, "typical_p": 1.0, "samplers": ["all"], "user": "a"}
    given["messages"] = [{"content": parts, "own": 1, "images": None}]
    before = copy.deepcopy(given)
    body = Example.model_validate(given)
    assert body.max_tokens == 3
    assert body.messages == [{"content": [{"text": "a"}, *parts[1:]], "own": 1}]
    assert given == before


def test_one_error_names_every_field_at_fault():
    messages = [{"content": [{"type": "text", "bold": True}]}, *[{"images": ["a"]}] * 3]
    assert refusal(
        typical_p=0.5, samplers=["x"], messages=messages, options={"x": 1}, max_tokens="3"
    ) == (
        "typical_p",
        "the parameters typical_p, samplers, messages[0].content[0].bold, messages[1].images, "
        "options.x are not supported; for typical_p, use min_p; for samplers, only [] is accepted; "
        "for messages[1].images, send text; max_tokens: Input should be a valid integer",
    )


def test_two_spellings_must_agree_whatever_the_operator_lets_pass():
    assert Example.model_validate({"max_tokens": 3, "n_predict": 3}).max_tokens == 3
    with unsupported_fields("log"):
        assert refusal(max_tokens=3, n_predict=4) == (
            "n_predict",
            "max_tokens and n_predict disagree; give only one",
        )


def test_a_flood_of_fields_gives_a_short_error():
    _, message = refusal(**{f"field{index}": 1 for index in range(100_000)})
    assert message.endswith("field39 and more are not supported")


def test_the_operator_can_have_unknown_parameters_logged_and_ignored(tiny_llama):
    with Server(tiny_llama, "--ignore-unknown-parameters") as server:
        unknown = {"best_of": 2, "new\nline": "secret", "x" * 10_000: 1}
        reply = server.post("/v1/completions", prompt="a", stream_options={"y": 1}, **unknown)
        assert reply.status == 200
        assert server.post("/v1/completions", prompt="a", n="2").status == 400
        log = server.log
    names = f"'stream_options.y', 'best_of', 'new\\nline', '{'x' * 100}'\n"
    assert f"Ignored the parameters {names}" in log
    assert "secret" not in log
