"""Where each row lies in the input and the output. It is on disk, so a batch may exceed memory."""

import logging
import sqlite3
from collections.abc import Iterator
from typing import IO, NamedTuple

from stoker.entrypoints.batch.rows import Line, Row, parse_row, read_lines
from stoker.protocol.errors import RequestError, StokerError

logger = logging.getLogger(__name__)

_MAX_NAMED_KEYS = 10
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE inputs (
        line INTEGER PRIMARY KEY, offset, size, digest, custom_id UNIQUE, first_line, prefix_key
    );
    CREATE INDEX by_digest ON inputs (digest);
    CREATE TABLE outputs (line INTEGER PRIMARY KEY, offset, size);
"""


class Span(NamedTuple):
    offset: int
    size: int


class Entry(NamedTuple):
    line: int
    offset: int
    size: int
    digest: str | None  # None if it cannot be run
    first_line: int | None  # of an earlier row with the same custom_id


class BatchIndex:
    """Raises sqlite3.Error if the temporary folder is full."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._database = sqlite3.connect("")  # a temporary file, which goes with the process
        self._database.executescript(_SCHEMA)
        self.num_rows = self.num_answered = 0

    def close(self) -> None:
        self._database.close()

    def read_input(self) -> None:
        """Refuses a file in which no line is a request."""
        unknown_keys: set[str] = set()
        has_request, first_problem = False, None
        for line in read_lines(self._file, self._name):
            self._add(line, row := parse_row(line.text))
            if row.problem:
                first_problem = first_problem or f"Line {line.number}: {row.problem}"
            has_request |= row.problem is None
            if len(unknown_keys) < _MAX_NAMED_KEYS:
                unknown_keys |= row.unknown_keys
        if first_problem and not has_request:
            raise StokerError(
                f"{self._name} holds no request. Each line must be one JSON object, with "
                f"custom_id, method, url and body. {first_problem}"
            )
        if unknown_keys:
            names = ", ".join(f"{key[:40]!r}" for key in sorted(unknown_keys)[:_MAX_NAMED_KEYS])
            logger.warning("These keys of rows have no effect, being outside `body`: %s", names)

    def line_of(self, digest: str) -> int | None:
        return self._first("SELECT line FROM inputs WHERE digest = ?", digest)

    def add_output(self, line: int, span: Span) -> bool:
        """Returns False, and changes nothing, if that line has an output already."""
        insert = "INSERT OR IGNORE INTO outputs VALUES (?, ?, ?)"
        is_new = self._database.execute(insert, (line, *span)).rowcount == 1
        self.num_answered += is_new
        return is_new

    def forget_outputs(self) -> None:
        self._database.execute("DELETE FROM outputs")
        self.num_answered = 0

    def outputs(self) -> Iterator[Span]:
        """In the input's order."""
        rows = self._database.execute("SELECT offset, size FROM outputs ORDER BY line")
        return map(Span._make, rows)

    def unanswered(self) -> Iterator[Entry]:
        """Lines that cannot be run come first, so that they are reported at once."""
        rows = self._database.execute(
            "SELECT line, offset, size, digest, first_line FROM inputs "
            "WHERE line NOT IN (SELECT line FROM outputs) ORDER BY prefix_key, line"
        )
        return map(Entry._make, rows)

    def row(self, entry: Entry) -> Row:
        self._file.seek(entry.offset)
        row = parse_row(self._file.read(entry.size))
        if entry.first_line is not None:
            # Its output has an empty custom_id, or a reader's table would lose the first's.
            problem = f"custom_id {row.custom_id!r:.200} is used on line {entry.first_line} already"
            return Row(problem=RequestError(problem, "custom_id"))
        if entry.digest != (None if row.problem else row.digest):
            raise StokerError(f"{self._name} changed while the batch ran, at line {entry.line}")
        return row

    def _add(self, line: Line, row: Row) -> None:
        custom_id = None if row.custom_id is None else str(row.custom_id).encode()
        first_line = self._first("SELECT line FROM inputs WHERE custom_id = ?", custom_id)
        if first_line is not None:
            custom_id = None
        digest, key = (None, None) if row.problem or first_line else (row.digest, row.prefix_key)
        values = line.number, line.offset, len(line.text), digest, custom_id, first_line, key
        self._database.execute("INSERT INTO inputs VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        self.num_rows += 1

    def _first(self, query: str, value: object) -> int | None:
        found = self._database.execute(query, (value,)).fetchone()
        return None if found is None else int(found[0])
