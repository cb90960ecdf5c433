"""With a key set, every route and gRPC method but health and metrics needs it."""

import re

import grpc
import pytest
from support.full_fleet import ADMIN_KEY, KEY
from support.server import PATIENCE

OPEN_PATHS = {"/health", "/metrics", "/v2/health/live", "/v2/health/ready"}
KSERVE = "/inference.GRPCInferenceService"
REFUSED = grpc.StatusCode.UNAUTHENTICATED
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
        next(answers, None)  # a health watch never ends
    except grpc.RpcError as error:
        return error.code()
    answers.cancel()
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
    addresses = [server.grpc_address]
    if server is fleet.router:
        assert {"GetPodScores", "Process"} <= {method.split("/")[-1] for method in methods}
        addresses.append(server.wait_for_log(r"Picking endpoints at ([\d.:]+)")[1])
    served, opened = set(), set()
    for address in addresses:
        with grpc.insecure_channel(address) as channel:
            for method in methods:
                if (code := call(channel, method, KEY)) == grpc.StatusCode.UNIMPLEMENTED:
                    continue  # it is on the other port
                assert code != REFUSED, method
                served.add(method)
                if {call(channel, method, key) for key in (None, "wrong")} != {REFUSED}:
                    opened.add(method)
    assert served == methods
    health = {method for method in methods if method.startswith("/grpc.health.v1.Health/")}
    assert opened == health | {f"{KSERVE}/ServerLive", f"{KSERVE}/ServerReady"}
