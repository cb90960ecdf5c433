"""Tables of models, with one line for each whatever the terminal's width, so no name is cut."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from stoker.checkpoint.store import find_stored
from stoker.checkpoint.store.suggestions import CONTEXT_TOKENS, SUGGESTIONS, free_disk
from stoker.protocol.stored import StoredModel
from stoker.utils import host
from stoker.utils.units import format_bytes


def one_line(text: str) -> str:
    """A name comes from a file or a server, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[one_line(cell) or "-" for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def stored_table(models: Iterable[StoredModel]) -> str:
    rows = (
        [
            model.name,
            model.task + ", images" * model.has_vision,
            model.parameter_size,
            model.quantization,
            format_bytes(model.size),
            model.store,
            f"{datetime.fromtimestamp(model.modified):%Y-%m-%d}",
        ]
        for model in models
    )
    return table(["NAME", "TASK", "PARAMS", "TYPE", "SIZE", "STORE", "MODIFIED"], rows)


def suggestions_table() -> str:
    memory, disk = host.free_memory(), free_disk()
    rows = []
    for each in SUGGESTIONS:
        is_stored = find_stored(each.name) is not None
        lacks = each.lacks(memory, float("inf") if is_stored else disk)
        download = "on disk" if is_stored else format_bytes(each.download_bytes)
        fits = f"no: {', '.join(lacks)}" if lacks else "yes"
        rows.append([each.name, each.use, download, format_bytes(each.memory_bytes), fits])
    return (
        f"{table(['NAME', 'FOR', 'DOWNLOAD', 'MEMORY', 'FITS'], rows)}\n\n"
        f"This machine has {format_bytes(memory)} of memory and {format_bytes(disk)} of disk free. "
        f"MEMORY is an estimate,\nfor a CPU and {CONTEXT_TOKENS} tokens of context. "
        "`stoker pull NAME` downloads a model."
    )
