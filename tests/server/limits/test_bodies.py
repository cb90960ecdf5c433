"""Each limit on a request, on every route of a worker and of a router that it applies to."""

import gzip
import json
import re

import grpc
import pytest
from support.access import FLEET_KEY, bearer
from support.full_fleet import ADMIN_KEY, KEY
from support.server import PATIENCE, Server

from stoker.protocol.packets import PREFIX
from stoker.tensor.kserve.protos import service_pb

MIB = 2**20
PACKETS = "/stoker/v1/infer"
INFER = "/v2/models/echo/infer"
CLOSED = re.compile(r"_lora_adapter$|^/api/(create|copy|push|delete|blobs)")  # they read no body
USER = [{"role": "user", "content": "a"}]
VALID = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": USER, "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 16},
    "/v1/messages": {"messages": USER, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": USER},
    "/tokenize": {"messages": USER},
}
TEXT, CHAT, RESPONSES, MESSAGES, *_ = VALID
BIG = {"type": "object", "description": "a" * 2**18}
BIG_FORMAT = {"type": "json_schema", "schema": BIG}
BIG_TOOL = {"name": "f", "parameters": BIG, "strict": True}


def nested(depth):
    return "[" * depth + "1" + "]" * depth


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*USER, {"role": "assistant", "tool_calls": [call]}]}


def with_bodies(routes):
    for method, path in routes:
        has_body = method not in ("GET", "HEAD") and not path.startswith("/v1/responses/")
        is_closed = CLOSED.search(path)
        if has_body and not is_closed and path != PACKETS:
            key = ADMIN_KEY if path.startswith("/admin/") else KEY
            yield method, path, {"Authorization": f"Bearer {key}"}


def test_every_route_refuses_a_large_body_unread(server, routes):
    for method, path, headers in with_bodies(routes):
        limit = 64 * MIB if path.endswith("/infer") else 16 * MIB
        limit *= 2 if path == "/stoker/v1/generate" else 1
        reply = server.request(method, path, None, headers | {"Content-Length": str(limit + 1)})
        assert reply.status == 413, path


def test_only_a_router_gets_the_larger_limits_of_a_relayed_request(fleet, tiny_llama):
    def status(server, headers=None):
        body = {"model": "tiny", "prompt": "a", "user": [{}] * 2**18}
        headers = {"x-stoker-relayed": "1"} | (headers or {})
        return server.request("POST", "/tokenize", body, headers).status

    assert (status(fleet.worker), status(fleet.router)) == (200, 413)
    flags = "--served-model-name", "tiny", "--kv-cache-tokens", 2048, "--fleet-key", FLEET_KEY
    with Server(tiny_llama, *flags) as keyed:
        assert (status(keyed, bearer(FLEET_KEY)), status(keyed)) == (200, 413)


def test_a_large_packet_is_refused_by_its_prefix(fleet):
    assert fleet.worker.request("POST", PACKETS, PREFIX.pack(16, 2**30 + 1)).status == 413


def test_every_route_refuses_deep_json(server, routes):
    body = f'{{"metadata": {nested(100_000)}}}'.encode()
    for method, path, headers in with_bodies(routes):
        reply = server.request(method, path, body, headers)
        assert (reply.status, "JSON" in reply.text) == (400, True), (path, reply.text)


@pytest.mark.parametrize("path", VALID)
def test_too_many_objects_get_413_and_a_large_body_is_otherwise_like_a_small_one(server, path):
    body = {"model": "tiny", **VALID[path]}
    reply = server.post(path, **body, user=[{}] * 2**18)
    assert (reply.status, "262144 objects and arrays" in reply.text) == (413, True)
    assert server.post(path, **body, user="a" * MIB).status == 200
    small, large = (server.post(path, **body | {"model": 1}, user="a" * n) for n in (1, MIB))
    assert (large.status, large.text) == (400, small.text)


@pytest.mark.parametrize(
    ("path", "fields", "unit"),
    [
        (TEXT, {"model": "tiny", "prompt": ["FILL"], "max_tokens": 1}, "111,"),
        (TEXT, {"model": "tiny", "prompt": "FILL", "max_tokens": 1}, "你 "),
        ("/v1/embeddings", {"model": "embedder", "input": "FILL"}, "你好 "),
    ],
    ids=["ids", "text", "embeddings"],
)
def test_the_largest_body_that_a_worker_takes_passes_the_router(fleet, path, fields, unit):
    frame = json.dumps(fields | {"truncate_prompt_tokens": 20}, separators=(",", ":"))
    frame = frame.replace('["FILL"]', "[FILL1]")
    count = (16 * MIB - len(frame) + len("FILL")) // len(unit.encode())
    body = frame.replace("FILL", unit * count).encode().ljust(16 * MIB)
    for server in fleet:
        reply = server.request("POST", path, body)
        assert reply.status == 200, reply.text
        assert reply.json["usage"]["prompt_tokens"] == 20


