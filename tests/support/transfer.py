"""Workers that move KV blocks, and a faulty link between two of them."""

import http.client
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stoker.protocol.kv_transfer import (
    BLOCKS_PATH,
    HEIRS_HEADER,
    PLAN_HEADER,
    Heirs,
    TransferPlan,
    signed_header,
)
from stoker.protocol.worker_protocol import STATUS_PATH
from support.access import FLEET_KEY, bearer
from support.routing import BLOCK_SIZE, Worker, joined, path_of

KEYED = "--fleet-key", FLEET_KEY
# A busy machine must not make a healthy peer look silent.
PATIENT = *KEYED, "--kv-transfer-timeout", 30
# A prompt, and the part of it that fills whole blocks.
LENGTH, WHOLE = 6 * BLOCK_SIZE + 20, 6 * BLOCK_SIZE
ASKED = {"model": "tiny", "max_tokens": 6, "temperature": 0, "ignore_eos": True}


@contextmanager
def started(*workers):
    """They load side by side, so each must have `wait=False`."""
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker)
        for worker in workers:
            worker.wait_for_log("Serving ")
        yield workers
        assert not any("Traceback" in worker.log for worker in workers)


def keyed(checkpoint, *flags):
    return Worker(checkpoint, *PATIENT, *flags, wait=False)


def plan(*sources, prefiller=None):
    """As a router would send it."""
    wanted = TransferPlan(tuple(each.url for each in sources), prefiller and prefiller.url)
    return {PLAN_HEADER: signed_header(FLEET_KEY, wanted)}


def ask(server, headers=None, **body):
    """The answer with its logprobs, and the prompt tokens that were cached."""
    logprobs = {"logprobs": True, "top_logprobs": 3} if "messages" in body else {"logprobs": 3}
    reply = server.request("POST", path_of(body), ASKED | logprobs | body, headers)
    assert reply.status == 200, reply.text
    return joined([reply.json]), reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def transfer_status(worker, headers=None):
    reply = worker.request("GET", STATUS_PATH, None, bearer(FLEET_KEY) | (headers or {}))
    return reply.json["transfer"]


def name_heirs(donor, *heirs):
    """As a router's health check would."""
    named = Heirs(donor.url, {transfer_status(donor)["identity"]: [each.url for each in heirs]})
    transfer_status(donor, {HEIRS_HEADER: signed_header(FLEET_KEY, named)})


def total(worker, name):
    return sum(each.value for each in worker.samples() if each.name == f"stoker_{name}_total")


class Link(ThreadingHTTPServer):
    """Passes requests on to a worker. `fault(answer, send)` delivers the answer with blocks."""

    daemon_threads = True

    def __init__(self, worker, fault):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.worker, self.fault = worker, fault
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        connection = http.client.HTTPConnection("127.0.0.1", self.server.worker.port)
        connection.request(self.command, self.path, body or None, dict(self.headers))
        response = connection.getresponse()
        answer = response.read()
        connection.close()
        with suppress(ConnectionError):
            self.send_response(response.status)
            self.send_header("content-length", len(answer))
            self.end_headers()
            if self.path == BLOCKS_PATH:
                self.server.fault(bytearray(answer), self.wfile.write)
            else:
                self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *_):
        pass
