"""Ending a model's thread, which cannot be interrupted in the middle of a step."""

import atexit
import threading

_JOIN_SECONDS = 2


def join_briefly(thread: threading.Thread) -> None:
    thread.join(_JOIN_SECONDS)
    if thread.is_alive():  # Python must not be taken down around a step that still runs
        atexit.register(thread.join)
