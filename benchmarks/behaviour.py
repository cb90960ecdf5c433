"""Start-up, memory, the prefix and disk caches, idling, Python's share, speculation and contention.

python benchmarks/behaviour.py [MODEL] [--only NAME ...]
"""

import argparse
import inspect
import os
import random
import statistics
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import contenders
import psutil

import stoker
from stoker.backends.native.backend import NativeBackend
from stoker.utils import host

SINGLE_STREAM_PAIRS = 12
KV_CACHE_TOKENS = 4096


def timed(call, *args, **kwargs):
    started_at = time.perf_counter()
    result = call(*args, **kwargs)
    return time.perf_counter() - started_at, result


def chat(server, text, max_tokens):
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    return server.post("/v1/chat/completions", **body)


def status_megabytes(server, field):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(field))


def serving(model):
    for backend in ("native", "openvino"):
        started_at = time.perf_counter()
        flags = ["--backend", backend, "--kv-cache-tokens", str(KV_CACHE_TOKENS)]
        with contenders.stoker(model, *flags) as server:
            chat(server, "Hello", 8)
            print(f"{backend}: first answer after {time.perf_counter() - started_at:.1f} s")

            prompt = [random.randrange(1_000, 30_000) for _ in range(2_000)]
            body = {"prompt": prompt, "max_tokens": 1}
            cold, warm = (timed(server.post, "/v1/completions", **body)[0] for _ in range(2))
            print(
                f"{backend}: a 2,000-token prompt takes {cold:.2f} s, then "
                f"{1000 * warm:.0f} ms ({cold / warm:.0f}x sooner)"
            )
            server.measure(16, 128, 16)
            peak = status_megabytes(server, "VmHWM")
            print(f"{backend}: peak memory {peak:.0f} MB, with a {KV_CACHE_TOKENS}-token KV cache")

            time.sleep(1)
            process = psutil.Process(server.process.pid)
            before = sum(process.cpu_times()[:2])
            time.sleep(5)
            print(
                f"{backend}: {(sum(process.cpu_times()[:2]) - before) / 5:.1%} of a core when idle"
            )


def disk(model):
    """The first token of a 4,000-token prompt, when it is new and after a restart."""
    for backend in ("native", "openvino"):
        prompt = [random.randrange(1_000, 30_000) for _ in range(4_000)]
        seconds = []
        with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be in memory
            for _ in range(2):
                flags = ["--backend", backend, "--kv-disk-cache", folder]
                with contenders.stoker(model, *flags) as server:
                    drop_from_page_cache(Path(folder))
                    seconds.append(server.time_first_token(prompt=prompt, max_tokens=1))
        cold, restored = seconds
        print(f"{backend}: {cold:.2f} s, and {restored:.2f} s from disk ({cold / restored:.0f}x)")


def drop_from_page_cache(folder):
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def python_share(model):
    """Of the time that 16 streams take, how much the engine spends outside the kernels."""
    spent = []
    for name in ("forward", "_sample"):

        def timed_call(*args, call=getattr(NativeBackend, name)):  # noqa: B008
            seconds, result = timed(call, *args)
            spent.append(seconds)
            return result

        setattr(NativeBackend, name, timed_call)
    llm = stoker.LLM(model, backend="native")
    prompts = [[random.randrange(1_000, 30_000) for _ in range(128)] for _ in range(16)]
    params = stoker.SamplingParams(
        max_tokens=128, ignore_eos=True, temperature=0.8, top_k=40, top_p=0.95
    )
    spent.clear()
    total, _ = timed(llm.generate, prompts, params, use_tqdm=False)
    print(f"Python's share at 16 streams, in the engine: {1 - sum(spent) / total:.1%}")

    with contenders.stoker(model, "--backend", "native") as server:
        process = psutil.Process(server.process.pid)

        def thread_times():
            return {
                thread.id: thread.user_time + thread.system_time for thread in process.threads()
            }

        before = thread_times()
        seconds = server.measure(16, 128, 128)["seconds"]
        used = sorted(spent - before.get(key, 0) for key, spent in thread_times().items())
        others = sum(used[: -host.usable_cores()])
        print(f"HTTP threads' CPU time, as a share of the duration: {others / seconds:.1%}")


def speculation(model):
    code = inspect.getsource(textwrap.dedent)
    licence = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    clause = licence[licence.index("Subject to the terms") :][:900]
    tasks = {
        "edit code": f"Rename margin to prefix, and reply with the whole function.\n\n{code}",
        "write new prose": "Explain why the sky is blue.",
        "quote prose": f"Repeat this text word for word.\n\n{clause}",
    }
    with (
        contenders.stoker(
            model, "--backend", "native", "--no-speculation", "--no-enable-prefix-caching"
        ) as plain,
        contenders.stoker(model, "--backend", "native", "--no-enable-prefix-caching") as drafting,
    ):
        for name, text in tasks.items():
            gains = []
            for _ in range(5):
                (slow, expected), (fast, actual) = (
                    timed(chat, s, text, 256) for s in (plain, drafting)
                )
                assert actual["choices"] == expected["choices"]
                gains.append(slow / fast)
            usage = actual["usage"]
            print(
                f"speculation, {name} ({usage['prompt_tokens']} in, {usage['completion_tokens']} "
                f"out): {statistics.median(gains):.2f}x, prefill included"
            )
        ratios = []
        for number in range(SINGLE_STREAM_PAIRS):
            order = (plain, drafting) if number % 2 else (drafting, plain)
            seconds = {
                server.url: server.measure(1, 16, 128, seed=number)["seconds"] for server in order
            }
            ratios.append(seconds[plain.url] / seconds[drafting.url])
        print(f"speculation, single stream: {statistics.median(ratios):.3f}x")


def contention(model):
    """A single stream with more threads than cores, and beside a program that takes one core."""
    flags = ["--backend", "native", "--no-speculation", "--threads"]
    cores = host.usable_cores()
    with (
        contenders.stoker(model, *flags, str(cores)) as fitting,
        contenders.stoker(model, *flags, str(4 * cores)) as overloaded,
    ):
        rounds = []
        for _ in range(3):
            seconds = [server.measure(1, 16, 128)["seconds"] for server in (fitting, overloaded)]
            with contenders.running([sys.executable, "-c", "while True: pass"]):
                seconds.append(fitting.measure(1, 16, 128)["seconds"])
            rounds.append([seconds[0] / other for other in seconds[1:]])
    oversubscribed, shared = map(statistics.median, zip(*rounds, strict=True))
    print(f"single stream, 4 threads a core: {oversubscribed:.2f}x; one core busy: {shared:.2f}x")


def main():
    checks = {
        check.__name__: check for check in (serving, disk, python_share, speculation, contention)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    arguments = parser.parse_args()
    for name in arguments.only:
        checks[name](arguments.model)


if __name__ == "__main__":
    main()
