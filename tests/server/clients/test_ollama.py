"""Ollama's API at a worker and a router. The shapes are those of Ollama 0.24's own answers."""

import json
from datetime import datetime

import pytest
from support.tiny import MAX_LEN

CHAT, GENERATE = "/api/chat", "/api/generate"
USER = {"role": "user", "content": "a"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
ENDING = {"model", "created_at", "done", "done_reason", "total_duration", "load_duration"}
ENDING |= {"prompt_eval_count", "prompt_eval_duration", "eval_count", "eval_duration"}


def ask(server, path, say="", **body):
    """The whole answer, once the stream's lines have been found to add up to it."""
    body = {"model": "tiny:latest", "cache_salt": f"say:{say}" if say else None} | body
    whole, stream = server.post(path, **body, stream=False), server.post(path, **body)
    assert (whole.status, stream.status) == (200, 200), whole.text
    assert stream.headers["content-type"] == "application/x-ndjson"
    *lines, last = map(json.loads, stream.text.splitlines())
    assert [line["done"] for line in (*lines, last)] == [False] * len(lines) + [True]
    parts, answer = [line.get("message", line) for line in (*lines, last)], whole.json
    message = answer.get("message", answer)
    for key in ("content", "response", "thinking"):
        assert "".join(part.get(key, "") for part in parts) == message.get(key, "")
    calls = [call["function"] for part in parts for call in part.get("tool_calls", ())]
    assert calls == [call["function"] for call in message.get("tool_calls", ())]
    for key in ("done_reason", "prompt_eval_count", "eval_count", "context", "dropped_messages"):
        assert last.get(key) == answer.get(key)
    return answer


def tokens_of(server, **body):
    return server.post("/tokenize", **body).json["tokens"]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_a_chat_has_ollamas_fields_and_real_counts(server):
    answer = ask(server, CHAT, "Hello", messages=[USER], keep_alive="5m", tools=[], options={})
    assert answer.keys() == ENDING | {"message"}
    assert (answer["model"], answer["done_reason"]) == ("tiny:latest", "stop")
    assert answer["message"] == {"role": "assistant", "content": "Hello"}
    assert datetime.fromisoformat(answer["created_at"]).utcoffset().total_seconds() == 0
    usage = server.post("/v1/chat/completions", messages=[USER], cache_salt="say:Hello").json[
        "usage"
    ]
    counts = answer["prompt_eval_count"], answer["eval_count"]
    assert counts == (usage["prompt_tokens"], usage["completion_tokens"])
    assert 0 < answer["prompt_eval_duration"] + answer["eval_duration"] <= answer["total_duration"]


def test_options_sample_as_openais_parameters_do(server):
    shared = {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "min_p": 0.001, "seed": 7}
    shared |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repeat_penalty": 1.3}
    idle = {"num_ctx": 8, "num_gpu": 99, "use_mmap": True, "mirostat": 0, "typical_p": 1}
    options = shared | idle | {"num_predict": 12.0, "repeat_last_n": 4096, "stop": ["zzz"]}
    answer = ask(
        server, GENERATE, prompt="a", raw=True, options=options, logprobs=True, top_logprobs=2
    )
    (choice,) = server.complete(prompt="a", max_tokens=12, logprobs=2, **shared)["choices"]
    assert (answer["response"], answer["done_reason"]) == (choice["text"], "length")
    assert [each["logprob"] for each in answer["logprobs"]] == choice["logprobs"]["token_logprobs"]
    assert {len(each["top_logprobs"]) for each in answer["logprobs"]} == {2}
    assert "context" not in answer
    bare = ask(server, GENERATE, prompt="a", template="{{ .Prompt }}", options=options)
    assert bare["response"] == choice["text"]


@pytest.mark.parametrize("limit", [-2, -1, 0, 100_000])
def test_num_predict_may_leave_the_end_to_the_context(server, limit):
    options = {"num_predict": limit}
    answer = ask(server, GENERATE, "~" * 9, prompt="~" * (MAX_LEN - 3), raw=True, options=options)
    assert (answer["response"], answer["done_reason"]) == ("~~~", "length")


def test_a_format_is_enforced(server):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    answer = ask(server, CHAT, messages=[USER], format=schema, think=False, say='{"a":1}')
    assert json.loads(answer["message"]["content"]) == {"a": 1}
    options = {"num_predict": 3, "temperature": 0}
    answer = ask(server, GENERATE, "plain", prompt="a", raw=True, format="json", options=options)
    assert answer["response"].lstrip().startswith("{")


def test_calls_come_whole_and_thoughts_apart(server):
    said = "<think>Hm</think>So" + call("f", '{"a": "é\\n"}') + "\n" + call("g", "{}")
    answer = ask(server, CHAT, said, messages=[USER], tools=TOOLS, think="high")
    message = answer["message"]
    assert (message["thinking"], message["content"], answer["done_reason"]) == ("Hm", "So", "stop")
    assert [each["function"] for each in message["tool_calls"]] == [
        {"index": 0, "name": "f", "arguments": {"a": "é\n"}},
        {"index": 1, "name": "g", "arguments": {}},
    ]
    assert ask(server, GENERATE, "<think>Hm</think>So", prompt="a")["thinking"] == "Hm"


def test_a_call_that_was_cut_off_is_not_given(server):
    said = call("f", "{}") + "\n" + call("g", f'{{"a": "{"~" * 200}"}}')
    answer = ask(server, CHAT, said, messages=[USER], tools=TOOLS, options={"num_predict": 150})
    names = [each["function"]["name"] for each in answer["message"]["tool_calls"]]
    assert (names, answer["done_reason"]) == (["f"], "length")


def test_a_final_assistant_message_is_continued(server):
    def count(*messages):
        return ask(server, CHAT, "x", messages=[USER, *messages])["prompt_eval_count"]

    begun = {"role": "assistant", "content": "b"}
    assert count(begun) == len(
        tokens_of(server, messages=[USER, begun], continue_final_message=True)
    )
    assert count({"role": "assistant", "content": "", "images": None}) == count()


@pytest.mark.parametrize("limit", [-1, 2], ids=["ended", "cut"])
def test_a_context_goes_on_as_a_chat_would(server, limit):
    system = {"role": "system", "content": "s"}
    first = ask(server, GENERATE, "~~~", prompt="a", system="s", options={"num_predict": limit})
    opening = tokens_of(server, messages=[system, USER])
    assert first["context"][: first["prompt_eval_count"]] == opening
    assert len(first["context"]) == len(opening) + first["eval_count"]
    # The test's template opens no turn for the answer, so the context is given one.
    earlier = [system, USER, {"role": "assistant", "content": first["response"]}]
    context = tokens_of(server, messages=earlier)[: None if limit < 0 else -1]
    second = ask(server, GENERATE, "x", prompt="b", system="t", context=context)
    turn = [system | {"content": "t"}, USER | {"content": "b"}]
    whole = tokens_of(server, messages=[*earlier, *turn])
    assert second["context"][: second["prompt_eval_count"]] == whole


def test_a_chat_loses_its_oldest_turns_unless_it_forbids_it(server):
    system = {"role": "system", "content": "s"}
    turn = [{"role": role, "content": "~" * 60} for role in ("user", "assistant")]
    messages = [system, *turn * 6, USER]
    refusal = server.post(CHAT, messages=messages, truncate=False)
    assert (refusal.status, "prompt is too long" in refusal.json["error"]) == (400, True)
    answer = ask(server, CHAT, "x", messages=messages)
    lengths = [len(tokens_of(server, messages=[system, *turn * n, USER])) for n in range(6)]
    assert answer["prompt_eval_count"] == max(n for n in lengths if n <= MAX_LEN * 3 // 4)
    assert answer["dropped_messages"] == 2 * (6 - lengths.index(answer["prompt_eval_count"]))
    server.wait_for_log(f"Left out a chat's {answer['dropped_messages']} oldest messages")
    assert "dropped_messages" not in ask(server, CHAT, "x", messages=[*turn, USER])
    for path, body in (
        (CHAT, {"messages": [*turn, USER | {"content": "~" * 600}]}),  # no message is ever cut
        (GENERATE, {"prompt": "~" * 600, "raw": True}),
    ):
        assert "prompt is too long" in server.post(path, **body).json["error"]
    long = {"prompt": "~" * 600, "raw": True, "options": {"num_predict": 12}}
    assert ask(server, GENERATE, "x", **long, truncate=True)["prompt_eval_count"] == MAX_LEN - 12
    long["options"]["num_predict"] = 100_000
    assert ask(server, GENERATE, "x", **long, truncate=True)["prompt_eval_count"] == MAX_LEN * 3 / 4


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, {"options": {"mirostat": 2, "topk": 1}}, "options.mirostat, options.topk are not"),
        (CHAT, {"options": {"repeat_penalty": 1.1, "repeat_last_n": -2}}, "repeat_last_n must be"),
        (CHAT, {"options": {"top_k": 1.5}}, "options.top_k"),
        (CHAT, {"options": {"stop": 1}}, "stop must be a list"),
        (CHAT, {"options": []}, "options"),
        (CHAT, {"temperature": 0}, "give it in options"),
        (CHAT, {"format": "yaml"}, 'format must be "json"'),
        (CHAT, {"think": "hard"}, "think must be"),
        (CHAT, {"keep_alive": "1 day"}, "keep_alive must be"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [USER | {"content": [1]}]}, "messages[0].content"),
        (CHAT, {"messages": [USER | {"audio": "a"}]}, "messages[0].audio"),
        (CHAT, {"messages": [USER | {"images": "a"}]}, "messages[0].images"),
        (CHAT, {"messages": [USER | {"images": ["AAAA"]}]}, "takes no images"),
        (CHAT, {"messages": [USER | {"tool_calls": [{}]}]}, "tool_calls[0].function"),
        (GENERATE, {"template": "{{ .System }}"}, "Go templates"),
        (GENERATE, {"raw": True, "system": "s"}, "raw cannot be combined with system"),
        (GENERATE, {"context": [5], "images": ["AAAA"]}, "context cannot be combined with images"),
        (GENERATE, {"context": [10**9]}, "token id 1000000000"),
        (GENERATE, {"suffix": "b"}, "no fill-in-the-middle"),
        ("/api/embed", {"model": "tiny", "input": "a"}, "does not make embeddings"),
        ("/api/show", {}, "model is required"),
    ],
)
def test_a_refusal_names_its_cause(server, path, body, words):
    usual = {CHAT: {"messages": [USER]}, GENERATE: {"prompt": "a"}}.get(path, {})
    reply = server.post(path, **usual | body)
    assert (reply.status, words in reply.json["error"]) == (400, True), reply.text


