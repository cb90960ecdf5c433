"""Memory that a library allocated moves to huge pages, unless that would take more."""

import ctypes
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from stoker.backends.memory import move_to_huge_pages

SIZE = 2**24
COLLAPSE = 25


def region(step):
    """One byte in each `step` is written. Read-only ends keep it apart from its neighbours."""
    pages = np.frombuffer(mmap.mmap(-1, SIZE + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for at in (0, mmap.PAGESIZE + SIZE):
        end = ctypes.c_void_p(pages.ctypes.data + at)
        assert ctypes.CDLL(None).mprotect(end, mmap.PAGESIZE, mmap.PROT_READ) == 0
    inner = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
    inner[::step] = 7
    return inner


def kibibytes(pages, field):
    pattern = rf"^{pages.ctypes.data:x}-.*?^{field}: +(\d+)"
    return int(re.search(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)[1])


def test_only_full_regions_move():
    control, full, sparse = region(mmap.PAGESIZE), region(mmap.PAGESIZE), region(2**20)
    if kibibytes(control, "AnonHugePages"):
        pytest.skip("this system gives huge pages unasked")
    if ctypes.CDLL(None).madvise(ctypes.c_void_p(control.ctypes.data), SIZE, COLLAPSE):
        pytest.skip("this system moves nothing to huge pages")
    resident = kibibytes(sparse, "Rss")
    move_to_huge_pages().join()
    assert kibibytes(full, "AnonHugePages") and (full[:: mmap.PAGESIZE] == 7).all()
    assert kibibytes(sparse, "Rss") == resident
