"""Host memory for weights and the KV cache."""

import ctypes
import mmap
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from stoker.protocol.arrays import Bytes, Floats
from stoker.protocol.errors import StokerError
from stoker.utils import host
from stoker.utils.units import format_bytes

_UNMAP_SECONDS = 0.02
_MADV_COLLAPSE = 25  # since Linux 6.1
_HUGE_PAGE_BYTES = 2**21
_LEAST_MOVED_BYTES = 4 * _HUGE_PAGE_BYTES
_ANONYMOUS_REGION = re.compile(r"^(\w+)-(\w+) rw-p 0+ 00:00 0 .*?^Rss: +(\d+)", re.M | re.S)
_SMALLER = {"float": "; try --weights int8", "int4": ""}


_file_maps: WeakSet[mmap.mmap] = WeakSet()


def free_host_memory() -> int:
    """Less the weights that this process maps, whose pages the system counts as free."""
    return max(host.free_memory() - sum(map(len, list(_file_maps))), 0)


def check_weights_fit(num_bytes: int, weight_format: str, free: int | None = None) -> None:
    """Before loading: running out later would end in the kernel's silent kill."""
    free = free_host_memory() if free is None else free
    if num_bytes > free:
        raise StokerError(
            f"the model needs {format_bytes(num_bytes)} of memory with {weight_format} weights, "
            f"but {format_bytes(free)} is free{_SMALLER.get(weight_format, '; try --weights int4')}"
        )


def zeroed_pages(num_bytes: int, commit: bool = False, huge: bool = True) -> Bytes:
    """Page-aligned zeros, which take memory now if `commit`, and else as they are written."""
    try:
        pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    if huge:
        _ask_for_huge_pages(pages)
    zeros = np.frombuffer(pages, np.uint8)
    if commit:
        zeros[:: mmap.PAGESIZE] = 0
    return zeros


def zeroed_floats(rows: int, width: int) -> Floats:
    return zeroed_pages(4 * rows * width).view(np.float32).reshape(rows, width)


def mapped_file(path: Path) -> Bytes:
    """Read-only. Raises ValueError if it is empty."""
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _ask_for_huge_pages(pages)
    _file_maps.add(pages)
    return np.frombuffer(pages, np.uint8)


@contextmanager
def copied_from(mapped: Bytes) -> Iterator[None]:
    """Around work that copies most of a `mapped_file`, and leaves those parts unread thereafter.

    The pages that have been read are unmapped as it goes, so that the process holds one copy. Any
    that are needed come back from the file.
    """
    pages = _map_under(mapped)
    is_done = threading.Event()

    def unmap() -> None:
        while not is_done.wait(_UNMAP_SECONDS):
            pages.madvise(mmap.MADV_DONTNEED)

    (thread := threading.Thread(target=unmap, name="unmap-weights", daemon=True)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
        pages.madvise(mmap.MADV_DONTNEED)


def count_as_free(mapped: Bytes) -> None:
    """For a `mapped_file` that has been copied, so that the copy is what takes memory."""
    _file_maps.discard(_map_under(mapped))


def move_to_huge_pages() -> threading.Thread:
    """For weights that a library has allocated itself, which are then read a twentieth faster.

    Only regions that are in use from end to end are moved, so it takes no more memory. It takes
    about a second for each GB, in the background, and where the system refuses, nothing changes.
    """

    def move() -> None:
        with suppress(OSError):  # only Linux has this file
            regions = _ANONYMOUS_REGION.findall(
                Path("/proc/self/smaps").read_text(errors="replace")
            )
            for first, last, resident_kib in regions:
                start, size = int(first, 16), int(last, 16) - int(first, 16)
                if size >= _LEAST_MOVED_BYTES and int(resident_kib) * 1024 > 0.95 * size:
                    place = ctypes.c_void_p(start), ctypes.c_size_t(size)
                    ctypes.CDLL(None).madvise(*place, _MADV_COLLAPSE)

    (thread := threading.Thread(target=move, name="huge-pages", daemon=True)).start()
    return thread


def _map_under(mapped: Bytes) -> mmap.mmap:
    owner: Any = mapped
    while not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner


def _ask_for_huge_pages(pages: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
