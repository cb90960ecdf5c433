"""Running `stoker route` and its workers, and reading what they answer."""

import itertools
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.server import RIGGED_STOKER, Server, wait_until
from support.tiny import random_tokens

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BLOCK_SIZE = 32  # the native back end's

_seeds = itertools.count(1000)


def fresh_tokens(count):
    """A prompt that no worker has seen."""
    return random_tokens(count, next(_seeds))


class Worker(Server):
    """`stoker serve` with the switches of rigged.py."""

    def __init__(self, checkpoint, *flags, name="tiny", **options):
        self._switches = tempfile.TemporaryDirectory()
        flags = [checkpoint, "--served-model-name", name, "--kv-cache-tokens", 2048, *flags]
        # Tests compare answers across workers and batches, which needs equal bits.
        env = {"SWITCHES": self._switches.name, "STOKER_BACKEND": "native"}
        super().__init__(*flags, env=env, program=RIGGED_STOKER, **options)

    def __exit__(self, *_):
        super().__exit__()
        self._switches.cleanup()

    @contextmanager
    def switched(self, name):
        switch = Path(self._switches.name, name)
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()


class Router(Server):
    """`workers` are servers, or values for --worker."""

    subcommand = "route"

    def __init__(self, workers, *flags, **options):
        listed = [part for each in workers for part in ("--worker", getattr(each, "url", each))]
        # A foreign worker's model name must not be looked up on the hub.
        env = {"HF_HUB_OFFLINE": 1, "STOKER_HEALTH_CHECK_INTERVAL": 0.1}
        super().__init__(*listed, *flags, env=env, **options)

    def workers(self):
        return {worker["url"]: worker for worker in self.get("/workers").json["workers"]}

    def wait_for(self, worker, **wanted):
        wait_until(lambda: wanted.items() <= self.workers()[worker.url].items())

    def wait_until_idle(self):
        counts = "requests_in_flight", "prefill_tokens"
        wait_until(lambda: not any(w[name] for w in self.workers().values() for name in counts))

    @contextmanager
    def at_rest(self, workers):
        """With the workers in and idle. Its load counts must be back at zero afterwards."""
        for worker in workers:
            self.wait_for(worker, healthy=True, kv_events="exact", other_sequences=0)
        yield
        self.wait_until_idle()
        assert "Traceback" not in self.log

    def total(self, name, **labels):
        samples = (s for s in self.samples() if labels.items() <= s.labels.items())
        return sum(sample.value for sample in samples if sample.name == f"stoker_{name}")

    def place(self, path=COMPLETIONS, **body):
        """The worker's URL, the tokens expected to be cached there, and those that were."""
        reply = self.post(path, **{"max_tokens": 1} | body)
        assert reply.status == 200, reply.text
        cached = (reply.json["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        headers = reply.headers
        return headers["x-stoker-worker"], int(headers["x-stoker-matched-tokens"]), cached


class Stream:
    """A streamed request, read as far as the test wants."""

    def __init__(self, server, body):
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        self._connection = server.send("POST", path_of(body), body)
        self._response = self._connection.getresponse()
        assert self._response.status == 200, self._response.read()
        self.worker = self._response.headers["x-stoker-worker"]
        self.chunks = []
        self._is_done = False

    def read(self, until=lambda: False):
        while not self._is_done and not until():
            line = self._response.readline()
            assert line, f"the stream was cut off after {self.chunks}"
            if line.startswith(b"data: [DONE]"):
                self._is_done = True
                self.close()
            elif line.startswith(b"data: "):
                self.chunks.append(json.loads(line[6:]))
        return self

    def close(self):
        self._response.close()
        self._connection.close()

    @property
    def error(self):
        return next((chunk["error"] for chunk in self.chunks if "error" in chunk), None)

    @property
    def answer(self):
        return joined(self.chunks)


def warm(worker, router, prompt, **fields):
    """Caches a prompt behind the router's back, and waits for the events to tell it."""
    body = {"model": "tiny", "prompt": prompt, **fields}
    worker.complete(**body, max_tokens=1)
    # A prompt's events can come in several batches, so this waits for its last block.
    whole = len(prompt) // BLOCK_SIZE
    wait_until(lambda: router.post("/score_completions", **body).json.get(worker.url, 0) >= whole)
    router.wait_for(worker, other_sequences=0)


def path_of(body):
    return CHAT if "messages" in body else COMPLETIONS


def answer_of(server, body, stream=False):
    if stream:
        streamed = Stream(server, body).read()
        assert streamed.error is None
        return streamed.answer
    reply = server.post(path_of(body), **body)
    assert reply.status == 200, reply.text
    return joined([reply.json])


def joined(chunks):
    """What every server's answer to one request has in common, however it was cut up."""
    choices, usage = {}, None
    for chunk in chunks:
        if counts := chunk.get("usage"):
            usage = counts["prompt_tokens"], counts["completion_tokens"]
        for part in chunk.get("choices", ()):
            empty = {"text": "", "token_ids": [], "logprobs": [], "ends": [], "prompt": []}
            choice = choices.setdefault(part["index"], empty)
            message = part.get("delta") or part.get("message") or {}
            choice["text"] += part.get("text") or message.get("content") or ""
            choice["token_ids"] += part.get("token_ids") or part.get("response_token_ids") or []
            choice["logprobs"] += _logprobs(part.get("logprobs") or {})
            choice["prompt"] += part.get("prompt_logprobs") or chunk.get("prompt_logprobs") or []
            if part.get("finish_reason"):
                choice["ends"].append(part["finish_reason"])
    return {"choices": dict(sorted(choices.items())), "usage": usage}


def _logprobs(given):
    if "tokens" in given:
        tops = given["top_logprobs"] or itertools.repeat(None)
        return list(zip(given["tokens"], given["token_logprobs"], tops, strict=False))
    return [
        (item["token"], item["logprob"], {t["token"]: t["logprob"] for t in item["top_logprobs"]})
        for item in given.get("content") or ()
    ]


def roughly(value):
    """Lets the floats in nested containers differ by rounding."""
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(roughly, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value
