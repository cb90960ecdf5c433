"""Large JSON is parsed in slices, with the result of parsing it whole."""

import json
import random

import pydantic_core
import pytest

from stoker.protocol import json_slices
from stoker.protocol.client_json import LIMITS, parse_client_json
from stoker.protocol.errors import TooLargeError
from stoker.protocol.json_slices import SLICE_BYTES, Limits, parse_in_slices

STRINGS = ["", "a", "b", ",", '"', "\\", '\\"', "[{", "}],", "é😀", "\\\\,"]


def document(rng, depth=0):
    """With keys that repeat, and strings that look like structure."""
    kind, size = rng.randrange(4 if depth < 5 else 2), rng.randrange(5)
    if kind == 0:
        return rng.choice(["1", "-2.5e3", "null", " true "])
    if kind == 1:
        return json.dumps(rng.choice(STRINGS), ensure_ascii=rng.random() < 0.5)
    items = [document(rng, depth + 1) for _ in range(size)]
    if kind == 2:
        return f"[{','.join(items)}]"
    return "{" + ", ".join(f"{json.dumps(rng.choice(STRINGS[:5]))}:{each}" for each in items) + "}"


def outcome(parse, *arguments):
    try:
        return repr(parse(*arguments))
    except ValueError:
        return "invalid"


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 40])
def test_slices_give_what_the_whole_gives_also_when_it_is_damaged(monkeypatch, slice_bytes):
    monkeypatch.setattr(json_slices, "SLICE_BYTES", slice_bytes)
    rng, parse = random.Random(slice_bytes), pydantic_core.from_json
    for _ in range(1500):
        text = f"[{document(rng)},{document(rng)}]"
        at = rng.randrange(len(text))
        damaged = text[:at] + rng.choice(["", *',[]{}":\\']) + text[at + rng.randrange(2) :]
        for data in (text.encode(), damaged.encode()):
            assert outcome(parse_in_slices, data, parse, LIMITS) == outcome(parse, data), data


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": [list(range(9000))] * 20},
        {"messages": [{"role": "user", "content": "a"}] * 20_000},
        {str(key): key for key in range(50_000)},
    ],
    ids=["ids", "messages", "wide"],
)
def test_no_call_of_the_parser_gets_much(value):
    sizes = []

    def parse(data):
        sizes.append(len(data))
        return json.loads(data)

    assert parse_in_slices(json.dumps(value).encode(), parse, LIMITS) == value
    assert max(sizes) < 2 * SLICE_BYTES


@pytest.mark.parametrize(("item", "words"), [("[]", "objects and arrays"), ('"["', "strings")])
def test_too_many_values_are_refused_unparsed(item, words):
    limits = Limits(containers=100_001, strings=100_000)
    fitting, larger = (f"[{','.join([item] * count)}]".encode() for count in (100_000, 100_001))
    assert len(parse_in_slices(fitting, json.loads, limits)) == 100_000
    with pytest.raises(TooLargeError, match=words):
        parse_in_slices(larger, pytest.fail, limits)


def test_depth_and_surrogates_are_treated_alike_in_a_later_slice():
    def after_much(text):
        return parse_client_json(f"[{'1,' * SLICE_BYTES}{text}]")[-1]

    assert after_much(r'"\ud83d\ude00 \ud83d \\ud83d"') == "😀 \ufffd \\ud83d"
    assert after_much("[" * 199 + "1," * SLICE_BYTES + "1" + "]" * 199)
    with pytest.raises(ValueError, match="deeper than 200 levels between bytes"):
        after_much("[" * 200 + "1" + "]" * 200)
