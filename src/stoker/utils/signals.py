"""Ending a server on SIGTERM or Ctrl-C."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

# A signal may land on any thread, as it does when a stopped process continues, and Python then acts
# on it only once the main thread wakes. So that thread never waits longer than this.
WAKE_SECONDS = 1.0
_RETRY_SECONDS = 0.05
_EXIT_SECONDS = 5


@contextmanager
def until_signalled(must_exit: bool = False, status: int = 0) -> Iterator[None]:
    """SIGTERM and Ctrl-C both end the block, quietly. Only the main thread can be signalled.

    With `must_exit`, the process then ends soon: with `status`, if a thread is stuck in a model.
    """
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
        yield
    except KeyboardInterrupt:
        if must_exit:
            timer = threading.Timer(_EXIT_SECONDS, _exit_now, [status])
            timer.daemon = True
            timer.start()
    finally:
        sys.unraisablehook = earlier_hook
        signal.signal(signal.SIGTERM, earlier_handler)


def _exit_now(status: int) -> None:
    logger.warning("Exiting without waiting for a step that has not ended")
    os._exit(status)
