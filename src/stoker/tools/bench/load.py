"""Sends completions and times their streams."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from stoker.protocol.errors import StokerError, connection_failure, first_line
from stoker.tools.bench.workload import Workload
from stoker.tools.server_client import first_language_model

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


@dataclass
class Timing:
    """One request's measurements. Times are from time.perf_counter."""

    sent_at: float
    chunk_times: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Run:
    model: str
    seconds: float
    timings: list[Timing]


async def run_load(url: str, workload: Workload, model: str | None, api_key: str | None) -> Run:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
    ) as session:
        model = model or await _first_model(session, base)
        rng = random.Random(workload.seed)
        bodies = [workload.body(model, rng) for _ in range(workload.num_prompts)]
        slots = asyncio.Semaphore(workload.max_concurrency)

        async def send(body: dict[str, Any], delay: float) -> Timing:
            await asyncio.sleep(delay)
            async with slots:
                return await _time_request(session, f"{base}/v1/completions", body)

        delays = workload.arrival_times(rng)
        started_at = time.perf_counter()
        timings = await asyncio.gather(*map(send, bodies, delays))
        return Run(model, time.perf_counter() - started_at, timings)


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/v1/models") as response:
            if response.status != 200:
                raise StokerError(f"{base}/v1/models answered {await _failure(response)}")
            name = first_language_model(await response.read())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StokerError(f"cannot reach {base}: {connection_failure(error)}") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        name = None
    if name is None:
        raise StokerError(f"{base}/v1/models lists no language model; name one with --model")
    return name


async def _time_request(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    timing = Timing(time.perf_counter())
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                timing.error = await _failure(response)
                return timing
            is_finished = False
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    is_finished |= _record(timing, msgspec.json.decode(line[5:], type=_Chunk))
    except msgspec.DecodeError as error:
        timing.error = f"the stream holds a malformed event: {error}"
        return timing
    except (aiohttp.ClientError, TimeoutError) as error:
        timing.error = first_line(error)
        return timing
    if not is_finished:
        timing.error = timing.error or "the stream ended before its last token"
    # Without a usage report, a chunk counts as a token.
    timing.prompt_tokens = timing.prompt_tokens or len(body["prompt"])
    timing.output_tokens = timing.output_tokens or len(timing.chunk_times)
    return timing


def _record(timing: Timing, chunk: _Chunk) -> bool:
    """Returns whether the chunk ends the answer."""
    if chunk.error:
        timing.error = str(chunk.error)
    if chunk.usage is not None:
        timing.prompt_tokens = chunk.usage.prompt_tokens or 0
        timing.output_tokens = chunk.usage.completion_tokens or 0
    if not chunk.choices:
        return False
    choice = chunk.choices[0]
    # Some servers end with a chunk that holds only the reason.
    if choice.text or not choice.finish_reason or not timing.chunk_times:
        timing.chunk_times.append(time.perf_counter())
    return bool(choice.finish_reason)


async def _failure(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    return f"HTTP {response.status}: {' '.join(text.split())[:300]}"
