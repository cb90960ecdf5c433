"""Overloads a server for a long time, with clients that leave, and checks that it stays whole.

python benchmarks/soak.py [MODEL] [--minutes 20] [--threads 1]

Requests arrive at random, at twice the capacity. That is measured first, and raised whenever the
server has taken more in the last minute, so a machine that gets quicker stays overloaded.
It exits with 1 unless all answers were 200 or 429, memory held steady, and no block leaked.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter, deque

import aiohttp
import contenders
import psutil
from prometheus_client.parser import text_string_to_metric_families

OVERLOAD = 2
LEAVING_SHARE = 0.2
MEMORY_TOLERANCE = 0.05
SETTLING_SHARE = 0.25  # of the run: 5 minutes of 20
KV_CACHE_TOKENS = 1024  # less than the running sequences can want, so they evict and preempt
MAX_RUNNING = 8
MAX_QUEUED = 16
PATIENCE_SECONDS = 600
GOOD_OUTCOMES = {"finished", "left", "429"}


class Clients:
    def __init__(self, session, seed):
        self.session = session
        self.random = random.Random(seed)
        self.prefixes = [self.tokens(64) for _ in range(8)]
        self.outcomes = Counter()
        self.taken_at = deque()  # when each of the requests that were not refused ended

    def tokens(self, count):
        return [self.random.randrange(1_000, 30_000) for _ in range(count)]

    async def visit(self):
        draw = self.random
        body = {
            "prompt": draw.choice(self.prefixes) + self.tokens(draw.randint(8, 96)),
            "max_tokens": draw.randint(8, 48),
            "ignore_eos": True,
            "logprobs": draw.choice([None, None, None, 2]),
            "stream": draw.random() < 0.75,
        }
        seconds, num_chunks = PATIENCE_SECONDS, None
        if draw.random() < LEAVING_SHARE:
            body["stream"] = True  # whose status comes at once, so that a 429 is still seen
            if draw.random() < 0.5:
                seconds = draw.uniform(0, 2)  # mostly while it waits
            else:
                num_chunks = draw.randint(1, 4)
        try:
            outcome = await self.ask(body, seconds, num_chunks)
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = type(error).__name__
        self.outcomes[outcome] += 1
        if outcome != "429":
            self.taken_at.append(time.monotonic())

    async def ask(self, body, seconds=PATIENCE_SECONDS, num_chunks=None):
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        async with self.session.post("/v1/completions", json=body) as response:
            if response.status != 200:
                await response.read()
                lacks_header = response.status == 429 and "Retry-After" not in response.headers
                return "429 without Retry-After" if lacks_header else str(response.status)
            try:
                async with asyncio.timeout(seconds):
                    last = await (
                        _last_chunk(response, num_chunks) if body["stream"] else response.json()
                    )
            except TimeoutError:
                if seconds == PATIENCE_SECONDS:
                    raise
                last = None
            if last is None:
                response.close()
                return "left"
        is_whole = (last.get("usage") or {}).get("completion_tokens") == body["max_tokens"]
        return "finished" if is_whole else "200 with a broken answer"

    def recent_rate(self):
        while self.taken_at and self.taken_at[0] < time.monotonic() - 60:
            self.taken_at.popleft()
        return len(self.taken_at) / 60

    async def metrics(self):
        async with self.session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        totals = Counter()
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] += sample.value
        return dict(totals)


async def _last_chunk(response, num_chunks):
    """None if it has had `num_chunks` and leaves."""
    last, count = {}, 0
    async for line in response.content:
        if line.startswith(b"data: {"):
            last, count = json.loads(line[6:]), count + 1
            if count == num_chunks and "error" not in last:
                return None
    return last


async def measure_capacity(clients, seconds):
    """Requests a second, with enough clients to keep the server full but none refused."""
    began_at = time.monotonic()

    async def keep_asking():
        while time.monotonic() < began_at + seconds:
            await clients.visit()

    await asyncio.gather(*(keep_asking() for _ in range(MAX_RUNNING + 4)))
    return (clients.outcomes.total() - clients.outcomes["429"]) / (time.monotonic() - began_at)


async def overload(clients, capacity, seconds, process):
    """Returns the samples of resident memory, as (seconds, bytes), and the health statuses."""
    memory, health, began_at = [], Counter(), time.monotonic()

    async def watch():
        while True:
            memory.append((time.monotonic() - began_at, process.memory_info().rss))
            async with clients.session.get("/health") as response:
                health[response.status] += 1
            if len(memory) % 60 == 0:
                at, size = memory[-1]
                print(f"{at:5.0f} s: {size / 1e6:.1f} MB, {dict(clients.outcomes)}", flush=True)
            await asyncio.sleep(1)

    async with asyncio.TaskGroup() as group:
        watcher, due_at = group.create_task(watch()), began_at
        while due_at < began_at + seconds:
            await asyncio.sleep(due_at - time.monotonic())
            group.create_task(clients.visit())
            due_at += clients.random.expovariate(OVERLOAD * max(capacity, clients.recent_rate()))
        watcher.cancel()
    return memory, health


async def soak(server, seconds, seed):
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=PATIENCE_SECONDS)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        capacity = await measure_capacity(Clients(session, seed + 1), min(seconds / 4, 40))
        print(f"capacity: {capacity:.2f} requests/s", flush=True)
        clients, process = Clients(session, seed), psutil.Process(server.process.pid)
        memory, health = await overload(clients, capacity, seconds, process)
        await asyncio.sleep(3)  # for the step in which the last client left
        metrics = await clients.metrics()
        # This can be scheduled only if every block is free.
        whole_cache = {"prompt": clients.tokens(KV_CACHE_TOKENS - 1), "max_tokens": 1}
        fits = await clients.ask(whole_cache | {"stream": False}) == "finished"

    outcomes = clients.outcomes
    offered, served = outcomes.total(), outcomes.total() - outcomes["429"]
    settled = [size for at, size in memory if at >= SETTLING_SHARE * seconds]
    drift = max(abs(size / settled[0] - 1) for size in settled)
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    held = {name: metrics[f"vllm:{name}"] for name in gauges}
    print(f"offered {offered / seconds:.2f} requests/s, served {served / seconds:.2f}")
    print(f"outcomes: {dict(outcomes)}; /health: {dict(health)}")
    print(
        f"memory: {settled[0] / 1e6:.1f} MB after {SETTLING_SHARE * seconds:.0f} s, "
        f"{settled[-1] / 1e6:.1f} MB at the end, at most {drift:.2%} apart"
    )
    print(
        f"{metrics['vllm:prompt_tokens_total']:.0f} prompt tokens through a cache of "
        f"{KV_CACHE_TOKENS}, {metrics['vllm:num_preemptions_total']:.0f} preemptions; then {held}"
    )
    return {
        "it was overloaded": outcomes["429"] > 0,
        "only 200s and 429s": outcomes.keys() <= GOOD_OUTCOMES and health.keys() == {200},
        "memory is steady": drift <= MEMORY_TOLERANCE,
        "no block leaked": fits and not any(held.values()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--threads", default="1")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    flags = [
        *("--threads", options.threads, "--max-num-seqs", MAX_RUNNING),
        *("--kv-cache-tokens", KV_CACHE_TOKENS, "--max-model-len", KV_CACHE_TOKENS),
        *("--max-queued-requests", MAX_QUEUED),
    ]
    with contenders.stoker(options.model, *map(str, flags)) as server:
        checks = asyncio.run(soak(server, 60 * options.minutes, options.seed))
    checks["it exits with 0"] = server.process.returncode == 0
    for name, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {name}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
