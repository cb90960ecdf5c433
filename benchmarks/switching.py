"""Switches among models that are loaded on demand, under traffic, with room for one fewer.

    python benchmarks/switching.py [MODEL...] [--switches 200] [--clients 2] [-- SERVE_FLAG...]

One client asks for the models in turn, so that each of its requests has to unload one and load
another. The other clients stream from whichever model was loaded last, and a probe asks for
/health. Models that are not on disk are downloaded, and a round that is not counted fills the
weight cache. With `-- --max-loaded-models 1`, the model that makes way is the busy one.

Memory is the server's RSS at the end of a round, when the same models are loaded each time. A
switch is timed from the request to its first token. Its CPU time is the whole server's, so give
`--clients 0` to see that of the switch alone. Exits with 1 if any request fails.
"""

import argparse
import asyncio
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import aiohttp

from stoker.checkpoint.store import find_stored, pull

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
STREAM_TOKENS = 16


@contextmanager
def server(models, flags):
    """Yields its URL and its folder under /proc. Only the given models are asked for."""
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "stoker.yaml"), Path(folder, "log")
        config.write_text(json.dumps({"models": {name: {"model": name} for name in models}}))
        limit = ["--max-loaded-models", str(max(len(models) - 1, 1))]
        command = [sys.executable, "-m", "stoker", "serve", "--port", "0", "--config", config]
        with log.open("w") as file:
            process = subprocess.Popen([*command, *limit, *flags], stdout=file, stderr=file)
        try:
            while not (found := re.search(r"Serving .* at (http://\S+)", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield found[1], Path(f"/proc/{process.pid}")
        finally:
            process.terminate()
            process.wait()


def usage(process):
    fields = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "RSS (MiB)": int(fields["VmRSS"].split()[0]) / 1024,
        "of which not files (MiB)": int(fields["RssAnon"].split()[0]) / 1024,
        "threads": int(fields["Threads"]),
        "open files": len(list((process / "fd").iterdir())),
    }


def cpu_seconds(process):
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Run:
    def __init__(self, session, process, models):
        self.session, self.process, self.models, self.current = session, process, models, models[0]
        self.streamed = {}  # the model of each other client's last whole answer
        self.num_requests, self.failures = 0, []
        self.switches = defaultdict(list)  # seconds to the first token, of loading, and of CPU
        self.longest_gap = self.longest_probe = 0.0

    async def stream(self, model, max_tokens):
        """Returns the seconds to the first token, and those of them that the load took."""
        self.num_requests += 1
        body = {"model": model, "prompt": f"Story {self.num_requests}: Once upon a time"}
        body |= {"max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        times = [time.perf_counter()]
        try:
            async with self.session.post("/v1/completions", json=body) as reply:
                last = b""
                async for line in reply.content:
                    if line.strip() and not line.startswith(b":"):
                        times.append(time.perf_counter())
                        if reply.status != 200 or line.startswith(b'data: {"error"'):
                            raise ValueError(f"{reply.status}: {line[:200]}")
                        last = line
                if b"[DONE]" not in last:
                    raise ValueError("the stream was cut off")
        except (aiohttp.ClientError, ValueError) as error:
            self.failures.append(f"{model}: {error}")
            return 0, 0
        gaps = (later - earlier for earlier, later in pairwise(times[1:]))
        self.longest_gap = max([self.longest_gap, *gaps])
        return times[1] - times[0], float(reply.headers.get("x-stoker-load-seconds", 0))

    async def switch(self, number):
        model = self.models[number]
        cpu_before = cpu_seconds(self.process)
        seconds, load_seconds = await self.stream(model, 1)
        if load_seconds:
            cpu = cpu_seconds(self.process) - cpu_before
            self.switches[model].append((seconds, load_seconds, cpu))
        elif not self.failures:
            self.failures.append(f"{model} was still loaded, so there was no switch")
        self.current = model
        # Or the next switch would unload this model, as the only idle one.
        while set(self.streamed.values()) - {model}:
            await asyncio.sleep(0.01)

    async def keep_streaming(self, client):
        self.streamed[client] = None
        while True:
            await self.stream(model := self.current, STREAM_TOKENS)
            self.streamed[client] = model

    async def keep_probing(self):
        while True:
            began_at = time.perf_counter()
            async with self.session.get("/health") as reply:
                if reply.status != 200:
                    self.failures.append(f"/health: {reply.status}")
            self.longest_probe = max(self.longest_probe, time.perf_counter() - began_at)
            await asyncio.sleep(0.05)


async def measure(url, process, arguments):
    models = arguments.models
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        first = Run(session, process, models)
        for number in range(len(models)):
            await first.switch(number)
        run, rounds = Run(session, process, models), []
        run.current, run.failures = first.current, first.failures
        others = [run.keep_probing(), *map(run.keep_streaming, range(arguments.clients))]
        tasks = list(map(asyncio.create_task, others))
        for _ in range(math.ceil(arguments.switches / len(models))):
            for number in range(len(models)):
                await run.switch(number)
            await run.stream(run.current, STREAM_TOKENS)  # beside the others, to fill the buffers
            rounds.append(usage(process))
            if run.failures:
                break
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return run, rounds


def report(run, rounds):
    print("| Switch to | Times | Slowest (s) | Median (s) | Of which loading (s) | CPU (s) |")
    print("|---|---|---|---|---|---|")
    for model, switches in run.switches.items():
        seconds, *others = zip(*switches, strict=True)
        figures = max(seconds), *map(statistics.median, (seconds, *others))
        print(f"| {model} | {len(seconds)} | " + " | ".join(f"{x:.2f}" for x in figures) + " |")
    print("\n| After a round | First | Last | Highest | Highest / first |\n|---|---|---|---|---|")
    for name, first in rounds[0].items():
        last, highest = rounds[-1][name], max(each[name] for each in rounds)
        print(f"| {name} | {first:.0f} | {last:.0f} | {highest:.0f} | {highest / first:.3f} |")
    series = (f"{each['RSS (MiB)']:.0f}" for each in rounds[:: math.ceil(len(rounds) / 20)])
    print(f"\nRSS over the run (MiB): {' '.join(series)}")
    num_switches = sum(map(len, run.switches.values()))
    print(f"{num_switches} switches, {run.num_requests} requests, {len(run.failures)} failed")
    print(f"Longest gap in a stream: {run.longest_gap:.2f} s")
    print(f"Slowest /health: {run.longest_probe:.2f} s")
    for failure in run.failures[:10]:
        print(failure)


def main():
    words = sys.argv[1:]
    own = words[: words.index("--")] if "--" in words else words
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="language models, or folders")
    parser.add_argument("--switches", type=int, default=200)
    parser.add_argument("--clients", type=int, default=2, help="that stream meanwhile")
    arguments = parser.parse_args(own)
    if len(set(arguments.models)) < 2:
        parser.error("give at least two models")
    for model in arguments.models:
        if not Path(model).exists() and find_stored(model) is None:
            pull(model)
    with server(arguments.models, words[len(own) + 1 :]) as (url, process):
        run, rounds = asyncio.run(measure(url, process, arguments))
    report(run, rounds)
    sys.exit(bool(run.failures))


if __name__ == "__main__":
    main()
