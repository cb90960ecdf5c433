"""Servers other than Stoker behind the router. Each model name stands for one kind."""

import itertools
from contextlib import ExitStack
from dataclasses import fields

import pytest
import tokenizers
from support import image_files
from support.events import Publisher, stored
from support.mock_openai import MockOpenAI
from support.routing import CHAT, COMPLETIONS, Router, Stream, answer_of, fresh_tokens, path_of
from support.server import wait_until

from stoker import SamplingParams

TEXT = {"prompt": "Hi", "max_tokens": 5}
TALK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
METRICS = (
    'vllm:num_requests_running{engine="0"} 2.0\nvllm:num_requests_waiting{engine="1"} 4.0\n'
    'vllm:cache_config_info{block_size="16",num_gpu_blocks="64"} 1.0\n'
)

_hashes = itertools.count(1)


def blocks(tokens, **fields):
    return stored([next(_hashes) for _ in tokens[::16]], tokens, **fields)


@pytest.fixture(scope="module")
def publishers():
    with Publisher() as rank0, Publisher() as rank1, Publisher() as flagged, Publisher() as blind:
        yield {"rank0": rank0, "rank1": rank1, "flagged": flagged, "blind": blind}


@pytest.fixture(scope="module")
def mocks(publishers):
    def as_bytes(body):
        return list(str(body.get("prompt") or body["messages"]).encode())

    sources = {
        str(rank): {"endpoint": publishers[f"rank{rank}"].endpoint.replace("127.0.0.1", "*")}
        for rank in range(2)
    }
    pages = {"/kv_event_sources": sources, "/metrics": METRICS}
    kinds = {
        "plain": MockOpenAI("plain"),
        "plain2": MockOpenAI("plain"),
        "vllm": MockOpenAI("vllm", "vllm"),
        "sglang": MockOpenAI("sglang", "sglang", adapters=["legal"]),
        "ranked": MockOpenAI("ranked", "vllm", pages, ["sql"], as_bytes),
        "flagged": MockOpenAI("flagged", tokenize=as_bytes),
        "blind": MockOpenAI("blind"),
    }
    with ExitStack() as stack:
        yield {name: stack.enter_context(mock) for name, mock in kinds.items()}


@pytest.fixture(scope="module")
def fleet(mocks, publishers, tiny_llama):
    listed = [
        f"{mock.url},events={publishers[name].endpoint}" if name in publishers else mock
        for name, mock in mocks.items()
    ]
    given = [f"--model={name}={tiny_llama}" for name in ("vllm", "sglang", "flagged")]
    with Router(listed, *given, "--health-check-timeout", 60) as running:
        for publisher in publishers.values():
            publisher.wait_for_subscriber()
        yield running


@pytest.fixture
def router(fleet, mocks):
    yield fleet
    for mock in mocks.values():
        mock.misbehave = None
        mock.requests.clear()
    fleet.wait_until_idle()
    assert "Traceback" not in fleet.log


def first_time(misbehave, *mocks):
    """Whichever of the mocks gets the next request misbehaves."""

    def once(handler, body):
        for mock in mocks:
            mock.misbehave = None
        misbehave(handler, body)

    for mock in mocks:
        mock.misbehave = once


def dies_after_two(handler, body):
    handler.stream(handler.chunks(body)[:2])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [TEXT, TALK], ids=path_of)
@pytest.mark.parametrize("only_json", [False, True])
def test_answers(router, mocks, body, stream, only_json):
    body = body | {"model": "plain"}
    if only_json:
        first_time(lambda handler, body: handler.whole(body), mocks["plain"], mocks["plain2"])
    answer = answer_of(router, body, stream)
    (choice,) = answer["choices"].values()
    assert (choice["text"], choice["ends"]) == ("abcde", ["length"])
    assert answer["usage"] == (len(body.get("prompt") or body["messages"]), 5)


