"""Cuts what an HTTP/2 client sends into slices that each hold only a few calls' headers.

HPACK lets one byte stand for a header of 4 KiB, and ngh2 expands all that it is given at once.
Slices of a fixed size would slow large tensors, so this follows the frames' lengths.
"""

import struct

BLOCKS_PER_SLICE = 16  # HEADERS frames, each with its continuations

_PREFACE_BYTES = 24
_FRAME_HEADER_BYTES = 9
_LENGTH_AND_TYPE = struct.Struct(">I")  # a frame's first 24 bits, and its next 8
_HEADERS = 1


class Slicer:
    def __init__(self) -> None:
        self._kept = b""  # the start of a frame, too short to show its length and type
        self._next_frame = _PREFACE_BYTES  # its offset in what comes next, with `_kept` before that

    @property
    def is_within_frame(self) -> bool:
        """Whether the slices so far end in the middle of one."""
        return self._next_frame > 0

    def cut(self, data: bytes) -> list[bytes]:
        """Takes the connection's reads in order."""
        data = self._kept + data
        slices, start, count = [], 0, 0
        frame, last = self._next_frame, len(data) - _LENGTH_AND_TYPE.size
        while frame <= last:
            (word,) = _LENGTH_AND_TYPE.unpack_from(data, frame)
            if word & 0xFF == _HEADERS:
                if count == BLOCKS_PER_SLICE:
                    slices.append(data[start:frame])
                    start, count = frame, 0
                count += 1
            frame += _FRAME_HEADER_BYTES + (word >> 8)
        self._kept, self._next_frame = data[frame:], max(frame - len(data), 0)
        slices.append(data[start:frame])  # without a copy, if that is all of it
        return slices
