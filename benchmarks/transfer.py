"""KV transfer between two real workers of one thread each.

python benchmarks/transfer.py [MODEL] [--rounds N] [--only move|hot|restart|roles]

move: a prefix that the other worker holds, against computing it.
hot: one prefix under Poisson arrivals. restart: chats through a rolling restart.
roles: the gaps between tokens while long prompts arrive, with and without --role.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import aiohttp
import contenders
import numpy as np
from routing import ANSWER_TOKENS, KEYED, MODEL, NUM_CHATS, chat, prose, take_turns

ROUTERS = {
    "Stoker": lambda workers: contenders.stoker_router(workers, *KEYED),
    "Stoker without transfer": lambda workers: contenders.stoker_router(workers, *KEYED),
    "sglang-router": contenders.sglang_router,
    # By default, it leaves a prefix on one worker until that has 64 more requests than another.
    "sglang-router, tuned": lambda workers: contenders.sglang_router(
        workers, "--balance-abs-threshold", "2"
    ),
}
QUESTION_WORDS = 40
RESTART_TURNS, NUM_TURNS = (2, 5), 8  # a worker has three turns to come back


def worker(settings, *flags, port=None):
    common = "--threads", "1", "--kv-cache-tokens", "32768", "--served-model-name", MODEL
    return contenders.stoker(settings.model, *common, *KEYED, *flags, port=port)


def flags_for(router_name):
    return ("--kv-transfer-bandwidth", "0") if "without" in router_name else ()


@contextmanager
def fleet(settings, start_router, *flags_of_each):
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(settings, *flags)) for flags in flags_of_each]
        yield workers, stack.enter_context(start_router(workers))


def random_prompt(rng, length):
    return [rng.randrange(100, 300) for _ in range(length)]


def move(settings):
    """Round-robin sends the same prompt to one worker, and then to the other."""

    def round_robin(workers):
        return contenders.stoker_router(workers, *KEYED, "--policy", "round-robin")

    times = []
    with fleet(settings, round_robin, (), ()) as (_, router):
        for seed in range(settings.rounds):
            body = {"prompt": random_prompt(random.Random(seed), settings.tokens), "max_tokens": 1}
            answers, seconds = [], []
            for _ in range(2):
                began_at = time.perf_counter()
                answers.append(router.post("/v1/completions", **body, temperature=0, logprobs=20))
                seconds.append(time.perf_counter() - began_at)
                time.sleep(0.1)  # for its events to reach the router
            computed, moved = answers
            assert moved["choices"] == computed["choices"], "the logprobs differ"
            cached = moved["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert cached >= settings.tokens - 32, "the prefix did not move"
            print(f"computed in {seconds[0]:.3f} s; {cached} tokens moved in {seconds[1]:.3f} s")
            times.append(seconds)
    computed, moved = np.median(times, axis=0)
    print(f"Moved, the first token comes {computed / moved:.1f} times sooner, with equal logprobs")


def questions(settings, seed):
    """Conversations that share a system prompt of about `--tokens`."""
    rng = random.Random(seed)
    system = {"role": "system", "content": prose(rng, round(settings.tokens * 0.92))}
    while True:
        yield [system, {"role": "user", "content": prose(rng, QUESTION_WORDS)}]


async def capacity(url, conversations, seconds):
    """Requests a second that one worker answers, four at a time."""
    async with aiohttp.ClientSession() as session:
        await chat(session, url, next(conversations), 1)
        began_at, count = time.perf_counter(), 0
        while time.perf_counter() < began_at + seconds:
            batch = (chat(session, url, next(conversations), ANSWER_TOKENS) for _ in range(4))
            count += len(await asyncio.gather(*batch))
    return count / (time.perf_counter() - began_at)


async def arrivals(send, rate, seconds, rng):
    """Calls `send` at the times of a Poisson process, and returns all its results."""
    times = sorted(rng.uniform(0, seconds) for _ in range(max(round(rate * seconds), 1)))

    async def send_at(delay):
        await asyncio.sleep(delay)
        return await send()

    return await asyncio.gather(*map(send_at, times))


async def hot_run(url, conversations, rate, seconds, seed):
    """One request has brought the prefix to one worker beforehand."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        def send():
            return chat(session, url, next(conversations), ANSWER_TOKENS)

        await send()
        results = await arrivals(send, rate, seconds, random.Random(seed))
    return statistics.mean(first_token for first_token, _, _ in results)


def hot(settings):
    with worker(settings) as one:
        most = asyncio.run(capacity(one.url, questions(settings, -1), settings.seconds / 4))
    print(f"One worker answers {most:.2f} requests a second")
    means = defaultdict(list)
    for seed in range(settings.rounds):
        for name in settings.routers:
            with fleet(settings, ROUTERS[name], *[flags_for(name)] * 2) as (_, router):
                for number, load in enumerate(settings.loads):
                    conversations = questions(settings, f"{seed} {number}")
                    run = hot_run(
                        router.url, conversations, 2 * most * load, settings.seconds, seed
                    )
                    means[f"{name}, at {load:.0%} of both workers"].append(asyncio.run(run))
    report("Mean TTFT with one hot prefix", means)


