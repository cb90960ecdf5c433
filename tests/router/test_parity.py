"""The router answers as its workers do."""

import pytest
from support.routing import CHAT, COMPLETIONS, Router, answer_of

TEXT = {"prompt": "Once upon a time, naïve 🙂", "seed": 1, "max_tokens": 8}
TALK = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 8}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}


@pytest.mark.parametrize(
    "body",
    [
        TEXT | {"n": 3, "return_token_ids": True, "seed": 2**64 - 1},
        TEXT | {"prompt": ["One", [5, 6, 7]], "n": 2, "echo": True},
        TEXT | {"echo": True, "logprobs": 3},
        TEXT | {"echo": True, "logprobs": 0, "max_tokens": 0},
        TEXT | {"prompt_logprobs": 2, "logprobs": 1},
        TEXT | {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "temperature": 0.7, "min_tokens": 8},
        TEXT | {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5},
        TEXT | {"logit_bias": {"70": 100}, "stop": "ddd", "include_stop_str_in_output": True},
        TEXT | {"logit_bias": {"70": 100}, "stop_token_ids": [70]},
        TEXT | {"logit_bias": {"2": 100}, "ignore_eos": True, "skip_special_tokens": False},
        TALK | {"n": 2, "logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1},
        TALK | TOOLS | {"continue_final_message": True, "chat_template_kwargs": {"a": 1}},
    ],
    ids=lambda body: "-".join(sorted(body.keys() - {"seed", "max_tokens"})),
)
def test_answers(router, workers, body):
    for stream in (False, True):
        assert answer_of(router, body, stream) == answer_of(workers[0], body, stream)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ""}),
        (COMPLETIONS, {"prompt": [5] * 600, "stream": True}),
        (COMPLETIONS, {"prompt": "x" * 300_000}),
        (COMPLETIONS, {"prompt": ["fine", [5, 9999]]}),
        (COMPLETIONS, {"prompt": [5, "x", 2**70, None]}),
        (COMPLETIONS, {"prompt": [2**70]}),
        (COMPLETIONS, TEXT | {"max_tokens": 2**70}),
        (COMPLETIONS, TEXT | {"logit_bias": {"9999": 1}}),
        (COMPLETIONS, TEXT | {"stop_token_ids": [-1]}),
        (COMPLETIONS, TEXT | {"model": "none"}),
        (COMPLETIONS, TEXT | {"stop_token_ids": list(range(403)), "min_tokens": 2}),
        (CHAT, {"messages": []}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
        ("/detokenize", {"tokens": [9999]}),
    ],
)
def test_errors(router, workers, path, body):
    failures = router.total("router_failures_total")
    routed, direct = (server.post(path, **body) for server in (router, workers[0]))
    assert (routed.status, routed.error) == (direct.status, direct.error)
    assert router.total("router_failures_total") == failures


def test_answers_read_from_openais_format(router, workers):
    """To another router, this one is a foreign server, and one with real logprobs."""
    with Router([router]) as outer:
        assert outer.workers()[router.url]["kind"] == "openai"
        for body in (
            TEXT | {"echo": True, "logprobs": 2},
            TEXT | {"echo": True, "logprobs": 0, "max_tokens": 0},
            TEXT | {"prompt": ["One", "Two"], "n": 2, "logprobs": 1},
            TALK | {"n": 2, "logprobs": True, "top_logprobs": 2},
        ):
            for stream in (False, True):
                assert answer_of(outer, body, stream) == answer_of(workers[0], body, stream)


def test_tokens_and_text(router, workers):
    for path, body in (
        ("/tokenize", {"prompt": TEXT["prompt"]}),
        ("/tokenize", {"messages": TALK["messages"]}),
        ("/detokenize", {"tokens": [1, 70, 71]}),
    ):
        assert router.post(path, **body).json == workers[0].post(path, **body).json


def test_metrics_count_what_was_routed(new_router):
    router = new_router
    names = "requests", "prompt_tokens", "matched_tokens", "cached_tokens"
    for _ in range(2):
        router.place(prompt=[7] * 200, cache_salt="metrics")
    assert [router.total(f"router_{name}_total") for name in names] == [2, 400, 192, 192]
    assert router.total("router_time_to_first_token_seconds_count") == 2
    assert router.total("index_entries") > 0


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"prompts": []}, "0 choices"),
        ({"prompts": [{"type": "image"}]}, "image"),
        ({"params": {"grammar": "x"}}, "grammar"),
        ({"params": {"n": 0}}, "n must be"),
        ({"params": None}, "params"),
        ({"novelty": 1}, "novelty"),
        ({"encoded": {"fingerprint": "", "token_ids": []}}, "encoded"),
        ({"progress": {"1": {}}}, "progress"),
        ({"progress": {"0": {"token_ids": [9999]}}}, "9999"),
        ({"progress": {"0": {"token_ids": [5] * 5}}}, "cannot continue"),
        ({"progress": {"0": {"num_characters": -1}}}, "cannot continue"),
    ],
)
def test_bad_input_on_the_workers_own_route(workers, change, complaint):
    body = {"prompts": [{"type": "text", "text": "Hi"}], "params": {"max_tokens": 4}} | change
    reply = workers[0].post("/stoker/v1/generate", **body)
    assert reply.status == 400
    assert complaint in reply.error["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b"null", b"{}", b"\xff"])
def test_bodies_that_are_no_request(workers, body):
    assert workers[0].request("POST", "/stoker/v1/generate", body).status == 400
