"""A GGUF file's header: typed metadata, and the name, shape, type and place of each tensor."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.protocol.errors import StokerError, first_line

MAX_HEADER_BYTES = 2**27  # Gemma 4's, with 262,144 tokens, has 16 MB
_MAX_ENTRIES = 2**16  # of metadata, and of tensors
_MAX_ARRAY_LENGTH = 2**22
_MAX_AXES = 4
_LENGTH = struct.Struct("<Q")  # comes before each string
_START = struct.Struct("<4sIQQ")  # the magic, the version, and the numbers of tensors and of keys
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_FOREIGN_STARTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull`",
    b"<": "is a web page, not a GGUF file; download it by the link to the file itself",
}


class CutOffError(StokerError):
    def __init__(self, name: str, what: str) -> None:
        super().__init__(f"{name} is cut off: it ends before {what} does; download it again")


@dataclass(frozen=True)
class Array:
    """Decoded only on request, since a vocabulary is large and is seldom needed."""

    length: int
    decode: Callable[[], list[Any]] = field(repr=False)


class Metadata(Config):
    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self._invalid(key, value, "a string")
        return value

    def natural(self, key: str, default: int | None = None) -> int:
        """A count that may be 0."""
        value = self.get(key, default)
        if type(value) is not int or value < 0:
            raise self._invalid(key, value, "a whole number")
        return value

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        value = self.get(key)
        if isinstance(value, Array) and length in (None, value.length):
            try:
                items = value.decode()
            except UnicodeDecodeError:
                raise StokerError(f"{self._origin}: {key} holds text that is not UTF-8") from None
            if not items or type(items[0]) is kind:
                return items
        how_many = "" if length is None else f"{length} "
        raise self._invalid(key, value, f"an array of {how_many}{kind.__name__}s")

    def under(self, prefix: str) -> "Metadata":
        """The keys that start with `prefix` and a dot, without those."""
        start = f"{prefix}."
        own = {key: value for key, value in self.values.items() if key.startswith(start)}
        return Metadata({key.removeprefix(start): own[key] for key in own}, self._origin)


class Entry(NamedTuple):
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    type_id: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: Metadata
    entries: dict[str, Entry]


def read_header(path: Path, name: str) -> Header:
    """`path` need hold no more than the header. Errors call the file `name`."""
    try:
        with path.open("rb") as file:
            _check_start(file.read(64), name)
        reader = _Reader(path)
        values = {key: _value(each) for key, each in reader.fields.items()}
    except EOFError:
        raise CutOffError(name, "its header") from None
    except OSError as error:
        raise StokerError(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, KeyError) as error:
        raise StokerError(f"{name} is damaged ({first_line(error)}); download it again") from None
    return Header(Metadata(values, name), reader.entries)


def _check_start(start: bytes, name: str) -> None:
    if start[:4] in _OLD_MAGICS:
        raise StokerError(f"{name} is in GGML's format, which GGUF replaced; convert it again")
    for prefix, what in _FOREIGN_STARTS.items():
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(prefix):
            raise StokerError(f"{name} {what}")
    if not b"GGUF".startswith(start[:4]):
        raise StokerError(f"{name} is not a GGUF file: it starts with {start[:8]!r}")
    if len(start) < _START.size:
        raise EOFError
    _, version, *counts = _START.unpack_from(start)
    if version and not version % 2**16:
        raise StokerError(f"{name} is big-endian; only little-endian GGUF files are supported")
    if version not in (2, 3):
        raise StokerError(f"{name} is GGUF version {version}; versions 2 and 3 are supported")
    if max(counts) > _MAX_ENTRIES:
        raise ValueError(f"its header claims {max(counts)} entries")


def _value(stored: gguf.ReaderField) -> Any:
    last: Any = stored.parts[-1]
    if stored.types[0] == GGUFValueType.ARRAY:
        return last
    if stored.types[0] == GGUFValueType.STRING:
        # Some writers cut a description in the middle of a character.
        errors = "replace" if stored.name.startswith("general.") else "strict"
        return last.tobytes().decode(errors=errors)
    # The shortest decimal that gives the same float32: 1e-05, as the checkpoint had it.
    return float(str(last[0])) if last.dtype == np.float32 else last[0].item()


class _Reader(gguf.GGUFReader):
    """The library's reader, which trusts each count and makes arrays for each item of an array.

    This one checks counts against the file, takes an array whole, and maps no tensor.
    """

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        self._check_reach(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _check_reach(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        if end > len(self.data):
            raise EOFError

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        length, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if length > _MAX_ARRAY_LENGTH:
            raise ValueError(f"its header claims an array of {length} items")
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its header has an array of arrays")
        if kind == GGUFValueType.STRING:
            packed = self._get(start, np.uint8, self._end_of_strings(start, length) - start)
            size, data = packed.nbytes, packed.tobytes()
            array = Array(length, lambda: _strings(data))
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], length).copy()
            size, array = numbers.nbytes, Array(length, numbers.tolist)
        return 12 + size, [array], [0], [GGUFValueType.ARRAY, kind]

    def _end_of_strings(self, at: int, count: int) -> int:
        data, read_length = self.data.data, _LENGTH.unpack_from
        last = min(len(data), MAX_HEADER_BYTES) - _LENGTH.size
        for _ in range(count):
            if at > last:
                self._check_reach(at + _LENGTH.size)
            at += _LENGTH.size + read_length(data, at)[0]
        return at

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.entries: dict[str, Entry] = {}
        for each in fields:
            *_, sizes, type_id, offset = each.parts
            if each.name in self.entries:
                raise ValueError(f"it has two tensors named {each.name!r}")
            if each.name.startswith("rope_factors_") and not sizes.any():
                continue  # Ollama writes these, empty, for a Phi that has none
            if not 0 < len(sizes) <= _MAX_AXES or not sizes.all():
                raise ValueError(f"the tensor {each.name!r} has an impossible shape")
            shape = tuple(reversed(sizes.tolist()))
            self.entries[each.name] = Entry(
                shape, int(type_id[0]), int(start_offs) + int(offset[0])
            )


def _strings(data: bytes) -> list[str]:
    strings, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end].decode())
    return strings
