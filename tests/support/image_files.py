"""Image files as clients send them, and a host to fetch them from."""

import base64
import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def noise(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(given):
    """Of a picture, or of a file's bytes."""
    data = given if isinstance(given, bytes) else saved(given)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def parts(*pieces):
    """Strings are text, dicts are kept, and the rest are images."""
    return [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else each
        if isinstance(each, dict)
        else linked(data_url(each))
        for each in pieces
    ]


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


def said(role, *pieces, **fields):
    return {"role": role, "content": parts(*pieces), **fields}


def calling(*call_ids):
    function = {"name": "look", "arguments": "{}"}
    calls = [{"id": each, "type": "function", "function": function} for each in call_ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class ImageHost:
    """On loopback. A page is a file's bytes, a URL to redirect to, or a function of the handler."""

    def __init__(self, pages):
        self.pages = pages
        self.requests = []  # (path, headers)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.host = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.host.requests.append((self.path, self.headers))
        page = self.server.host.pages.get(self.path)
        with contextlib.suppress(ConnectionError):
            if callable(page):
                page(self)
            elif isinstance(page, str):
                self.begin(302, {"Location": page, "Set-Cookie": "seen=1"})
            else:
                self.begin(404 if page is None else 200, {"Content-Type": "text/plain"})
                self.wfile.write(page or b"")

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
