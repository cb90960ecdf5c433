"""A small server of OpenAI's API, which can pose as vLLM or SGLang. It writes the alphabet."""

import contextlib
import json
import string
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockOpenAI:
    """`pages` maps paths to what a GET finds there. `misbehave` may answer a POST instead."""

    def __init__(self, model, owned_by="someone", pages=None, adapters=(), tokenize=None):
        cards = [{"id": name, "owned_by": owned_by, "parent": model} for name in adapters]
        cards.append({"id": model, "owned_by": owned_by, "max_model_len": 512})
        self.pages = {"/v1/models": {"data": cards}} | (pages or {})
        self.tokenize = tokenize
        self.misbehave = None  # takes the handler and the body
        self.requests = []  # (path, headers, body)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.mock = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def last_body(self):
        return self.requests[-1][2]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        page = self.server.mock.pages.get(self.path)
        self.reply(*((404, {"detail": "Not Found"}) if page is None else (200, page)))

    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize" and mock.tokenize:
            return self.reply(200, {"tokens": mock.tokenize(body)})
        is_embedded = self.path == "/v1/embeddings" and mock.misbehave
        if not (self.path.endswith("completions") or is_embedded):
            return self.reply(404, {"detail": "Not Found"})
        mock.requests.append((self.path, self.headers, body))
        if mock.misbehave:
            return mock.misbehave(self, body)
        return self.stream(self.chunks(body)) if body.get("stream") else self.whole(body)

    def reply(self, status, content):
        is_text = isinstance(content, str)
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if is_text else "application/json")
        self.end_headers()
        self.wfile.write((content if is_text else json.dumps(content)).encode())

    def whole(self, body):
        text = string.ascii_lowercase[: body["max_tokens"]]
        part = {"message": {"content": text}} if "messages" in body else {"text": text}
        choice = {"index": 0, **part, "finish_reason": "length"}
        self.reply(200, {"choices": [choice], "usage": _usage(body)})

    def chunks(self, body):
        choices = [
            {"index": 0, **({"delta": {"content": text}} if "messages" in body else {"text": text})}
            for text in string.ascii_lowercase[: body["max_tokens"]]
        ]
        choices[-1]["finish_reason"] = "length"
        return [*({"choices": [c]} for c in choices), {"choices": [], "usage": _usage(body)}]

    def stream(self, chunks):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b": a comment\r\n\r\ndata:\r\n\r\n")
        for chunk in chunks:
            self.wfile.write(f"data: {json.dumps(chunk)}\r\n\r\n".encode())


def _usage(body):
    prompt = body.get("input_ids") or body.get("prompt") or body["messages"]
    return {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
