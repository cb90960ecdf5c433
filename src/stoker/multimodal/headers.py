"""Bounds the time that Pillow takes over a file's header, where it reads in Python, piece by piece.

A few megabytes of padding, comments or compressed metadata would otherwise take many seconds.
"""

import struct
from io import BytesIO

MAX_PNG_CHUNKS = 2**15
MAX_HEADER_READS = 2**12  # a segment or a comment's block takes two to four

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")  # its data's length and its type; a checksum follows the data
_SHOWN = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")


class HeaderReader(BytesIO):
    """Raises ValueError after too many reads, unless the header `is_read` by then."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.is_read = False
        self._num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._num_reads += 1
        if self._num_reads > MAX_HEADER_READS and not self.is_read:
            raise ValueError(f"its header has more than the limit of {MAX_HEADER_READS} pieces")
        return super().read(size)


def without_metadata(data: bytes) -> bytes:
    """A PNG with only the chunks that say what its first frame shows. Any other file as it is."""
    if not data.startswith(_PNG_SIGNATURE):
        return data
    view, end = memoryview(data), len(_PNG_SIGNATURE)
    kept = [view[:end]]
    for _ in range(MAX_PNG_CHUNKS):
        if end + _CHUNK.size > len(data):
            return b"".join(kept)
        length, kind = _CHUNK.unpack_from(data, end)
        start, end = end, end + _CHUNK.size + length + 4
        if kind in _SHOWN:
            kept.append(view[start:end])
        if kind == b"IEND":
            return b"".join(kept)
    raise ValueError(f"it has more than the limit of {MAX_PNG_CHUNKS} chunks")
