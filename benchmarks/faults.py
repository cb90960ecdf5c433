"""Three workers, found through etcd, answer requests while they and etcd are killed and frozen.

python benchmarks/faults.py [--model M] [--requests N] [--concurrency N] [--logs DIR]

Needs `etcd` on PATH. Exits with 1 if a request fails, an answer differs from the undisturbed one,
or a worker is taken out too late.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import aiohttp
from fault_fleet import Fleet

WORDS = re.findall(r"[a-z]+", " ".join(topics.values()))
REPEATS = 10  # of each prompt, half of them streamed
OUT_WITHIN_SECONDS = {"killed": 2, "frozen": 10}
REQUEST_SECONDS = 300


def make_bodies(count, max_tokens):
    rng, bodies = random.Random(0), []
    for number in range(count):
        start = rng.randrange(len(WORDS) - 20)
        text = " ".join(WORDS[start : start + rng.randint(4, 20)])
        prompt = (
            {"messages": [{"role": "user", "content": text}]} if number % 2 else {"prompt": text}
        )
        settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        bodies.append(prompt | settings | {"max_tokens": max_tokens})
    return bodies


async def ask(session, url, body, stream):
    """The text, its tokens and the reasons for its end. Raises if the request fails."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    async with session.post(url + path, json=body | {"stream": stream}) as response:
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
        self.num_sent = 0
        self.failures, self.differences, self.seconds = [], [], []

    async def run(self, concurrency, is_done):
        await asyncio.gather(*(self._client(is_done) for _ in range(concurrency)))

    async def _client(self, is_done):
        while not is_done():
            lap, position = divmod(self.num_sent, len(self._cases))
            self.num_sent += 1
            body, expected = self._cases[position]
            stream, sent_at = (lap + position // 2) % 2 == 0, time.monotonic()
            try:
                answer = await ask(self._session, self._url, body, stream)
            except Exception as error:
                self.failures.append(repr(error))
                await asyncio.sleep(0.1)
            else:
                self.seconds.append(time.monotonic() - sent_at)
                if answer != expected:
                    self.differences.append(f"{answer} instead of {expected}")


async def kill_and_restart(fleet):
    worker = await fleet.strike(signal.SIGKILL)
    await fleet.start_worker(worker.port)


async def freeze_and_thaw(fleet):
    worker = await fleet.strike(signal.SIGSTOP)
    await fleet.thaw(worker)


async def drain_and_replace(fleet):
    worker = await fleet.strike(signal.SIGTERM)
    await fleet.start_worker()
    if status := await asyncio.to_thread(worker.process.wait):
        raise RuntimeError(f"a drained worker exited with {status}")


async def kill_and_replace_while_etcd_is_down(fleet):
    fleet.kill_etcd()
    await fleet.strike(signal.SIGKILL)
    await fleet.start_etcd()
    await fleet.start_worker()


async def freeze_one_and_kill_another(fleet):
    frozen, _ = await asyncio.gather(fleet.strike(signal.SIGSTOP), fleet.strike(signal.SIGKILL))
    frozen.process.kill()
    await asyncio.gather(fleet.start_worker(), fleet.start_worker())


async def restart_etcd_without_its_data(fleet):
    fleet.kill_etcd(lose_data=True)
    await fleet.start_etcd()
    await fleet.strike(signal.SIGKILL)
    await fleet.start_worker()


FAULTS = [
    kill_and_restart,
    freeze_and_thaw,
    drain_and_replace,
    kill_and_replace_while_etcd_is_down,
    freeze_one_and_kill_another,
    restart_etcd_without_its_data,
]


async def undisturbed(session, url, bodies, concurrency):
    slots = asyncio.Semaphore(concurrency)

    async def case(body):
        async with slots:
            answer = await ask(session, url, body, stream=False)
        assert len(answer[1]) == body["max_tokens"], answer
        return body, answer

    return await asyncio.gather(*map(case, bodies))


async def disturb(fleet, clients, num_requests, dealt):
    """Each fault at least once, and then in turn for as long as requests remain."""
    for fault in itertools.cycle(FAULTS):
        if clients.num_sent >= num_requests and len(dealt) >= len(FAULTS):
            return
        print(f"At request {clients.num_sent}: {fault.__name__.replace('_', ' ')}", flush=True)
        await fault(fleet)
        dealt.append(fault)
        await asyncio.sleep(1)


async def run(arguments, folder):
    timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout) as session:
        with closing(Fleet(session, arguments.model, folder)) as fleet:
            await fleet.start(num_workers=3)
            bodies = make_bodies(max(arguments.requests // REPEATS, 2), arguments.max_tokens)
            cases = await undisturbed(session, fleet.workers[0].url, bodies, arguments.concurrency)
            clients, dealt = Clients(session, fleet.router.url, cases), []

            def is_done():
                has_enough = clients.num_sent >= arguments.requests
                return has_enough and len(dealt) >= len(FAULTS)

            started_at = time.monotonic()
            load = asyncio.create_task(clients.run(arguments.concurrency, is_done))
            faults = asyncio.create_task(disturb(fleet, clients, arguments.requests, dealt))
            await asyncio.wait([load, faults], return_when=asyncio.FIRST_COMPLETED)
            if faults.done():
                faults.result()
            faults.cancel()  # one that is under way has no requests left to disturb
            await load
            seconds = time.monotonic() - started_at
            print(f"\n{clients.num_sent} requests and {len(dealt)} faults in {seconds:.0f} s")
            return report(clients, fleet.seconds_to_out, await fleet.num_moved(), arguments.timed)


def report(clients, seconds_to_out, num_moved, is_timed):
    """Returns whether all was well."""
    for problem in (clients.failures + clients.differences)[:10]:
        print(problem)
    print(f"Failed: {len(clients.failures)}; different: {len(clients.differences)}")
    print(f"Times that the router moved a request: {num_moved}")
    if times := sorted(clients.seconds):
        print(
            f"A request took {times[len(times) // 2]:.2f} s at the median, {times[-1]:.2f} at most"
        )
    is_well = not (clients.failures or clients.differences) and num_moved > 0
    for blow, times in seconds_to_out.items():
        print(f"{len(times)} {blow}: out after {min(times):.2f} to {max(times):.2f} s")
        if is_timed and max(times) > OUT_WITHIN_SECONDS.get(blow, max(times)):
            print(f"That is later than {OUT_WITHIN_SECONDS[blow]} s")
            is_well = False
    return is_well


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000, help="more, if faults remain")
    parser.add_argument("--concurrency", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--timed", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the processes' logs")
    arguments = parser.parse_args()
    if not shutil.which("etcd"):
        sys.exit("etcd is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        try:
            is_well = asyncio.run(run(arguments, Path(folder)))
        finally:
            if arguments.logs:
                shutil.copytree(Path(folder, "logs"), arguments.logs, dirs_exist_ok=True)
    sys.exit(not is_well)


if __name__ == "__main__":
    main()
