"""Scores from the library, over HTTP and over gRPC, for the tokens that a worker makes."""

import itertools
import json
import shutil

import grpc
import pytest
import tokenizers
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from support.events import Publisher, batch, stored
from support.routing import COMPLETIONS, Router, Worker, fresh_tokens, warm
from support.server import PATIENCE, wait_until

from stoker import KVIndexer, RequestError

TEMPLATE = (
    "{{ tools | tojson }}{{ documents | tojson }}{{ mood }}{% for m in messages %}<|im_start|>"
    "{{ m.role }} {{ m.name }}\n{% for c in m.tool_calls or [] %}{{ c.function.arguments.city }}"
    "{% endfor %}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
USER = {"role": "user", "content": "Hi"}
REQUESTS = {
    "text": {"prompt": "A text, with <|im_end|> and naïve 🙂"},
    "chat": {"messages": [USER | {"name": "ann"}]},
    "parts": {"messages": [USER | {"content": [{"type": "text", "text": t} for t in "ab"]}]},
    "tools": {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [
            USER,
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "Cold"},
        ],
    },
    "options": {
        "messages": [USER],
        "documents": [{"text": "A page"}],
        "chat_template_kwargs": {"mood": "glad"},
        "add_generation_prompt": False,
    },
    "continued": {"messages": [USER], "continue_final_message": True},
}

_hashes = itertools.count(1)


def each_token_a_block(tokens):
    return stored([next(_hashes) for _ in tokens], tokens)


@pytest.fixture(scope="module")
def checkpoint(tiny_llama, tmp_path_factory):
    """With a BOS token, and a template that shows all that it is given."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("scoring") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def scorer(checkpoint):
    """A router with no workers."""
    flags = "--model", f"m={checkpoint}", "--kv-events-listen", "tcp://127.0.0.1:0"
    with Router([], *flags, "--grpc-port", 0, "--api-key", "key", "--tier-weight", "cpu=0.5") as it:
        it.api_key = "key"
        it.endpoint = it.wait_for_log(r"KV events at (\S+)")[1]
        yield it


@pytest.fixture(scope="module")
def worker(checkpoint, scorer):
    config = {"endpoint": scorer.endpoint, "topic": "kv@real@other"}
    with Worker(checkpoint, "--kv-events-config", json.dumps(config)) as running:
        yield running


@pytest.fixture(scope="module")
def hold(scorer):
    """Announces events as a pod, and waits until they are read."""

    def publish(pod, *events):
        publisher.publish(*events, topic=f"kv@{pod}@m")
        marker = each_token_a_block(fresh_tokens(8))
        publisher.publish(marker, topic="kv@marker@m")
        scores = {"prompt": marker["token_ids"], "pod_identifiers": ["marker"]}
        wait_until(lambda: scorer.post("/score_completions", **scores).json == {"marker": 8})

    with Publisher(connect=scorer.endpoint) as publisher:
        publisher.wait_for_subscriber()
        yield publish


@pytest.fixture(scope="module")
def get_pod_scores(scorer):
    """A client of llm-d's indexer.proto."""
    field = descriptor_pb2.FieldDescriptorProto
    text, many = {"type": field.TYPE_STRING}, {"label": field.LABEL_REPEATED}
    messages = {
        "Request": [("prompt", text), ("model_name", text), ("pod_identifiers", text | many)],
        "Score": [("pod", text), ("score", {"type": field.TYPE_DOUBLE})],
        "Response": [("scores", {"type": field.TYPE_MESSAGE, "type_name": "Score"} | many)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="client.proto", syntax="proto3")
    for name, fields in messages.items():
        listed = [field(name=key, number=n, **kind) for n, (key, kind) in enumerate(fields, 1)]
        file.message_type.add(name=name, field=listed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    request, _, response = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages
    )

    def call(key="key", payload=None, **fields):
        reply = channel.unary_unary("/indexer.v1.IndexerService/GetPodScores")(
            payload or request(**fields).SerializeToString(),
            metadata=[("authorization", f"Bearer {key}")],
            timeout=PATIENCE,
        )
        return {item.pod: item.score for item in response.FromString(reply).scores}

    address = scorer.wait_for_log(r"gRPC at (\S+)")[1]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield call


@pytest.mark.parametrize("name", REQUESTS)
def test_the_scored_tokens_are_the_workers(checkpoint, worker, scorer, hold, name):
    body = REQUESTS[name]
    tokens = worker.post("/tokenize", **body).json["tokens"]
    assert (tokens[0] == 0) == ("prompt" in body)
    event, expected = each_token_a_block([*tokens, 5]), {name: len(tokens)}

    indexer = KVIndexer(tokenizers={"m": checkpoint})
    indexer.add_events(name, "m", batch(event))
    render_request = None if "prompt" in body else body
    assert indexer.get_pod_scores(render_request, body.get("prompt", "x"), "m", []) == expected

    hold(name, event)
    if render_request is None:
        reply = scorer.post("/score_completions", **body, model="m", pod_identifiers=[name])
        assert reply.json == expected
    else:
        reply = scorer.post("/score_chat_completions", **body, model="m", pod_identifiers=[name])
        assert reply.json["podScores"] == expected
        text = worker.post("/detokenize", tokens=tokens).json["prompt"]
        # The text is transformers', which leaves out tools that the template ignores.
        assert (reply.json["templated_messages"] == text) == ("tools" not in body)


def test_grpc(worker, hold, get_pod_scores):
    prompt = "What gRPC asks about"
    tokens = worker.post("/tokenize", prompt=prompt).json["tokens"]
    hold("a", each_token_a_block(tokens))
    hold("b", each_token_a_block(tokens[:3]) | {"medium": "CPU"})
    asked = {"prompt": prompt, "model_name": "m"}
    assert get_pod_scores(**asked).items() >= {"a": len(tokens), "b": 1.5}.items()
    assert get_pod_scores(**asked, pod_identifiers=["b", "z"]) == {"b": 1.5}


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"prompt": "Hi", "key": "wrong"}, "UNAUTHENTICATED"),
        ({"prompt": ""}, "INVALID_ARGUMENT"),
        ({"payload": b"\xff\xff"}, "INVALID_ARGUMENT"),
        ({"prompt": "Hi", "model_name": "none"}, "NOT_FOUND"),
    ],
)
def test_grpc_errors(get_pod_scores, fields, code):
    with pytest.raises(grpc.RpcError) as raised:
        get_pod_scores(**fields)
    assert raised.value.code().name == code


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/score_completions", b"{", 400),
        ("/score_completions", {"prompt": ""}, 400),
        ("/score_completions", {"prompt": [-1]}, 400),
        ("/score_completions", {"prompt": "Hi", "model": "none"}, 404),
        ("/score_chat_completions", {"messages": []}, 400),
        ("/score_chat_completions", {"messages": [USER], "chat_template": "x"}, 400),
        (COMPLETIONS, {"prompt": "Hi"}, 503),
    ],
)
def test_http_errors(scorer, path, body, status):
    reply = scorer.request("POST", path, body)
    assert (reply.status, bool(reply.error["message"])) == (status, True)