@pytest.mark.parametrize(
    ("route", "body", "headers", "status", "words"),
    [
        ("POST /api/chat", {"model": "other"}, {}, 404, "'other' was not found; this server has"),
        ("POST /api/chat", {"model": "tiny:1b"}, {}, 404, "not found"),
        ("POST /api/chat", b"{", {}, 400, "not valid JSON"),
        ("POST /api/chat", None, {"Content-Length": str(2**25)}, 413, "larger than the limit"),
        ("GET /api/tags", None, {"Authorization": ""}, 401, "API key"),
        ("GET /api/chat", None, {}, 405, "no route GET /api/chat"),
        ("POST /api/pull", {"model": "org/other"}, {}, 403, "--"),
        ("POST /api/create", {"model": "a"}, {}, 501, "creates no models"),
        ("POST /api/blobs/sha256:0", b"GGUF", {}, 501, "creates no models"),
        ("POST /api/copy", {}, {}, 501, "--served-model-name"),
        ("POST /api/push", {}, {}, 501, "uploads no models"),
        ("DELETE /api/delete", {"model": "tiny"}, {}, 501, "stoker rm"),
    ],
)
def test_every_error_is_one_string(server, route, body, headers, status, words):
    reply = server.request(*route.split(), body, headers)
    (message,) = reply.json.values()
    assert (reply.status, words in message, reply.json) == (status, True, {"error": message})