class Restarter:
    """Stops a worker with SIGTERM and starts another on its port, as a rolling update does."""

    def __init__(self, settings, name, router, stack):
        self._settings, self._name, self._router, self._stack = settings, name, router, stack

    def restart(self, old):
        # It does not watch its workers closely, so it is told, as its service discovery would.
        is_told = self._name.startswith("sglang")
        if is_told:
            self._router.request("DELETE", f"/workers/{self._listed(old)['id']}")
            while self._listed(old):
                time.sleep(0.01)
        old.process.terminate()
        old.process.wait()
        port = int(old.url.rpartition(":")[2])
        self._stack.enter_context(worker(self._settings, *flags_for(self._name), port=port))
        if is_told:
            self._router.post("/workers", url=old.url)
        while not (entry := self._listed(old)) or not entry.get("healthy", entry.get("is_healthy")):
            time.sleep(0.05)

    def _listed(self, worker):
        listed = self._router.request("GET", "/workers")["workers"]
        return next((each for each in listed if each["url"] == worker.url), None)


async def restart_run(url, workers, restarter, settings, seed):
    restarts = dict(zip(RESTART_TURNS, workers, strict=True))
    running = []

    async def before_turn(turn):
        if turn in restarts:
            await asyncio.gather(*running)
            running.append(
                asyncio.create_task(asyncio.to_thread(restarter.restart, restarts[turn]))
            )

    results = await take_turns(url, seed, NUM_TURNS, before_turn, settings.tokens / 2000)
    await asyncio.gather(*running)
    return [seconds for seconds, _ in results]


def restart(settings):
    during, whole = defaultdict(list), defaultdict(list)
    for seed in range(settings.rounds):
        for name in settings.routers:
            with (
                fleet(settings, ROUTERS[name], *[flags_for(name)] * 2) as (workers, router),
                ExitStack() as stack,
            ):
                restarter = Restarter(settings, name, router, stack)
                times = asyncio.run(restart_run(router.url, workers, restarter, settings, seed))
            during[name].append(statistics.mean(times[RESTART_TURNS[0] * NUM_CHATS :]))
            whole[name].append(statistics.mean(times))
    report("Mean TTFT from the first restart on", during)
    report("Mean TTFT with the first turns too", whole)


async def stream(session, url, prompt, max_tokens):
    """When it was sent, and when each token came."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    body |= {"stream": True, "temperature": 1, "seed": 0, "return_token_ids": True}
    times = [time.perf_counter()]
    async with session.post(f"{url}/v1/completions", json=body) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if line.startswith(b"data: {"):
                times += [time.perf_counter()] * len(
                    json.loads(line[5:])["choices"][0]["token_ids"]
                )
    assert len(times) == max_tokens + 1
    return times


async def documents(session, url, settings, rng):
    """Every prompt is long. Six clients each ask about two documents, starting a second apart."""

    async def client(number):
        await asyncio.sleep(number * settings.seconds / 20)
        prompts = [random_prompt(rng, settings.tokens) for _ in range(2)]
        return [await stream(session, url, each, settings.tokens // 10) for each in prompts]

    answers = [each for own in await asyncio.gather(*map(client, range(6))) for each in own]
    return answers, answers


async def chats_and_documents(session, url, settings, rng):
    """Four clients stream answers to short prompts, while a long one arrives every 5 s."""
    ends_at = time.perf_counter() + settings.seconds

    async def client():
        answers = []
        while time.perf_counter() < ends_at:
            prompt = random_prompt(rng, 32)
            answers.append(await stream(session, url, prompt, settings.tokens // 10))
        return answers

    def send_long():
        return stream(session, url, random_prompt(rng, settings.tokens), ANSWER_TOKENS)

    long, *chats = await asyncio.gather(
        arrivals(send_long, 0.2, settings.seconds, rng), *(client() for _ in range(4))
    )
    return [each for own in chats for each in own], long


async def roles_run(url, workload, settings, seed):
    async with aiohttp.ClientSession() as session:
        streams, long = await workload(session, url, settings, random.Random(seed))
    gaps = [b - a for times in streams for a, b in pairwise(times[1:])]
    seconds = max(times[-1] for times in streams) - min(times[0] for times in streams)
    return {
        "p99 gap, s": np.percentile(gaps, 99),
        "median gap, s": np.median(gaps),
        "streamed tokens a second": (len(gaps) + len(streams)) / seconds,
        "long prompts' mean TTFT, s": statistics.mean(times[1] - times[0] for times in long),
    }


def roles(settings):
    arms = {"no roles": ((), ()), "roles": (("--role", "prefill"), ("--role", "decode"))}
    figures = defaultdict(lambda: defaultdict(list))
    for seed in range(settings.rounds):
        for name, flags in arms.items():
            with fleet(settings, ROUTERS["Stoker"], *flags) as (_, router):
                # In this order, since an engine that has had short requests paces its steps.
                for workload in (documents, chats_and_documents):
                    run = roles_run(router.url, workload, settings, f"{seed} {workload.__name__}")
                    for title, value in asyncio.run(run).items():
                        figures[title][f"{workload.__name__}, {name}"].append(value)
    for title, rows in figures.items():
        report(title, dict(sorted(rows.items())))


def report(title, rows):
    print(f"\n| {title} | Mean | Each round |\n|---|---|---|")
    for name, values in rows.items():
        each = ", ".join(f"{value:.3f}" for value in values)
        print(f"| {name} | {statistics.mean(values):.3f} | {each} |", flush=True)


if __name__ == "__main__":
    parts = move, hot, restart, roles
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[part.__name__ for part in parts])
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument("--tokens", type=int, default=2000, help="in a prefix or a long prompt")
    parser.add_argument("--seconds", type=float, default=20, help="of arrivals, in each run")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.3, 0.6])
    arguments = parser.parse_args()
    for part in parts:
        if not arguments.only or part.__name__ in arguments.only:
            part(arguments)
