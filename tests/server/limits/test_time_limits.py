"""Templates and grammars that would run for minutes."""

import gc

import psutil
import pytest
from support.server import wait_until

from stoker.protocol.errors import RequestError
from stoker.protocol.request import ChatPrompt
from stoker.text import sandbox
from stoker.text.renderer import Renderer
from stoker.text.structured_outputs import validator

CHAT = ChatPrompt([{"role": "user", "content": "a"}])
LOOP = "{% for i in range(99999) %}"


@pytest.fixture(scope="module")
def renderer(tiny_llama):
    return Renderer.load(tiny_llama)


@pytest.mark.parametrize(
    "source",
    [
        LOOP * 3 + "{% endfor %}" * 3,
        LOOP + "{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(50) }}",
        "{% for n in [50] recursive %}{{ loop([n - 1] * 2) if n else '' }}{% endfor %}",
    ],
)
def test_a_template_is_stopped_at_its_time_limit(renderer, monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"longer than the limit of 0\.05 s"):
        renderer.render(CHAT, source)
    assert (
        renderer.render(CHAT, "{% for i in range(2) %}{{ 'a' * 2**i }}{% endfor %}").text == "aaa"
    )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ 9 ** (9 ** 9) }}", "too large a number"),
        ("{{ 'a' * 10**12 }}", "limit of 67108864 characters"),
        ("{% set a = 'a' * 10**6 %}" + LOOP + "{{ a }}{% endfor %}", "limit of 67108864"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nests too deeply"),
        (LOOP * 30 + "{% endfor %}" * 30, "nests too deeply"),
        ("{{ 1 }}" * 10_000, "the limit is 65536"),
    ],
    ids=range(6),
)
def test_a_template_that_is_too_large_in_any_way_is_refused(renderer, source, words):
    with pytest.raises(RequestError, match=words):
        renderer.render(CHAT, source)


def test_slow_grammars_are_stopped_and_a_killed_helper_is_replaced(monkeypatch):
    monkeypatch.setattr(validator, "MAX_COMPILE_SECONDS", 0.3)
    others = set(psutil.Process().children())
    trials = validator.GrammarValidator(lambda: [*(bytes([n]) for n in range(255)), b"\xff<end>"])
    with pytest.raises(TimeoutError):
        trials.check(f"start: /{'a?' * 100_000}/")
    chain = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(9000))
    with pytest.raises(TimeoutError):
        trials.to_lark(f'root ::= r0\n{chain}r9000 ::= "b"')
    (helper,) = set(psutil.Process().children()) - others
    wait_until(lambda: not helper.children())
    helper.kill()
    assert "start:" in trials.to_lark('root ::= "a"')
    del trials
    gc.collect()
    assert set(psutil.Process().children()) <= others