def test_models_are_listed_and_shown_under_a_tag(server):
    (listed,), (loaded,) = (server.get(f"/api/{each}").json["models"] for each in ("tags", "ps"))
    assert listed["name"] == listed["model"] == loaded["name"] == "tiny:latest"
    assert (len(listed["digest"]), listed["details"]["family"]) == (64, "llama")
    assert listed["size"] > 0 and loaded["size"] > loaded["size_vram"] == 0
    assert datetime.fromisoformat(loaded["expires_at"]).year > datetime.now().year + 100
    shown = server.post("/api/show", model="", name="TINY:latest", system="", options=None).json
    assert shown["model_info"]["llama.context_length"] == loaded["context_length"] == MAX_LEN
    assert shown["capabilities"] == ["completion", "thinking"]  # the template hides a tool's schema
    assert shown["details"] == listed["details"]


def test_what_clients_do_before_they_chat(server):
    for path in ("/", "/api/version", "/api/tags"):
        assert server.request("HEAD", path).status == server.get(path).status == 200
    version = server.get("/api/version").json
    assert version == {"version": "0.24.0", "stoker": server.get("/version").json["version"]}
    assert server.post("/api/pull", model="tiny:latest", stream=False).json == {"status": "success"}
    assert server.post(GENERATE, model="tiny").json["done_reason"] == "load"
    assert server.post(CHAT, model="tiny", keep_alive=0).json["done_reason"] == "unload"
    assert len(server.get("/api/ps").json["models"]) == 1  # it was named at the start
