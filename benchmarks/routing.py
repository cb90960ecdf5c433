"""Two real workers behind each router: time to first token in chats, and the latency added.

python benchmarks/routing.py [MODEL] [--rounds N] [--only chats|overhead]
"""

import argparse
import asyncio
import json
import random
import re
import secrets
import statistics
import time
from contextlib import ExitStack, contextmanager
from pydoc_data.topics import topics

import aiohttp
import contenders

MODEL = "model"  # the name that the workers serve
CACHE_TOKENS = 8192  # in each worker; the chats grow to about 16,000 together
NUM_CHATS, NUM_TURNS, CONCURRENCY = 12, 10, 2
SYSTEM_WORDS, DOCUMENT_WORDS, QUESTION_WORDS, ANSWER_TOKENS = 60, 850, 10, 8
WORDS = re.findall(r"[a-z]+", " ".join(topics.values()))

KEYED = "--fleet-key", secrets.token_hex(24)  # with which KV blocks move

ROUTERS = {
    "Stoker, cache-aware": lambda workers: contenders.stoker_router(workers, *KEYED),
    "Stoker, round-robin": lambda workers: contenders.stoker_router(
        workers, *KEYED, "--policy", "round-robin"
    ),
    "sglang-router, cache_aware": contenders.sglang_router,
}


def prose(rng, num_words):
    start = rng.randrange(len(WORDS) - num_words)
    return f"{rng.getrandbits(16)} " + " ".join(WORDS[start : start + num_words])


@contextmanager
def fresh_workers(model):
    flags = ["--threads", "1", "--kv-cache-tokens", str(CACHE_TOKENS), "--served-model-name", MODEL]
    with ExitStack() as stack:
        yield [stack.enter_context(contenders.stoker(model, *flags, *KEYED)) for _ in range(2)]


async def chat(session, url, messages, max_tokens):
    """Seconds to the first token, the answer, and the usage."""
    body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started_at, seconds, text = time.perf_counter(), None, ""
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if line.startswith(b"data: {"):
                seconds = seconds or time.perf_counter() - started_at
                chunk = json.loads(line[5:])
                text += "".join(choice["delta"]["content"] for choice in chunk["choices"])
    return seconds, text, chunk["usage"]


async def take_turns(url, seed, num_turns, before_turn=None, scale=1):
    """Every chat takes its next turn, in a new order each time. `scale` is the documents'."""
    rng = random.Random(seed)
    system = {"role": "system", "content": prose(rng, SYSTEM_WORDS)}
    chats = [[system] for _ in range(NUM_CHATS)]
    slots, results = asyncio.Semaphore(CONCURRENCY), []

    async def take_turn(messages, text):
        async with slots:
            messages.append({"role": "user", "content": text})
            seconds, answer, usage = await chat(session, url, messages, ANSWER_TOKENS)
            messages.append({"role": "assistant", "content": answer})
            results.append((seconds, usage))

    async with aiohttp.ClientSession() as session:
        for turn in range(num_turns):
            if before_turn:
                await before_turn(turn)
            num_words = QUESTION_WORDS if turn else round(DOCUMENT_WORDS * scale)
            order = rng.sample(chats, NUM_CHATS)
            await asyncio.gather(*(take_turn(each, prose(rng, num_words)) for each in order))
    return results


async def run_chats(url, seed):
    """First turns count too."""
    results = await take_turns(url, seed, NUM_TURNS)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for _, usage in results)
    hit_rate = cached / sum(usage["prompt_tokens"] for _, usage in results)
    final_tokens = sum(usage["total_tokens"] for _, usage in results[-NUM_CHATS:])
    return statistics.mean(seconds for seconds, _ in results), hit_rate, final_tokens


def chats(model, rounds, names):
    means = {name: [] for name in names}
    for seed in range(rounds):
        for name in names:
            with fresh_workers(model) as workers, ROUTERS[name](workers) as router:
                mean, hit_rate, tokens = asyncio.run(run_chats(router.url, seed))
            means[name].append(mean)
            print(
                f"{name}: mean TTFT {mean:.3f} s, {hit_rate:.1%} cached, {tokens} tokens of chats"
            )
    for name, values in means.items():
        print(f"{name}, over all rounds: {statistics.mean(values):.3f} s")


async def time_paths(urls, num_words):
    """The same cached prompt by each path in turn, so that drift hits all alike."""
    messages = [{"role": "user", "content": prose(random.Random(0), num_words)}]
    times = {url: [] for url in urls}
    async with aiohttp.ClientSession() as session:
        for _ in range(300):
            for url in urls:
                seconds, _, usage = await chat(session, url, messages, 1)
                times[url].append(seconds)
    return [statistics.median(values) for values in times.values()], usage["prompt_tokens"]


def overhead(model, rounds):
    with fresh_workers(model) as workers, contenders.stoker_router(workers[:1], *KEYED) as router:
        for _ in range(rounds):
            (direct, routed), tokens = asyncio.run(time_paths([workers[0].url, router.url], 900))
            print(
                f"A {tokens}-token chat, at the median: {1000 * direct:.1f} ms direct, and "
                f"{1000 * (routed - direct):.1f} ms more through the router"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["chats", "overhead"])
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    arguments = parser.parse_args()
    if arguments.only != "chats":
        overhead(arguments.model, arguments.rounds)
    if arguments.only != "overhead":
        chats(arguments.model, arguments.rounds, arguments.routers)