@pytest.mark.parametrize("model", ["plain", "blind"])
def test_without_tokens_a_conversation_is_matched_by_its_text(router, model):
    for topic in ("cats", "dogs"):
        messages = [{"role": "user", "content": f"{topic} " * 400}]
        holder, matched, _ = router.place(CHAT, model=model, messages=messages)
        assert matched == 0
        messages.append({"role": "user", "content": "More"})
        worker, matched, _ = router.place(CHAT, model=model, messages=messages)
        assert (worker, matched > 400) == (holder, True)
    assert router.workers()[holder]["kv_events"] == "none"
    assert "--model" in router.post("/tokenize", model=model, prompt="Hi").error["message"]


def test_the_workers_tokens_overrule_a_tokenizer_that_differs(router, mocks, publishers):
    prompt = "Sixteen letters." * 4
    publishers["flagged"].publish(blocks(list(prompt.encode())))
    router.wait_for(mocks["flagged"], indexed_blocks=4)
    assert router.place(model="flagged", prompt=prompt + "!")[1] == 64


def test_ranks_and_adapters(router, mocks, publishers):
    mock, prompt = mocks["ranked"], fresh_tokens(320)
    publishers["rank1"].publish(blocks(prompt), rank=1)
    publishers["rank0"].publish(blocks(prompt[:288], lora_name="sql"))
    router.wait_for(mock, ranks=2, indexed_blocks=38, other_sequences=6, models=["ranked", "sql"])
    for model, rank, matched in (("ranked", "1", 320), ("sql", "0", 288)):
        assert router.place(model=model, prompt=[*prompt, 5])[1] == matched
        _, headers, body = mock.requests[-1]
        assert (headers["X-Data-Parallel-Rank"], body["model"]) == (rank, model)
        scores = router.post("/score_completions", model=model, prompt=prompt).json
        assert scores == {mock.url: matched / 16}
    assert router.get("/v1/models/sql").json["parent"] == "ranked"


SETTINGS = {
    "n": 1,
    "max_tokens": 5,
    "min_tokens": 1,
    "temperature": 0,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.25,
    "presence_penalty": 1,
    "frequency_penalty": -1,
    "repetition_penalty": 1,
    "logit_bias": {"5": 2},
    "bad_words": ["z"],
    "seed": 0,
    "stop": ["x"],
    "stop_token_ids": [9],
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "cache_salt": "pepper",
}


@pytest.mark.parametrize(
    "prompt",
    [
        TEXT | {"add_special_tokens": False, "logprobs": 0, "echo": True},
        TEXT | {"prompt": [5, 6], "prompt_logprobs": 2},
        TALK
        | {"logprobs": True, "top_logprobs": 2, "add_special_tokens": True}
        | {"tools": [{"type": "function"}], "tool_choice": "none", "documents": [{"text": "a"}]}
        | {"add_generation_prompt": False, "chat_template_kwargs": {"enable_thinking": False}},
        TALK | {"continue_final_message": True},
    ],
)
def test_every_parameter_reaches_the_worker(router, mocks, prompt):
    apart = {"logprobs", "prompt_logprobs", "structured_outputs", "repeat_last_n"}
    assert {f.name for f in fields(SamplingParams)} <= {*SETTINGS, *apart}
    body = SETTINGS | prompt | {"model": "vllm"}
    answer_of(router, body)
    assert ({"n": 1} | mocks["vllm"].last_body).items() >= body.items()


def test_a_penalty_window_is_refused_only_beside_a_penalty(router):
    body = TALK | {"model": "vllm", "repeat_last_n": 64}
    assert router.post(CHAT, **body).status == 200
    assert router.post(CHAT, **body, repeat_penalty=1.1).error["param"] == "repeat_last_n"


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]


