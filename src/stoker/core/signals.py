"""Ending a server on SIGTERM or Ctrl-C."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05
_EXIT_SECONDS = 5


def exit_soon() -> None:
    """For a command that has shut down: a thread stuck in a model must not keep it from ending."""

    def leave() -> None:
        logger.warning("Exiting without waiting for a step that has not ended")
        os._exit(0)

    timer = threading.Timer(_EXIT_SECONDS, leave)
    timer.daemon = True
    timer.start()


@contextmanager
def until_signalled() -> Iterator[None]:
    """SIGTERM and Ctrl-C both end the block, quietly. Only the main thread can be signalled."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    main_thread, earlier_hook = threading.get_ident(), sys.unraisablehook

    def signal_again(lost: "sys.UnraisableHookArgs") -> None:
        # Python drops an interrupt that lands in a finaliser, as during a garbage collection.
        if lost.exc_type is KeyboardInterrupt:
            again = (main_thread, signal.SIGTERM)
            threading.Timer(_RETRY_SECONDS, signal.pthread_kill, again).start()
        else:
            earlier_hook(lost)

    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = signal_again
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        sys.unraisablehook = earlier_hook
        signal.signal(signal.SIGTERM, earlier_handler)
