"""The picker as a server: its messages, health, key and shutdown, and other kinds of worker."""

import asyncio
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
import yaml
from envoy.service.ext_proc.v3 import external_processor_pb2 as ext_proc
from google.protobuf import json_format
from support.embedders import save_pooled_model
from support.gateway import Exchange, PickingRouter, endpoint_of
from support.repositories import ECHO, write_python, x_to_y
from support.routing import COMPLETIONS
from support.server import PATIENCE, Server, error_line, run_stoker, wait_until

from stoker.protocol.errors import OverloadedError
from stoker.router.gateway import exchange as exchanges
from stoker.router.gateway import protos
from stoker.server.middleware.uploads import FREE_BYTES

HELLO = {"prompt": "Hello", "max_tokens": 1}
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"  # a HealthCheckResponse


def health_request(service):
    return b"\x0a" + bytes([len(service)]) + service.encode()


def health(router, service):
    check = router.channel.unary_unary("/grpc.health.v1.Health/Check")
    return check(health_request(service), timeout=PATIENCE)


def test_every_field_is_as_envoy_defines_it():
    def compare(own, envoys):
        for field in own.fields:
            other = envoys.fields_by_name[field.name]
            kind = other.TYPE_INT32 if other.type == other.TYPE_ENUM else other.type
            assert (field.number, field.type) == (other.number, kind), field.full_name
            assert field.is_repeated == other.is_repeated, field.full_name
            if field.message_type and not field.message_type.full_name.startswith("google."):
                compare(field.message_type, other.message_type)

    compare(protos.ProcessingRequest.DESCRIPTOR, ext_proc.ProcessingRequest.DESCRIPTOR)
    compare(protos.ProcessingResponse.DESCRIPTOR, ext_proc.ProcessingResponse.DESCRIPTOR)
    modes = ext_proc.ProtocolConfiguration.DESCRIPTOR.fields_by_name["request_body_mode"].enum_type
    assert all(modes.values_by_name[mode.name].number == mode for mode in protos.BodyMode)


def test_the_documented_configuration_fits_envoys_schema():
    from envoy.config.bootstrap.v3.bootstrap_pb2 import Bootstrap

    for module in (
        "filters.http.ext_proc.v3.ext_proc",
        "filters.http.router.v3.router",
        "filters.network.http_connection_manager.v3.http_connection_manager",
        "load_balancing_policies.override_host.v3.override_host",
        "load_balancing_policies.round_robin.v3.round_robin",
        "upstreams.http.v3.http_protocol_options",
    ):
        __import__(f"envoy.extensions.{module}_pb2")
    page = (Path(__file__).parents[3] / "docs/guides/gateway.md").read_text()
    (text,) = re.findall(r"```yaml\n(static_resources:.*?)```", page, re.DOTALL)
    clusters = json_format.ParseDict(yaml.safe_load(text), Bootstrap()).static_resources.clusters
    assert [cluster.name for cluster in clusters] == ["workers", "picker"]


def test_bodies_in_waiting_share_a_limit():
    async def run():
        held = exchanges.BodyBudget(100)
        first, second = (exchanges.Exchange(None, held, None) for _ in range(2))
        piece = protos.ProcessingRequest(request_body={"body": bytes(FREE_BYTES + 60)})
        await first.handle(piece)
        with pytest.raises(OverloadedError):
            await second.handle(piece)
        small = protos.ProcessingRequest(request_body={"body": bytes(FREE_BYTES)})
        await exchanges.Exchange(None, held, None).handle(small)
        await first.close()
        await second.handle(piece)

    asyncio.run(run())


def test_a_malformed_message_ends_only_its_stream(router):
    process = router.channel.stream_stream(f"/{protos.SERVICE}/Process")
    with pytest.raises(grpc.RpcError) as caught:
        list(process(iter([b"\xff"]), timeout=PATIENCE))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    (reply,) = process(iter([b""]), timeout=PATIENCE)
    assert ext_proc.ProcessingResponse.FromString(reply).immediate_response.status.code == 400


def test_readiness_follows_the_workers(router, workers):
    watch = router.channel.unary_stream("/grpc.health.v1.Health/Watch")
    changes = watch(health_request("readiness"), timeout=PATIENCE)
    assert next(changes) == health(router, protos.SERVICE) == health(router, "") == SERVING
    with workers[0].switched("unwell"), workers[1].switched("unwell"):
        assert next(changes) == health(router, protos.SERVICE) == NOT_SERVING
        assert health(router, "liveness") == SERVING
        with Exchange(router) as exchange:
            assert exchange.request(COMPLETIONS, HELLO).refusal[0] == 503
    assert next(changes) == SERVING
    changes.cancel()
    with pytest.raises(grpc.RpcError) as caught:
        health(router, "other")
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_named_worker_a_key_a_limit_and_a_shutdown(workers):
    flags = "--api-key", "secret", "--max-concurrent-requests", 1
    with PickingRouter([f"localhost:{each.port}" for each in workers], *flags) as router:
        assert health(router, "readiness") == SERVING
        with Exchange(router, key="wrong") as exchange, pytest.raises(grpc.RpcError) as caught:
            exchange.request(COMPLETIONS, HELLO)
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED

        with Exchange(router, key="secret") as exchange:
            (endpoint,) = exchange.request(COMPLETIONS, HELLO).endpoints
            assert endpoint in map(endpoint_of, workers)
            with Exchange(router, key="secret") as another:
                assert another.request(COMPLETIONS, HELLO).refusal[0] == 429
            router.process.terminate()
            wait_until(lambda: health(router, "readiness") == NOT_SERVING)
            assert exchange.forward().status == 200
            exchange.finish()
        assert router.process.wait(PATIENCE) == 0
        assert "Traceback" not in router.log and "secret" not in router.log


def test_a_port_in_use_names_the_flag(workers):
    flags = "--port", 0, "--worker", workers[0].url
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_stoker("route", *flags, "--ext-proc-port", taken.getsockname()[1])
    assert "--ext-proc-port" in error_line(result)


def test_embeddings_and_tensors_go_to_the_least_busy_holder(workers, tmp_path):
    repository, embedder = tmp_path / "repository", save_pooled_model(tmp_path / "embedder")
    write_python(repository, "echo", x_to_y(), ECHO)
    flags = embedder, "--model-repository", repository, "--served-model-name", "embed"
    tensor = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}]}
    with ExitStack() as stack:
        holders = [stack.enter_context(Server(*flags, wait=False)) for _ in range(2)]
        router = stack.enter_context(PickingRouter([*holders, workers[0]]))
        for holder in holders:
            router.wait_for(holder, healthy=True, models=["embed", "echo"])
        for path, body in (
            ("/v1/embeddings", {"input": "Hello"}),
            ("/v2/models/echo/versions/1/infer", tensor),
        ):
            with Exchange(router) as busy:
                (idle,) = {*map(endpoint_of, holders)} - {*busy.request(path, body).endpoints}
                assert sum(router.in_flight()) == 1
                for _ in range(2):
                    with Exchange(router) as exchange:
                        assert exchange.request(path, body).endpoints == [idle]
                        assert exchange.forward().status == 200
            router.wait_until_idle()