def test_a_large_batch_is_routed_by_what_is_cached(fleet):
    body = {"model": "tiny", "prompt": [[7] * 500] * 600, "max_tokens": 1}
    assert fleet.router.post(TEXT, **body | {"prompt": [7] * 500}).status == 200
    reply = fleet.router.post(TEXT, **body)
    assert reply.status == 200, reply.text
    assert int(reply.headers["x-stoker-matched-tokens"]) >= 480


def test_json_may_nest_200_levels(server):
    def post(depth):
        body = f'{{"prompt": "a", "metadata": {nested(depth - 1)}}}'
        return server.request("POST", "/tokenize", body[:-1] + ', "model": "tiny"}')

    assert post(200).status == 200
    assert "deeper than 200 levels" in post(201).error["message"]


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        (TEXT, {"n": 129}, "from 1 to 128"),
        (CHAT, {"n": 129}, "from 1 to 128"),
        (TEXT, {"stop": ["a"] * 65}, "the limit is 64"),
        (CHAT, {"stop": "a" * 1025}, "1 to 1024 characters"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "the limit is 64"),
        (TEXT, {"structured_outputs": {"regex": "a" * 2**18}}, "the limit is 262144"),
        (CHAT, {"response_format": BIG_FORMAT}, "the limit is 262144"),
        (RESPONSES, {"text": {"format": BIG_FORMAT}}, "the limit is 262144"),
        (MESSAGES, {"output_config": {"format": BIG_FORMAT}}, "the limit is 262144"),
        (CHAT, {"tools": [{"function": BIG_TOOL}], "tool_choice": "required"}, "262144"),
        (CHAT, {"tools": [{"function": BIG_TOOL}] * 9}, "the limit is 2097152"),
        (CHAT, {"tools": [{"function": {"name": "f"}}] * 513}, "1 to 512 tools"),
        (CHAT, {"structured_outputs": {"json": f'{{"const": {nested(200)}}}'}}, "200 levels"),
        (CHAT, calling(nested(201)), "200 levels"),
    ],
)
def test_a_field_past_its_limit_gets_400(server, path, change, words):
    reply = server.post(path, model="tiny", **VALID[path] | change)
    assert (reply.status, words in reply.text) == (400, True), reply.text


def test_a_client_cannot_supply_a_template(fleet, server):
    valid = {path: body for path, body in VALID.items() if path != TEXT}
    if server is fleet.router:
        valid["/score_chat_completions"] = {"messages": USER}
    template = {"chat_template": "{{ 1 }}"}
    for path, body in valid.items():
        assert server.post(path, model="tiny", **body).status == 200, path
        for change in (template, {"chat_template_kwargs": template}):
            reply = server.post(path, model="tiny", **body, **change)
            assert (reply.status, "chat_template" in reply.text) == (400, True), path


def test_a_tensor_request_is_measured_after_decompression(server):
    body = gzip.compress(bytes(64 * MIB + 1), 1)
    assert len(body) < MIB
    assert server.request("POST", INFER, body, {"Content-Encoding": "gzip"}).status == 413


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([{"name": "x", "datatype": "BYTES", "shape": [MIB + 1]}], "BYTES elements"),
        ([{"name": "x", "datatype": "FP32", "shape": [0]}] * 4097, "4097 tensors"),
    ],
)
def test_too_many_tensors_or_strings_are_refused_over_both_protocols(server, inputs, words):
    reply = server.request("POST", INFER, json.dumps({"inputs": inputs}))
    assert (reply.status, words in reply.text) == (413, True)
    assert words in too_large(server, service_pb.ModelInferRequest(inputs=inputs))


def test_a_large_json_tensor_is_read_alike_unless_it_has_too_many_arrays(fleet):
    def post(data):
        tensor = '{"name": "x", "datatype": "FP32", "shape": [2], "data": ' + data + "}"
        return fleet.worker.request("POST", INFER, f'\ufeff{{"inputs": [{tensor}]}}'.encode())

    assert post(f"[NaN,{' ' * 5 * MIB}2]").text == post("[NaN, 2]").text
    reply = post(f"[{'[],' * 4 * MIB}[]]")
    assert (reply.status, "4194304 objects and arrays" in reply.text) == (413, True)


def test_a_compressed_grpc_message_is_measured_after_decompression(fleet):
    message = service_pb.ModelInferRequest(id="a" * 64 * MIB)
    assert str(64 * MIB) in too_large(fleet.worker, message)


def too_large(server, message):
    with grpc.insecure_channel(server.grpc_address, compression=grpc.Compression.Gzip) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError) as caught:
            infer(message.SerializeToString(), PATIENCE, [("authorization", f"Bearer {KEY}")])
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return caught.value.details()


def test_a_slow_grammar_gets_400_and_the_next_is_served(fleet):
    def ask(regex):
        return fleet.router.post(
            TEXT, model="tiny", prompt="a", structured_outputs={"regex": regex}
        )

    reply = ask("a?" * 100_000)
    assert (reply.status, reply.error["param"]) == (400, "structured_outputs")
    assert "longer than the limit of 2 s" in reply.error["message"]
    assert ask("yes").json["choices"][0]["text"] == "yes"
