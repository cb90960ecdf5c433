"""A gateway's side of ext_proc, on the stubs that are generated from Envoy's own definitions."""

import json
import queue

import grpc
from envoy.service.ext_proc.v3 import external_processor_pb2 as ext_proc
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub

from support.routing import Router
from support.server import PATIENCE, Endpoint

DESTINATION = "x-gateway-destination-endpoint"
DUPLEX = "FULL_DUPLEX_STREAMED"


class PickingRouter(Router):
    def __init__(self, workers, *flags):
        super().__init__(workers, "--ext-proc-port", 0, *flags)

    def __enter__(self):
        super().__enter__()
        self.channel = grpc.insecure_channel(self.wait_for_log(r"Picking endpoints at (\S+)")[1])
        return self

    def __exit__(self, *_):
        if hasattr(self, "channel"):
            self.channel.close()
        super().__exit__()

    def in_flight(self):
        return [worker["requests_in_flight"] for worker in self.workers().values()]


def endpoint_of(worker):
    return f"127.0.0.1:{worker.port}"


class Exchange:
    """One HTTP request at a gateway. Leaving its context breaks the stream."""

    def __init__(self, router, mode=DUPLEX, response_mode=DUPLEX, key=None):
        """With no `mode`, it is a gateway in full duplex that does not say so."""
        self._mode, self._response_mode = mode or DUPLEX, response_mode
        self._first = {"request_body_mode": mode, "response_body_mode": response_mode}
        self._first = {"protocol_config": self._first} if mode else {}
        self._outbox = queue.SimpleQueue()
        self._replies = ExternalProcessorStub(router.channel).Process(
            iter(self._outbox.get, None),
            metadata=[("authorization", f"Bearer {key}")] if key else [],
            timeout=PATIENCE,
        )
        self.headers = {}  # as the worker would get them, like the body
        self.body = b""
        self.endpoints = self.refusal = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.cancel()
        self._outbox.put(None)

    def send(self, metadata=None, **parts):
        message = ext_proc.ProcessingRequest(**parts, **self._first)
        for namespace, values in (metadata or {}).items():
            message.metadata_context.filter_metadata[namespace].update(values)
        self._outbox.put(message)
        self._first = {}

    def finish(self):
        self._outbox.put(None)
        assert list(self._replies) == []

    def request(self, path, body=None, *, subset=None, headers=None, piece=2**14, trailers=False):
        data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
        self.headers = {":method": "GET" if body is None else "POST", ":path": path}
        self.headers |= headers or {}
        hint = {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": subset}}
        self.send(
            None if subset is None else hint,
            request_headers=_headers(self.headers, end_of_stream=body is None),
        )
        pieces = [] if body is None else _cut(data, None if self._mode == "BUFFERED" else piece)
        try:
            if self._mode == DUPLEX:
                self._send_body("request", pieces, trailers)
            self._apply(self._reply("request_headers"))
            if self._mode != DUPLEX:
                self._send_body("request", [] if self._mode == "NONE" else pieces, trailers)
            self.body = self._receive_body("request", self._mode, pieces, trailers)
        except _Refused:
            return self
        assert self.headers[DESTINATION] == ",".join(self.endpoints)
        return self

    def respond(self, status=200, served=None, content_type="application/json"):
        """Returns the headers that the picker adds."""
        report = served and {"envoy.lb": {f"{DESTINATION}-served": served}}
        headers = {":status": str(status), "content-type": content_type}
        self.send(report, response_headers=_headers(headers))
        added = {}
        _mutate(added, self._reply("response_headers").response_headers.response.header_mutation)
        return added

    def respond_with(self, data, is_last=True, piece=50, trailers=False):
        """Returns what the client would get."""
        pieces = _cut(data, None if self._response_mode == "BUFFERED" else piece)
        if not is_last:
            self.send(response_body={"body": data})
            return self._reply("response_body").response_body.response.body_mutation
        self._send_body("response", pieces, trailers)
        return self._receive_body("response", self._response_mode, pieces, trailers)

    def forward(self):
        """To the first endpoint, and back through the picker. Returns the worker's reply."""
        upstream = Endpoint()
        host, port = self.endpoints[0].rsplit(":", 1)
        assert host == "127.0.0.1"
        upstream.port = int(port)
        reply = upstream.request(self.headers[":method"], self.headers[":path"], self.body or None)
        self.added = self.respond(reply.status, self.endpoints[0], reply.headers["content-type"])
        assert self.respond_with(reply.text.encode()) == reply.text.encode()
        return reply

    def _send_body(self, side, pieces, trailers):
        for count, data in enumerate(pieces, 1):
            is_last = count == len(pieces) and not trailers
            self.send(**{f"{side}_body": {"body": data, "end_of_stream": is_last}})
        if trailers:
            self.send(**{f"{side}_trailers": {}})

    def _receive_body(self, side, mode, pieces, trailers):
        phase, received, size = f"{side}_body", bytearray(), sum(map(len, pieces))
        if mode == DUPLEX:
            is_done = not pieces
            while not is_done:
                chunk = getattr(self._reply(phase), phase).response.body_mutation.streamed_response
                assert len(chunk.body) <= 2**16 and not (trailers and chunk.end_of_stream)
                received += chunk.body
                is_done = len(received) >= size if trailers else chunk.end_of_stream
        else:
            for _ in () if mode == "NONE" else pieces:
                reply = self._reply(phase)
                assert not getattr(reply, phase).response.HasField("body_mutation")
                if (side, mode) == ("request", "BUFFERED"):  # else the headers have left by now
                    self._apply(reply)
            received = b"".join(pieces)
        if trailers:
            self._reply(f"{side}_trailers")
        return bytes(received)

    def _reply(self, phase):
        reply = next(self._replies)
        if reply.HasField("immediate_response"):
            immediate, headers = reply.immediate_response, {}
            _mutate(headers, immediate.headers)
            self.refusal = immediate.status.code, headers, json.loads(immediate.body)
            raise _Refused
        assert reply.WhichOneof("response") == phase
        return reply

    def _apply(self, reply):
        _mutate(self.headers, getattr(reply, reply.WhichOneof("response")).response.header_mutation)
        if "envoy.lb" in reply.dynamic_metadata:
            self.endpoints = reply.dynamic_metadata["envoy.lb"][DESTINATION].split(",")


class _Refused(Exception):
    pass


def _cut(data, size):
    size = size or len(data) or 1
    return [data[start : start + size] for start in range(0, len(data) or 1, size)]


def _headers(headers, end_of_stream=False):
    values = [{"key": key, "raw_value": value.encode()} for key, value in headers.items()]
    return {"headers": {"headers": values}, "end_of_stream": end_of_stream}


def _mutate(headers, mutation):
    for name in mutation.remove_headers:
        headers.pop(name, None)
    for option in mutation.set_headers:
        key, value = option.header.key, option.header.raw_value.decode()
        is_appended = key in headers and option.append_action == option.APPEND_IF_EXISTS_OR_ADD
        headers[key] = f"{headers[key]},{value}" if is_appended else value