@pytest.mark.parametrize(
    ("model", "structure", "sent"),
    [
        ("vllm", {"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ("sglang", {"choice": ["a.", "b"]}, {"regex": r"a\.|b"}),
        ("blind", {"json_object": True}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_structure_is_sent_in_the_workers_spelling(router, mocks, model, structure, sent):
    answer_of(router, TALK | {"model": model, "structured_outputs": structure})
    assert mocks[model].last_body.items() >= sent.items()


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_tools_are_sent_and_their_calls_come_back(router, mocks, choice):
    def calls(handler, body):
        pieces = [{"name": "add", "arguments": ""}, {"arguments": '{"a"'}, {"arguments": ": 1}"}]
        deltas = [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
        choices = [{"index": 0, "delta": delta} for delta in deltas]
        choices[-1]["finish_reason"] = "tool_calls"
        handler.stream([{"choices": [each]} for each in choices] + handler.chunks(body)[-1:])

    mocks["blind"].misbehave = calls
    asked = {"tools": TOOLS, "tool_choice": choice}
    (answer,) = router.post(CHAT, model="blind", **TALK, **asked).json["choices"]
    assert mocks["blind"].last_body.items() >= asked.items()
    assert answer["finish_reason"] == "tool_calls"
    (call,) = answer["message"]["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": '{"a": 1}'}


def test_values_that_vllm_would_replace_with_its_own_are_sent(router, mocks):
    usual = {"presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": True}
    answer_of(router, TEXT | usual | {"model": "vllm"})
    assert mocks["vllm"].last_body.items() >= usual.items()


def test_sglang_is_asked_in_its_own_terms(router, mocks):
    asked = {"echo": True, "logprobs": 0, "top_k": 0, "include_stop_str_in_output": True}
    answer_of(router, TEXT | asked | {"model": "sglang"})
    sent = {"echo": True, "logprobs": 1, "top_k": -1, "no_stop_trim": True}
    assert mocks["sglang"].last_body.items() >= sent.items()
    answer_of(router, TEXT | {"model": "legal"})
    assert mocks["sglang"].last_body["model"] == "sglang:legal"


def test_sglang_does_not_pool_with_the_base_in_an_adapters_place(router, mocks):
    answer = {"data": [{"index": 0, "embedding": [1.0]}]}
    mocks["sglang"].misbehave = lambda handler, _: handler.reply(200, answer)
    for name, sent in ("legal", "sglang:legal"), ("sglang", "sglang"):
        assert router.post("/v1/embeddings", model=name, input="a").status == 200
        assert mocks["sglang"].last_body["model"] == sent
    refused = router.post("/v1/rerank", model="legal", query="a", documents=["b"])
    assert refused.status == 400 and "rerank with an adapter" in refused.text


def test_a_plain_server_gets_no_extensions_unasked(router, mocks):
    answer_of(router, TALK | {"model": "blind"})
    assert mocks["blind"].last_body.keys() == {*TALK, "model", "stream", "stream_options"}


@pytest.mark.parametrize(
    ("model", "body", "param"),
    [
        ("plain", TEXT | {"return_token_ids": True}, "return_token_ids"),
        ("plain", TEXT | {"prompt_logprobs": 1}, "prompt_logprobs"),
        ("vllm", TEXT | {"return_token_ids": True, "echo": True}, "return_token_ids"),
        ("vllm", TEXT | {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ("plain", TEXT | {"structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
        ("sglang", TEXT | {"add_special_tokens": False}, "add_special_tokens"),
        ("sglang", TALK | {"documents": [{"text": "a"}]}, "documents"),
        ("sglang", TALK | {"add_generation_prompt": False}, "add_generation_prompt"),
        ("sglang", TALK | {"return_token_ids": True, "stream": True}, "return_token_ids"),
    ],
)
def test_what_a_worker_would_ignore_is_refused(router, model, body, param):
    reply = router.post(path_of(body), model=model, **body)
    assert (reply.status, reply.error["param"]) == (400, param)


@pytest.mark.parametrize(
    "misbehave",
    [
        dies_after_two,
        lambda handler, body: None,
        lambda handler, body: handler.reply(500, "Oops"),
        lambda handler, body: handler.reply(429, {"error": {"message": "busy"}}),
        lambda handler, body: handler.reply(200, "<html>"),
        lambda handler, body: handler.stream([{"error": {"message": "lost", "code": 500}}]),
        lambda handler, body: handler.stream([{"choices": [{"finish_reason": "abort"}]}]),
        lambda handler, body: handler.stream([{"choices": [{"text": 5}]}]),
        lambda handler, body: handler.stream([{"choices": [{"text": "a", "token_ids": 5}]}]),
    ],
)
def test_a_failed_answer_starts_over_on_the_other_worker(router, mocks, misbehave):
    pair = mocks["plain"], mocks["plain2"]
    first_time(misbehave, *pair)
    assert router.complete(model="plain", **TEXT)["choices"][0]["text"] == "abcde"
    assert [len(mock.requests) for mock in pair] == [1, 1]


def test_a_request_that_fails_everywhere_is_given_up(router, mocks):
    mocks["vllm"].misbehave = lambda handler, body: handler.reply(500, {"detail": "Oops"})
    reply = router.post(COMPLETIONS, model="vllm", **TEXT)
    assert (reply.status, "Retry-After" in reply.headers) == (503, True)
    assert "Oops" in reply.error["message"]
    assert len(mocks["vllm"].requests) == 4


@pytest.mark.parametrize(
    "error",
    [{"error": {"message": "No", "code": 400}}, {"object": "error", "message": "No"}, "No"],
)
def test_a_refusal_is_passed_on_and_not_retried(router, mocks, error):
    mocks["vllm"].misbehave = lambda handler, body: handler.reply(400, error)
    reply = router.post(COMPLETIONS, model="vllm", **TEXT, stream=True)
    assert (reply.status, reply.error["message"], len(mocks["vllm"].requests)) == (400, "No", 1)


def test_a_stream_without_token_ids_ends_with_an_error(router, mocks):
    first_time(dies_after_two, mocks["plain"], mocks["plain2"])
    stream = Stream(router, TEXT | {"model": "plain"}).read()
    assert stream.answer["choices"][0]["text"] == "ab"
    assert "no other can continue" in stream.error["message"]


@pytest.fixture(scope="module")
def dies_after(tiny_llama):
    """Makes a misbehaviour that sends these tokens, and returns it with the tokens."""
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))

    def make(text, count=None):
        tokens = tokenizer.encode(text).ids[:count]
        shown = tokenizer.decode(tokens).rstrip("\ufffd")
        chunk = {"choices": [{"index": 0, "text": shown, "token_ids": tokens}]}
        return (lambda handler, body: handler.stream([chunk])), tokens

    return make


@pytest.mark.parametrize(
    ("model", "body", "path", "key"),
    [
        ("vllm", TALK, COMPLETIONS, "prompt"),
        ("sglang", TEXT, COMPLETIONS, "prompt"),
        ("sglang", TALK, CHAT, "input_ids"),
    ],
)
def test_generated_tokens_go_on_as_more_prompt(router, mocks, dies_after, model, body, path, key):
    misbehave, tokens = dies_after("XY")
    first_time(misbehave, mocks[model])
    answer = answer_of(router, body | {"model": model, "min_tokens": 3}, stream=True)
    given = {name: body[name] for name in body.keys() - {"max_tokens"}}
    prompt = router.post("/tokenize", model=model, **given).json["tokens"]
    assert (answer["choices"][0]["text"], answer["usage"]) == ("XYabc", (len(prompt), 5))
    sent_to, _, sent = mocks[model].requests[-1]
    assert (sent_to, sent[key], sent["min_tokens"]) == (path, prompt + tokens, 1)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"seed": 1}, ("XY",)),
        ({"frequency_penalty": 1}, ("XY",)),
        ({"stop": "Ya"}, ("XY",)),
        ({"n": 2}, ("XY",)),
        ({}, ("Xé", 2)),
    ],
)
def test_a_stream_that_would_change_is_not_continued(router, mocks, dies_after, settings, said):
    first_time(dies_after(*said)[0], mocks["vllm"])
    stream = Stream(router, TEXT | settings | {"model": "vllm"}).read()
    assert "no other can continue" in stream.error["message"]


def test_a_worker_that_stops_listing_its_model_is_ejected(router, mocks):
    mock = mocks["blind"]
    models, mock.pages["/v1/models"] = mock.pages["/v1/models"], {"data": []}
    router.wait_for(mock, healthy=False, problem="it lists no model")
    assert router.post(COMPLETIONS, model="blind", **TEXT).status == 503
    mock.pages["/v1/models"] = models
    assert wait_until(lambda: router.post(COMPLETIONS, model="blind", **TEXT).status == 200)


def test_only_vllm_is_asked_to_cut_a_prompt_and_is_told_the_length(router, mocks):
    body = TEXT | {"truncate_prompt_tokens": -1}
    answer_of(router, body | {"model": "vllm"})
    sent = {"truncate_prompt_tokens": 507, "truncation_side": "left"}
    assert mocks["vllm"].last_body.items() >= sent.items()
    refused = router.post(COMPLETIONS, model="sglang", **body)
    assert refused.error["param"] == "truncate_prompt_tokens"


def test_bad_words_are_refused_for_a_server_that_would_ignore_them(router):
    refused = router.post(COMPLETIONS, model="sglang", **TEXT, bad_words=["z"])
    assert refused.error["param"] == "bad_words"


def test_priority_reaches_vllm_and_no_server_that_may_read_it_the_other_way(router, mocks):
    answer_of(router, {"model": "vllm", **TEXT, "priority": -3})
    assert mocks["vllm"].last_body["priority"] == -3
    assert router.post(COMPLETIONS, model="sglang", **TEXT, priority=1).error["param"] == "priority"


def test_a_completion_without_a_limit_gets_the_rest_of_the_context(router, mocks):
    answer_of(router, {"model": "sglang", "prompt": [5] * 500, "max_tokens": -1})
    assert mocks["sglang"].last_body["max_tokens"] == 12


def showing(*content):
    return {"messages": [image_files.said("user", *content)], "max_tokens": 5}


@pytest.mark.parametrize("model", ["vllm", "sglang", "plain"])
def test_images_are_passed_on_as_messages(router, mocks, model):
    linked = image_files.linked(f"{mocks[model].url}/a.png")  # for the worker to judge
    body = showing(image_files.noise(0), linked, "Hi")
    given = showing(image_files.noise(0), linked | {"uuid": "another's"}, "Hi")
    url, _, _ = router.place(CHAT, **given, model=model)
    (mock,) = (each for each in mocks.values() if each.url == url)
    assert mock.last_body["messages"] == body["messages"]


def test_an_answer_about_an_image_is_not_continued_from_token_ids(router, mocks, dies_after):
    first_time(dies_after("XY")[0], mocks["vllm"])
    stream = Stream(router, showing(image_files.noise(0), "Hi") | {"model": "vllm"}).read()
    assert "no other can continue" in stream.error["message"]
    assert len(mocks["vllm"].requests) == 1


@pytest.mark.parametrize("model", ["plain", "ranked"])
def test_questions_about_one_image_stay_together(router, model):
    def place(seed, text):
        return router.place(CHAT, **showing(image_files.noise(seed), text), model=model)[:2]

    url, _ = place(1, "First?")
    assert place(2, "First?")[1] < 64
    again, matched = place(1, "Second?")
    assert (again, matched >= 128) == (url, True)


@pytest.mark.parametrize("name", ["plain", "vllm", "sglang", "ranked"])
def test_ollamas_clients_can_chat_whether_or_not_tokens_can_be_counted(router, name):
    messages = [*TALK["messages"], {"role": "assistant", "content": "Yes?"}, *TALK["messages"]]
    model, settings = f"{name}:latest", {"stream": False, "options": {"num_predict": 5}}
    answer = router.post("/api/chat", model=model, messages=messages, **settings).json
    assert (answer["message"]["content"], answer["eval_count"]) == ("abcde", 5)
    assert model in [each["name"] for each in router.get("/api/tags").json["models"]]
    assert "completion" in router.post("/api/show", model=model).json["capabilities"]
