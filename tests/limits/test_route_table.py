"""With a key set, every route and gRPC method but health and metrics needs it."""

import re

import grpc
import pytest
from support.full_fleet import ADMIN_KEY, KEY, grpc_address
from support.server import PATIENCE

OPEN_PATHS = {"/health", "/metrics", "/v2/health/live", "/v2/health/ready"}
KSERVE = "/inference.GRPCInferenceService"
WRONG_KEYS = [{"Authorization": ""}, {"Authorization": "Bearer wrong", "x-api-key": "wrong"}]


def status(server, method, path, headers):
    """Without reading the body, which may be an endless stream."""
    connection = server.send(method, path, None, headers)
    try:
        return connection.getresponse().status
    finally:
        connection.close()


def call(channel, method, key):
    metadata = [("authorization", f"Bearer {key}")] if key else []
    answers = channel.stream_stream(method)(iter([b""]), PATIENCE, metadata)
    try:
        list(answers)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_the_table_holds_routes_of_every_kind(fleet, server, routes):
    own = "/stoker/v1/generate" if server is fleet.worker else "/admin/workers"
    paths = {path for _, path in routes}
    assert {"/", "/openapi.json", "/v1/messages", "/v2/rerank", own} <= paths
    assert {"/v2/models/echo/infer", "/v2/models/echo/versions/1/infer"} <= paths


@pytest.mark.parametrize("headers", WRONG_KEYS)
def test_only_health_and_metrics_are_open(server, routes, headers):
    lookalikes = [("GET", path) for path in ("/health/x", "//v1/models", "/health/../v1/models")]
    statuses = {route: status(server, *route, headers) for route in routes + lookalikes}
    assert {path for (_, path), got in statuses.items() if got != 401} == OPEN_PATHS


def test_the_key_opens_every_route_but_the_admins(server, routes):
    for method, path in routes:
        is_admins = path.startswith("/admin/")
        assert (status(server, method, path, {}) == 401) == is_admins, path
        as_admin = status(server, method, path, {"Authorization": f"Bearer {ADMIN_KEY}"})
        assert (as_admin != 401) == (is_admins or path in OPEN_PATHS), path


def test_only_grpc_health_is_open(fleet, server):
    methods = set(re.findall(r"^method (\S+)$", server.log, re.MULTILINE))
    assert f"{KSERVE}/ModelStreamInfer" in methods
    assert ("/indexer.v1.IndexerService/GetPodScores" in methods) == (server is fleet.router)
    refused = grpc.StatusCode.UNAUTHENTICATED
    with grpc.insecure_channel(grpc_address(server)) as channel:
        for key in (None, "wrong"):
            opened = {method for method in methods if call(channel, method, key) != refused}
            assert opened == {f"{KSERVE}/ServerLive", f"{KSERVE}/ServerReady"}
        codes = {call(channel, method, KEY) for method in methods}
        assert not codes & {refused, grpc.StatusCode.UNIMPLEMENTED}
