"""Finding a piece of a secret in bytes, however a server may have encoded it."""

import base64
import json
from urllib.parse import quote

import msgspec
import numpy as np

PIECE_CHARACTERS, PIECE_TOKENS = 24, 8  # long enough never to turn up by chance
_MIN_DISTINCT = 6  # a run of spaces is no one's secret


def pieces(secret):
    size = PIECE_CHARACTERS if isinstance(secret, str) else PIECE_TOKENS
    found = [secret[at : at + size] for at in range(0, len(secret) - size + 1, size // 2)]
    return [each for each in found if len(set(each)) >= _MIN_DISTINCT]


def _plain_forms(piece):
    if isinstance(piece, str):
        yield from (piece.encode(codec) for codec in ("utf-8", "utf-16-le", "utf-32-le"))
        yield from (json.dumps(piece, ensure_ascii=only)[1:-1].encode() for only in (True, False))
        yield quote(piece).encode()
    else:
        yield from (gap.join(map(str, piece)).encode() for gap in (",", ", ", " "))
        yield b"".join(map(msgspec.msgpack.encode, piece))
        yield from (np.array(piece, f"{end}u{size}").tobytes() for end in "<>" for size in "248")


def _wrapped(form):
    yield from (form, form.hex().encode(), form.hex().upper().encode())
    for skipped in range(3):  # base64 writes three bytes at a time, from wherever its input began
        whole = form[skipped:][: (len(form) - skipped) // 3 * 3]
        yield from (base64.b64encode(whole), base64.urlsafe_b64encode(whole))


class Detector:
    """`secrets` maps a name to text or to token ids."""

    def __init__(self, secrets):
        self._needles = {
            name: {w for p in pieces(secret) for form in _plain_forms(p) for w in _wrapped(form)}
            for name, secret in secrets.items()
        }
        assert all(self._needles.values()), "a secret is too short to look for"

    def found(self, data):
        return {name for name, forms in self._needles.items() if any(f in data for f in forms)}
