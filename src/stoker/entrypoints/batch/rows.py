"""The lines of an input file, in OpenAI's batch format."""

import codecs
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import IO, Any, NamedTuple

from stoker.protocol.client_json import MAX_BODY_BYTES, parse_client_json
from stoker.protocol.errors import RequestError, StokerError, TooLargeError

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/score")
MAX_LINE_BYTES = MAX_BODY_BYTES + 2**16
MAX_CUSTOM_ID_LENGTH = 4096

_KEYS = {"custom_id", "method", "url", "body"}
_OTHER_URLS = {"/score": "/v1/score", "/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank"}
_OTHER_FORMATS = {
    codecs.BOM_UTF16_LE: "is not UTF-8 text; save it as UTF-8",
    codecs.BOM_UTF16_BE: "is not UTF-8 text; save it as UTF-8",
    codecs.BOM_UTF32_BE: "is not UTF-8 text; save it as UTF-8",
    b"\x1f\x8b": "is compressed; pipe it through zcat to `-i -`",
}
# In the order in which they reach a prompt.
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "documents", "messages", "prompt", "query")
_LEAST_CHUNK_BYTES = 64


class Line(NamedTuple):
    number: int  # from 1
    offset: int
    text: bytes  # of one that is too long, only the start


@dataclass
class Row:
    """A request, or with `problem` a line that is none."""

    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: RequestError | None = None
    unknown_keys: frozenset[str] = frozenset()

    @property
    def digest(self) -> str:
        """Spacing and escapes do not change it. The order of keys does, as it may a prompt."""
        return sha256(to_json([self.custom_id, self.url, self.body])).hexdigest()[:32]

    @property
    def prefix_key(self) -> bytes:
        """Sorting by it puts rows whose prompts begin alike side by side.

        It is a checksum of each chunk of the prompt. Chunks grow, so that a key stays short.
        """
        text = to_json([self.body.get(name) for name in _PROMPT_FIELDS])
        key, start = bytearray(), 0
        while (end := start + max(_LEAST_CHUNK_BYTES, start // 8)) <= len(text):
            key += zlib.crc32(text[start:end]).to_bytes(4)
            start = end
        return bytes(key)


def to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def read_lines(file: IO[bytes], name: str) -> Iterator[Line]:
    """Those that are not blank."""
    number = offset = 0
    file.seek(0)
    while text := file.readline(MAX_LINE_BYTES + 1):
        number += 1
        for start, problem in _OTHER_FORMATS.items() if number == 1 else ():
            if text.startswith(start):
                raise StokerError(f"{name} {problem}")
        rest = text
        while len(rest) > MAX_LINE_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(MAX_LINE_BYTES + 1)
        if _stripped(text) or len(text) > MAX_LINE_BYTES:
            yield Line(number, offset, text)
        offset = file.tell()


def parse_row(text: bytes) -> Row:
    """A problem's message quotes nothing of a body, so it may be logged."""
    row = Row()
    try:
        fields = _parse_object(text)
        row.unknown_keys = frozenset(fields.keys() - _KEYS)
        row.custom_id = _custom_id(fields.get("custom_id"))
        if (method := str(fields.get("method", "POST")).strip()).upper() != "POST":
            raise RequestError(f"method must be POST, not {method[:40]!a}", "method")
        url = str(fields.get("url")).strip()
        if (url := _OTHER_URLS.get(url, url)) not in URLS:
            raise RequestError(f"url must be one of {', '.join(URLS)}", "url")
        if not isinstance(body := fields.get("body"), dict):
            raise RequestError("body must be a JSON object", "body")
        if body.get("stream"):
            raise RequestError("a batch cannot stream; leave stream out", "stream")
        _check_finite(body)
        row.url, row.body = url, {key: _whole(value) for key, value in body.items()}
    except RequestError as error:
        row.problem = error
    return row


def _stripped(text: bytes) -> bytes:
    # Files that were joined have a byte order mark in the middle.
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _parse_object(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_LINE_BYTES:
        raise TooLargeError(f"it is longer than the limit of {MAX_LINE_BYTES} bytes")
    try:
        (text := _stripped(text)).decode()
        fields = parse_client_json(text, allow_inf_nan=True)
    except TooLargeError:
        raise
    except UnicodeDecodeError:
        raise RequestError("it is not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        hint = "; end lines with LF or CRLF" if b"\r" in text else ""
        raise RequestError(f"it is not valid JSON: {cause}{hint}") from None
    if not isinstance(fields, dict):
        raise RequestError("it is not a JSON object")
    return fields


def _check_finite(body: dict[str, Any]) -> None:
    """Python's json module writes NaN for a table's empty cell."""
    try:
        json.dumps(body, allow_nan=False)
    except ValueError:
        raise RequestError("body holds NaN or Infinity, which JSON does not have", "body") from None


def _whole(value: object) -> object:
    """pandas writes 20.0 for a column of integers that has a gap, and jq may write 0.0 as 0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _custom_id(given: object) -> str | int:
    if given is None or given == "":
        raise RequestError("custom_id is missing", "custom_id")
    if not isinstance(given, str | int) or isinstance(given, bool):
        raise RequestError("custom_id must be a string or an integer", "custom_id")
    if len(str(given)) > MAX_CUSTOM_ID_LENGTH:
        raise RequestError(f"custom_id has over {MAX_CUSTOM_ID_LENGTH} characters", "custom_id")
    return given
