"""Earlier messages, for the Up key. They are prompts, so only their owner may read the file."""

import fcntl
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from prompt_toolkit.history import History

from stoker.tools.chat.conversation import notify

MAX_ENTRIES = 1000
_MAX_ENTRY_LENGTH = 2**14  # a pasted document is not worth recalling, nor leaving on disk
_VERSION = 1  # of a line, which is a JSON object


def history_path() -> Path | None:
    """None if there is no home folder."""
    with suppress(RuntimeError):
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        return Path(state, "stoker", "chat_history.jsonl").expanduser()
    return None


class ChatHistory(History):
    """With no path, it lasts only as long as the chat. Chats that run at once share the file."""

    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self.path = path

    def load_history_strings(self) -> Iterable[str]:
        lines: list[bytes] = []
        if self.path is not None and os.path.isfile(self.path):  # noqa: PTH113 (never raises)
            with self._errors(), _opened(self.path) as file:
                file.seek(0)
                if len(lines := file.read().splitlines()) > MAX_ENTRIES:
                    lines = lines[-MAX_ENTRIES:]
                    file.truncate(0)
                    file.writelines(line + b"\n" for line in lines)
        return [text for line in reversed(lines) if (text := _text(line))]

    def store_string(self, string: str) -> None:
        # As in a shell, a leading space keeps a line out.
        if self.path is None or string.startswith(" ") or len(string) > _MAX_ENTRY_LENGTH:
            return
        with self._errors():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with _opened(self.path) as file:
                file.write(json.dumps({"version": _VERSION, "text": string}).encode() + b"\n")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            notify(f"(history is not kept in {self.path}: {error.strerror})")
            self.path = None


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # it may be a link to /dev/null
            os.fchmod(file.fileno(), 0o600)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _text(line: bytes) -> str | None:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        entry = json.loads(line)
        if entry["version"] == _VERSION and isinstance(text := entry["text"], str):
            return text
    return None
