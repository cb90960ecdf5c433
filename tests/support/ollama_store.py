"""Stores of Ollama's: made by the program itself, or written as it writes them."""

import hashlib
import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

_MEDIA_TYPE = "application/vnd.ollama.image."


@contextmanager
def real_ollama(home):
    """Yields a function that runs `ollama create`. The store is `home / "models"`.

    The server has none of this environment, and its cloud features are off. It is given only local
    files, so it has no cause to ask a registry.
    """
    if (program := shutil.which("ollama")) is None:
        pytest.skip("ollama is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    variables = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    variables["OLLAMA_HOST"] = "{}:{}".format(*address)

    def run(*arguments):
        result = subprocess.run(
            [program, *arguments], env=variables, capture_output=True, text=True, timeout=60
        )
        assert result.returncode == 0, result.stderr[-1000:]
        return result.stdout

    def create(name, source, instructions=""):
        """`source` is a path, or a model that was created here."""
        assert source.exists() if not isinstance(source, str) else source in created
        (home / "Modelfile").write_text(f"FROM {source}\n{instructions}")
        run("create", name, "--file", home / "Modelfile")
        created.add(name)
        return name

    created, create.run = set(), run
    with (home / "log").open("w") as log:
        server = subprocess.Popen([program, "serve"], env=variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while not _is_listening(address):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.05)
        yield create
    finally:
        server.terminate()
        server.wait()


def _is_listening(address):
    with suppress(OSError), socket.create_connection(address):
        return True
    return False


def write_manifest(store, path, **layers):
    """`path` is host/namespace/model/tag. A layer is a file, a text, or a value for JSON."""

    def entry(kind, content):
        if hasattr(content, "read_bytes"):
            data = content.read_bytes()
        else:
            data = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    manifest = {
        "schemaVersion": 2,
        "config": entry("application/vnd.docker.container.image.v1+json", {"model_format": "gguf"}),
        "layers": [entry(_MEDIA_TYPE + kind, content) for kind, content in layers.items()],
    }
    (target := store / "manifests" / path).parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(manifest))
    return target
