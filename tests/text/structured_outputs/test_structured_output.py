"""A random model, which wants nothing, is held to each kind of structure."""

import json
import re

import jsonschema
import pytest
from support.schemas import random_schema

from stoker import LLM, RequestError, SamplingParams


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, backend="native", threads=1)


def answers(llm, structures, **params):
    settings = [
        SamplingParams(**{"max_tokens": 400, "seed": seed, **params}, structured_outputs=each)
        for seed, each in enumerate(structures)
    ]
    return [
        result.outputs[0]
        for result in llm.generate(["a"] * len(settings), settings, use_tqdm=False)
    ]


def test_every_answer_that_stops_is_valid(llm):
    schemas = list(map(random_schema, range(200)))
    outputs = answers(llm, [{"json": schema} for schema in schemas])
    stopped = [
        pair for pair in zip(outputs, schemas, strict=True) if pair[0].finish_reason == "stop"
    ]
    assert len(stopped) > 180
    for output, schema in stopped:
        jsonschema.validate(
            json.loads(output.text), schema, format_checker=jsonschema.FormatChecker()
        )


@pytest.fixture(scope="module", params=["native", "openvino", "torch"])
def each_llm(request, tiny_llama):
    return LLM(tiny_llama, backend=request.param, threads=1)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r" [a/é]{3}\d?"}, r" [a/é]{3}\d?"),
        ({"choice": ["yes", "yes.", "", 'n"o\n']}, 'yes\\.?||n"o\n'),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= [x-z] [x-z]?'}, r"\([x-z]{1,2}\)"),
        ({"grammar": 'start: "é" DIGIT\nDIGIT: /[0-9]/'}, r"é\d"),
        ({"json": '{"enum": [1, "x"]}'}, '1|"x"'),
    ],
)
def test_each_kind_on_each_back_end(each_llm, structure, pattern):
    for output in answers(each_llm, [structure] * 6, ignore_eos=True):
        assert output.finish_reason == "stop" and re.fullmatch(pattern, output.text)


def test_whitespace_cannot_loop_whatever_the_schema_asks(llm):
    spaces = {
        token: 100
        for token in range(400)
        if not llm._engine.input_processor.renderer.tokenizer.token_bytes(token).strip()
    }
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    (output,) = answers(
        llm, [{"json": schema | {"x-guidance": {"whitespace_flexible": True}}}], logit_bias=spaces
    )
    assert output.text == "[1, 1]"


def test_drafts_change_nothing_and_logprobs_hold_parts_of_characters(tiny_llama, llm, monkeypatch):
    monkeypatch.setattr("stoker.engine.speculation.proposer.StepCosts.min_chance", lambda *_: 0.05)
    structures = [{"regex": "(青い(空|海)、){12}"}] * 3
    counters = llm._engine.engine.scheduler.counters
    drafted, accepted = counters.drafted_tokens, counters.accepted_tokens
    outputs = answers(llm, structures, logprobs=1)
    assert counters.drafted_tokens - drafted > counters.accepted_tokens - accepted > 0
    assert outputs == answers(
        LLM(tiny_llama, backend="native", speculation=False), structures, logprobs=1
    )
    for output in outputs:
        chosen = (
            entry[token] for entry, token in zip(output.logprobs, output.token_ids, strict=True)
        )
        assert b"".join(each.token_bytes for each in chosen).decode() == output.text


@pytest.mark.parametrize(
    ("structure", "words"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"contains": {}, "x-guidance": {"lenient": True}}}, "contains"),
        ({"json": {"not": {}}}, "no value"),
        ({"json": {"type": "text"}}, "its type cannot be 'text'"),
        ({"json": {"type": "string", "pattern": "(?<=a)b"}}, "look-behind"),
        ({"json": {"type": "string", "pattern": "^a{4}$", "maxLength": 3}}, "no value"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json": {"$ref": "#"}}, "cannot be enforced"),
        ({"json": {"description": "a" * 300_000}}, "the limit is"),
        ({"json": "{"}, "not valid JSON"),
        ({"regex": "(a"}, "cannot be enforced"),
        ({"regex": "a\\"}, "cannot be enforced"),
        ({"regex": "(" * 5000 + ")" * 5000}, "cannot be enforced"),
        ({"grammar": "start: " + "(" * 5000}, "cannot be enforced"),
        ({"grammar": "root ::= missing"}, "neither Lark nor GBNF"),
        ({"choice": []}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ],
)
def test_what_cannot_be_enforced_is_refused(llm, structure, words):
    with pytest.raises(RequestError, match=words):
        answers(llm, [structure])