def test_methods_and_keys(scorer):
    assert scorer.get("/health").status == 200
    for path in ("/score_completions", "/score_chat_completions"):
        assert scorer.get(path).status == 405
        assert scorer.request("POST", path, {}, {"Authorization": "Bearer wrong"}).status == 401


def test_a_worker_can_publish_to_the_listener(worker, scorer):
    def count_after_a_request():
        worker.complete(prompt=fresh_tokens(100), max_tokens=1)
        return scorer.total("index_entries")

    before = scorer.total("index_entries")
    assert wait_until(lambda: count_after_a_request() > before)


def test_a_router_scores_its_workers(router, workers, block_size):
    prompt = fresh_tokens(3 * block_size - 1)
    warm(workers[1], router, prompt)
    assert router.post("/score_completions", prompt=prompt).json == {workers[1].url: 2}
    assert router.post("/score_completions", prompt=prompt[: block_size - 1]).json is None
    assert router.post("/score_completions", prompt=prompt, cache_salt="x").json == {}


def test_the_library_takes_a_template_and_explains_bad_input(checkpoint):
    indexer = KVIndexer(tokenizers={"m": checkpoint})
    indexer.add_events("a", "m", batch(each_token_a_block([1, 2])))
    render_request = {"messages": [USER], "chat_template": "<|im_start|><|im_end|>", "tools": None}
    assert indexer.get_pod_scores(render_request, "", "m", None) == {"a": 2}
    for arguments, param in (
        ((None, None, "m"), "prompt"),
        (({}, "", "m"), "messages"),
        (([USER], "", "m"), "render_request"),
        ((None, "Hi", "m", "a"), "pod_identifiers"),
        (({"messages": [USER], "chat_template": "{%"}, "", "m"), "chat_template"),
    ):
        with pytest.raises(RequestError) as raised:
            indexer.get_pod_scores(*arguments)
        assert raised.value.param == param
