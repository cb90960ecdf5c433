"""Downloads that clients ask for, as streams of progress."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from stoker.checkpoint import store
from stoker.protocol.stored import PullProgress

_MAX_AT_ONCE = 2  # the others wait, on no thread that requests need
_MAX_UNREAD = 256  # events, past which only a change of status is kept

_THREADS = ThreadPoolExecutor(_MAX_AT_ONCE, "stoker-pull")


class _CancelledError(BaseException):
    """Raised into a download, past any handler that would retry it."""


async def pull_model(name: str) -> AsyncGenerator[PullProgress, None]:
    """Closing it stops the download, which the next pull resumes."""
    loop, is_closed = asyncio.get_running_loop(), threading.Event()
    events: asyncio.Queue[PullProgress | None] = asyncio.Queue()
    last_status = ""

    def on_progress(event: PullProgress) -> None:
        nonlocal last_status
        if is_closed.is_set():
            raise _CancelledError
        if events.qsize() < _MAX_UNREAD or event.status != last_status:
            last_status = event.status
            loop.call_soon_threadsafe(events.put_nowait, event)

    download = asyncio.wrap_future(_THREADS.submit(store.pull, name, on_progress))
    download.add_done_callback(lambda _: events.put_nowait(None))
    try:
        while event := await events.get():
            yield event
        await download
    finally:
        is_closed.set()
        download.cancel()
