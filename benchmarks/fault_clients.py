"""The clients of faults.py, which compare each answer with the undisturbed one."""

import asyncio
import itertools
import json
import re
import secrets
import time
from contextlib import asynccontextmanager

SALT_REQUESTS = 100  # after which the salt changes, so that there is always more to move


def is_long(body):
    return isinstance(body.get("prompt"), list)


async def ask(session, url, body, stream, headers=None):
    """The text, its tokens and the reasons for its end. Raises if the request fails."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    async with session.post(
        url + path, json=body | {"stream": stream}, headers=headers
    ) as response:
        content = await response.text()
    if response.status != 200:
        raise RuntimeError(f"{response.status}: {content}")
    payloads = re.findall(r"^data: (.*)$", content, re.MULTILINE) if stream else [content]
    if stream and payloads.pop() != "[DONE]":
        raise RuntimeError("the stream was cut off")
    text, tokens, ends = "", [], []
    for chunk in map(json.loads, payloads):
        if "error" in chunk:
            raise RuntimeError(chunk["error"])
        for choice in chunk["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            text += choice.get("text") or message.get("content") or ""
            tokens += choice.get("token_ids") or []
            ends += filter(None, [choice["finish_reason"]])
    return text, tokens, ends


class Clients:
    """They never retry."""

    def __init__(self, session, url, cases):
        self._session, self._url, self._cases = session, url, cases
        self._turns = itertools.count()
        self._running = set()
        self._are_apart = False
        self.num_sent = 0
        self.failures, self.differences, self.seconds = [], [], []

    async def run(self, concurrency, is_done):
        await asyncio.gather(*(self._client(is_done) for _ in range(concurrency)))

    def send(self, url, body, expected, stream, headers=None):
        """Returns the request's task."""
        self.num_sent += 1
        task = asyncio.create_task(self._check(url, body, expected, stream, headers))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def settle(self):
        """Waits for the requests that run now."""
        if self._running:
            await asyncio.wait(self._running)

    @asynccontextmanager
    async def apart(self):
        """Meanwhile their prompts are short and share no blocks, so that none move."""
        self._are_apart = True
        await self.settle()
        yield
        self._are_apart = False

    async def _client(self, is_done):
        while not is_done():
            lap, position = divmod(next(self._turns), len(self._cases))
            body, expected = self._cases[position]
            if self._are_apart and is_long(body):
                continue
            salt = secrets.token_hex() if self._are_apart else str(self.num_sent // SALT_REQUESTS)
            stream = (lap + position // 2) % 2 == 0
            await self.send(self._url, body | {"cache_salt": salt}, expected, stream)

    async def _check(self, url, body, expected, stream, headers):
        sent_at = time.monotonic()
        try:
            answer = await ask(self._session, url, body, stream, headers)
        except Exception as error:
            self.failures.append(repr(error))
            await asyncio.sleep(0.1)
        else:
            self.seconds.append(time.monotonic() - sent_at)
            if answer != expected:
                self.differences.append(f"{answer} instead of {expected}")
