"""A pull's progress on the standard error: a bar for each file at a terminal, or else lines."""

import sys
import time
from typing import Any

from tqdm import tqdm

from stoker.protocol.stored import PullProgress
from stoker.tools.store.tables import one_line
from stoker.utils.units import format_bytes

_LINE_SECONDS = 10
_UNSHOWN = ("pulling manifest", "writing manifest", "success")  # steps for Ollama's clients
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {rate_fmt}, {remaining} left"


class ProgressDisplay:
    def __init__(self) -> None:
        self._status = ""
        self._bar: tqdm[Any] | None = None
        self._printed_at = 0.0

    def show(self, event: PullProgress) -> None:
        if is_new := event.status != self._status:
            self.close()
            self._status = event.status
        text, done = one_line(event.status), event.completed or 0
        if event.total is None:
            if event.status not in _UNSHOWN:
                print(text, file=sys.stderr)
        elif sys.stderr.isatty():
            if self._bar is None:  # what an earlier pull brought does not count towards the rate
                units: Any = {"unit": "iB", "unit_scale": True, "unit_divisor": 1024}
                self._bar = tqdm(
                    desc=text, total=event.total, initial=done, bar_format=_BAR, **units
                )
            self._bar.update(done - self._bar.n)
        elif is_new or time.monotonic() > self._printed_at + _LINE_SECONDS:
            self._printed_at = time.monotonic()
            share = 100 * done // max(event.total, 1)
            print(f"{text}: {share}% of {format_bytes(event.total)}", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
