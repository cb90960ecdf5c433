"""A polite client chats while a hostile one sends something costly, over and over.

python benchmarks/neighbours.py [MODEL] [--only NAME ...] [--seconds 20] [--router]

Each case has a new server with default flags, which also serves an embedder. The model's context is
lengthened in a copy of its config, so that long prompts are taken. The polite client is timed alone
and then beside the other. It exits with 1 if a case misses a target.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import contenders
import numpy as np
import psutil

from stoker.checkpoint.loader import locate

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT = 2**18
PAUSE_SECONDS = 0.25  # between a hostile client's requests: it shares the server's cores
MAX_SLOWDOWN, MAX_HEALTH_SECONDS, MAX_GROWTH_MB = 3, 0.5, 300
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = ["the", "river", "rose", "after", "storm", "and", "town", "moved", "to", "higher", "ground"]


def text(num_characters):
    return " ".join(random.choices(WORDS, k=num_characters // 4))[:num_characters]


def ids(count):
    return [random.randrange(10_000, 40_000) for _ in range(count)]


def endless(**fields):
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True} | fields
    return COMPLETIONS, body


def ambiguous_grammar():
    grammar = "start: s\ns: s s | s s s | /[a-z ]/"
    return [endless(structured_outputs={"grammar": grammar}, logit_bias={"2": -100})]


def stop_strings():
    stops = [" a" * (511 - number) + "!" for number in range(64)]
    return [endless(n=16, stop=stops, logit_bias={"253": 100})]  # SmolLM2's " a"


def tiny_messages():
    return [(CHAT, {"messages": [{"role": "user", "content": "a"}] * 500_000})]


# Each gives the requests that are sent at once. A body of None is begun and never finished.
CASES = {
    "choices": lambda: [endless(n=64)],
    "prompt-10mb": lambda: [endless(prompt=text(10**7))],
    "embedding-4m": lambda: [("/v1/embeddings", {"model": "embedder", "input": text(4 * 10**6)})],
    "six-prompts": lambda: [endless(prompt=text(500_000)) for _ in range(6)],
    "json-15mb": tiny_messages,
    "json-wide": lambda: [endless(metadata={"a": [[]] * 5 * 10**6})],
    "uploads": lambda: [(COMPLETIONS, None)] * 100,
    "shared-prompts": lambda: [endless(prompt=[ids(130_000) for _ in range(8)], n=128)],
    "grammar": ambiguous_grammar,
    "stop-strings": stop_strings,
    "penalty": lambda: [endless(prompt=ids(4000), n=16, repetition_penalty=1.1)],
    "routed-ids": lambda: [endless(prompt=[ids(220_000) for _ in range(8)])],
}
# Valid requests, which a server cannot keep from harming others by refusing them.
SERVED = {"choices", "six-prompts", "shared-prompts", "stop-strings", "penalty", "routed-ids"}


def be_hostile(url, case, commands):
    """In a process of its own, so that sending does not delay the other's clock."""
    requests = [
        (path, body and json.dumps({"model": "model"} | body, separators=(",", ":")).encode())
        for path, body in CASES[case]()
    ]
    outcomes = Counter()

    async def send(session, path, body):
        async with session.post(url + path, data=body) as reply:
            outcomes[str(reply.status)] += 1
            async for _ in reply.content.iter_any():
                pass

    async def stall(path):
        address = urlsplit(url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            head = f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {15 * 2**20}"
            writer.write(f"{head}\r\n\r\n".encode())
            for _ in range(14):
                writer.write(b" " * 2**20)
                await writer.drain()
            outcomes[(await reader.read(12))[9:].decode() or "closed"] += 1
        finally:
            writer.close()

    async def repeat(session, path, body):
        while True:
            try:
                await (send(session, path, body) if body else stall(path))
            except (aiohttp.ClientError, OSError):
                outcomes["closed"] += 1
            await asyncio.sleep(PAUSE_SECONDS * len(requests))

    async def run():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            tasks = [asyncio.create_task(repeat(session, *request)) for request in requests]
            await asyncio.to_thread(commands.recv)
            for task in tasks:
                task.cancel()

    commands.send("ready")
    commands.recv()
    asyncio.run(run())
    commands.send(dict(outcomes))


@dataclass
class Period:
    first_tokens: list = field(default_factory=list)  # seconds, as are the next two
    token_gaps: list = field(default_factory=list)
    health: list = field(default_factory=list)
    resident: list = field(default_factory=list)  # bytes, in all and outside the KV cache
    errors: int = 0

    @property
    def p99(self):
        return float(np.percentile(self.first_tokens, 99)) if self.first_tokens else float("inf")


async def chat(session, url, period):
    messages = [{"role": "user", "content": f"{random.random():.6f} {text(120)}"}]
    body = {"model": "model", "messages": messages, "max_tokens": 8, "ignore_eos": True}
    times = [time.perf_counter()]
    async with session.post(url + CHAT, json=body | {"stream": True}) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                period.errors += "error" in (chunk := json.loads(line[5:]))
                choice = (chunk.get("choices") or [{}])[0]
                if choice.get("delta", {}).get("content") or choice.get("finish_reason"):
                    times.append(time.perf_counter())
    if reply.status != 200 or len(times) < 2:
        period.errors += 1
    else:
        period.first_tokens.append(times[1] - times[0])
        period.token_gaps.append((times[-1] - times[1]) / (body["max_tokens"] - 1))


def resident_bytes(server):
    """The KV cache, which is taken as it fills, is by far the largest mapping of a worker."""
    own = psutil.Process(server.process.pid)
    total = own.memory_info().rss
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    largest = max(own.memory_maps(grouped=False), key=lambda each: each.size)
    return total, total - largest.rss * (largest.size > 2**31)


async def observe(url, servers, seconds):
    period, deadline = Period(), time.monotonic() + seconds

    async def keep_chatting(session):
        while time.monotonic() < deadline:
            try:
                await chat(session, url, period)
            except TimeoutError:
                period.first_tokens.append(seconds)
            except aiohttp.ClientError:
                period.errors += 1
            await asyncio.sleep(random.uniform(0.02, 0.08))

    async def keep_watching(session):
        while time.monotonic() < deadline:
            started_at = time.perf_counter()
            with suppress(TimeoutError):
                async with session.get(f"{url}/health") as reply:
                    period.errors += reply.status != 200
            period.health.append(time.perf_counter() - started_at)
            period.resident.append(await asyncio.to_thread(lambda: [*map(resident_bytes, servers)]))
            await asyncio.sleep(0.25)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=seconds)) as session:
        await asyncio.gather(keep_chatting(session), keep_watching(session))
    return period


