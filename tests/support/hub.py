"""A model hub on loopback, for HF_ENDPOINT."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

MODEL = "acme/tiny"


@dataclass
class Hub:
    revisions: dict[str, dict[str, bytes]]  # the files of MODEL, by branch
    url: str = ""
    token: str | None = None  # gates the files, but not their list
    is_mirror: bool = False  # it has only files: no listing, and no codes with its errors
    refused: dict[str, int] = field(default_factory=dict)  # a status, by file
    stalls: bool = False  # in the middle of the weights
    has_ranges: bool = True
    max_range_bytes: int | None = None  # after which the connection breaks
    etags: dict[str, str] = field(default_factory=dict)  # by file, in place of its SHA-1
    version: str = ""  # another gives each branch a new commit
    range_bytes: int = 0  # sent in all; such requests are not among the downloads
    downloads: list[str] = field(default_factory=list)
    closed: threading.Event = field(default_factory=threading.Event)


@contextmanager
def serve_hub(folder):
    hub = Hub({"main": {path.name: path.read_bytes() for path in folder.iterdir()}})
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closed.set()
            server.shutdown()


def use_hub(hub, cache, monkeypatch):
    """In this process, where the library has read its variables already."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        route = re.fullmatch(
            rf"(?:/api/models)?/{MODEL}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?",
            self.path.partition("?")[0],
        )
        if route is None or (hub.is_mirror and route[1] != "resolve"):
            return self._refuse(404, "RepoNotFound")
        kind, revision, name = route[1], route[2] or "main", route[3]
        commits = {key: _digest((key + hub.version).encode()) for key in hub.revisions}
        branches = [key for key in hub.revisions if revision in (key, commits[key])]
        if not branches:
            return self._refuse(404, "RevisionNotFound")
        files, commit = hub.revisions[branches[0]], commits[branches[0]]
        if kind == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": _digest(data)}
                for path, data in files.items()
            ]
            return self._reply(200, json.dumps(tree).encode(), {})
        if kind != "resolve":
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self._reply(200, json.dumps(info).encode(), {})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._refuse(401, "GatedRepo")
        if name in hub.refused:
            return self._reply(hub.refused[name], b"{}", {})
        if name not in files:
            return self._refuse(404, "EntryNotFound")
        if hub.has_ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            start, data = int(asked[1]), files[name][int(asked[1]) : int(asked[2]) + 1]
            hub.range_bytes += len(sent := data[: hub.max_range_bytes])
            span = f"bytes {start}-{start + len(data) - 1}/{len(files[name])}"
            return self._reply(206, sent, {"Content-Range": span, "Content-Length": len(data)})
        if self.command == "GET":
            hub.downloads.append(name)
            if hub.stalls and name.endswith(".safetensors"):
                return hub.closed.wait()
        etag = hub.etags.get(name) or _digest(files[name])
        return self._reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def _refuse(self, status, code):
        self._reply(status, b"{}", {} if self.server.hub.is_mirror else {"X-Error-Code": code})

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass
