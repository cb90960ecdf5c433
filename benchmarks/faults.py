"""Three workers, found through etcd, answer requests while they and etcd are killed and frozen.

python benchmarks/faults.py [--model M] [--requests N] [--concurrency N] [--faults NAME...]

One worker only prefills. All move KV blocks, and some are struck in mid-transfer.
Needs `etcd` on PATH. Exits with 1 if a request fails, an answer differs from the undisturbed one,
or a worker is taken out too late.
"""

import argparse
import asyncio
import itertools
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
from fault_clients import Clients, ask
from fault_fleet import Fleet
from fault_transfers import Cutter

WORDS = re.findall(r"[a-z]+", " ".join(topics.values()))
REPEATS = 10  # of each prompt, half of them streamed
OUT_WITHIN_SECONDS = {"killed": 2, "frozen": 10}
REQUEST_SECONDS = 300
DOCUMENT_TOKENS = 384  # with which every fifth prompt begins


def make_bodies(count, max_tokens, tokens):
    """The first is long. `tokens` are those of some text."""
    rng, bodies = random.Random(0), []
    for number in range(count):
        start = rng.randrange(len(WORDS) - 20)
        text = " ".join(WORDS[start : start + rng.randint(4, 20)])
        prompt = (
            {"messages": [{"role": "user", "content": text}]} if number % 2 else {"prompt": text}
        )
        if number % 5 == 0:
            prompt = {"prompt": tokens[:DOCUMENT_TOKENS] + rng.sample(tokens, 8)}
        settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        bodies.append(prompt | settings | {"max_tokens": max_tokens})
    return bodies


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


PLAIN_FAULTS = [
    kill_and_restart,
    freeze_and_thaw,
    drain_and_replace,
    kill_and_replace_while_etcd_is_down,
    freeze_one_and_kill_another,
    restart_etcd_without_its_data,
]
TRANSFER_FAULTS = {
    f"{verb}_{victim}": (victim, blow)
    for victim in ("source", "puller", "prefiller", "donor", "heir")
    for verb, blow in (("kill", signal.SIGKILL), ("freeze", signal.SIGSTOP))
}
FAULTS = {fault.__name__: fault for fault in PLAIN_FAULTS} | TRANSFER_FAULTS


async def undisturbed(session, url, bodies, concurrency):
    slots = asyncio.Semaphore(concurrency)

    async def case(body):
        async with slots:
            answer = await ask(session, url, body, stream=False)
        assert len(answer[1]) == body["max_tokens"], answer
        return body, answer

    return await asyncio.gather(*map(case, bodies))


async def disturb(fleet, clients, cutter, arguments, dealt):
    """Each fault at least once, and then in turn for as long as requests remain."""
    for name in itertools.cycle(arguments.faults):
        if clients.num_sent >= arguments.requests and len(dealt) >= len(arguments.faults):
            return
        print(f"At request {clients.num_sent}: {name.replace('_', ' ')}", flush=True)
        await (cutter.cut(*FAULTS[name]) if name in TRANSFER_FAULTS else FAULTS[name](fleet))
        dealt.append(name)
        await clients.settle()


async def make_cases(session, url, arguments):
    async with session.post(f"{url}/tokenize", json={"prompt": " ".join(WORDS[:500])}) as response:
        tokens = (await response.json())["tokens"]
    bodies = make_bodies(max(arguments.requests // REPEATS, 2), arguments.max_tokens, tokens)
    return await undisturbed(session, url, bodies, arguments.concurrency)


async def run(arguments, folder):
    timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout) as session:
        with closing(Fleet(session, arguments.model, folder, arguments.bandwidth)) as fleet:
            await fleet.start()
            cases = await make_cases(session, fleet.workers[0].url, arguments)
            clients, dealt = Clients(session, fleet.router.url, cases), []
            cutter = Cutter(fleet, clients, cases[0])
            await cutter.measure()

            def is_done():
                has_enough = clients.num_sent >= arguments.requests
                return has_enough and len(dealt) >= len(arguments.faults)

            started_at = time.monotonic()
            load = asyncio.create_task(clients.run(arguments.concurrency, is_done))
            faults = asyncio.create_task(disturb(fleet, clients, cutter, arguments, dealt))
            await asyncio.wait([load, faults], return_when=asyncio.FIRST_COMPLETED)
            if faults.done():
                faults.result()
            faults.cancel()  # one that is under way has no requests left to disturb
            await load
            await clients.settle()
            seconds = time.monotonic() - started_at
            print(f"\n{clients.num_sent} requests and {len(dealt)} faults in {seconds:.0f} s")
            kinds = ", ".join(f"{count} {kind}" for kind, count in cutter.num_cut.items())
            print(f"Transfers cut: {cutter.num_cut.total()} ({kinds})")
            num_pulled = await fleet.total(fleet.router, "stoker_router_moved_tokens_total")
            print(f"Cached tokens that the router had workers pull: {num_pulled}")
            num_moved = await fleet.total(fleet.router, "stoker_router_failures_total")
            return report(clients, fleet.seconds_to_out, num_moved, arguments.timed)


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
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument(
        "--bandwidth", type=float, default=20, help="MB/s, at which a transfer can be seen"
    )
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