def measure(model, case, seconds, is_routed):
    names = "--served-model-name", "model", "--served-model-name", "embedder"
    with ExitStack() as stack:
        servers = [stack.enter_context(contenders.stoker(model, EMBEDDER, *names))]
        if is_routed:
            servers.append(stack.enter_context(contenders.stoker_router(servers[:1])))
        url, (ours, theirs) = servers[-1].url, multiprocessing.Pipe()
        hostile = multiprocessing.Process(target=be_hostile, args=(url, case, theirs), daemon=True)
        hostile.start()
        stack.callback(hostile.kill)
        ours.recv()
        asyncio.run(observe(url, servers, min(seconds, 1)))
        alone = asyncio.run(observe(url, servers, seconds / 2))
        ours.send("start")
        beside = asyncio.run(observe(url, servers, seconds))
        ours.send("stop")
        outcomes = ours.recv()
        for server in servers:  # which would otherwise finish what it was sent
            server.process.kill()
    if not (alone.token_gaps and statistics.median(alone.token_gaps)):
        sys.exit("too few chats ended to compare with; raise --seconds")
    growth = (np.max(beside.resident, 0) - alone.resident[-1]).max(0) / 1e6  # of the worst process
    return {
        "case": case,
        "chats": len(beside.first_tokens),
        "errors": alone.errors + beside.errors,
        "p99_alone_ms": round(alone.p99 * 1000),
        "p99_ms": round(beside.p99 * 1000, 0),
        "slowdown": round(beside.p99 / alone.p99, 1),
        "token_slowdown": round(
            statistics.median(beside.token_gaps or [np.inf]) / statistics.median(alone.token_gaps),
            1,
        ),
        "health_seconds": round(max(beside.health), 2),
        "growth_mb": round(growth[0]),
        "growth_outside_kv_mb": round(growth[1]),
        "hostile_got": outcomes,
    }


def with_long_context(model, folder):
    checkpoint = locate(model)
    checkpoint.fetch_weights()
    for path in checkpoint.folder.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())
    config = json.loads((checkpoint.folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=20, help="beside the hostile client")
    parser.add_argument("--router", action="store_true", help="send every case through a router")
    options = parser.parse_args()
    has_missed = False
    with tempfile.TemporaryDirectory() as folder:
        model = with_long_context(options.model, Path(folder))
        for case in options.only:
            row = measure(model, case, options.seconds, options.router or case == "routed-ids")
            row["met"] = (
                not row["errors"]
                and (case not in SERVED or row["hostile_got"].keys() == {"200"})
                and row["slowdown"] <= MAX_SLOWDOWN
                and row["health_seconds"] <= MAX_HEALTH_SECONDS
                and row["growth_outside_kv_mb"] <= MAX_GROWTH_MB
            )
            has_missed |= not row["met"]
            print(json.dumps(row), flush=True)
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
