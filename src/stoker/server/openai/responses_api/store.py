"""Stored responses, in memory.

Conversations are paths in a tree of items, so a turn costs only the items that it adds, whether
the client names the earlier ones or sends them again. A response keeps its whole path alive, and
so can be continued after the responses before it are gone.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError

# For each API key.
MAX_BYTES = 64 * 2**20
MAX_RESPONSES = 10_000
MAX_IDLE_HOURS = 24

_OVERHEAD_BYTES = 400  # of the Python objects around an item or a response


class NotStoredError(RequestError):
    """The request names a response or an item that is not in the store."""


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    item: bytes  # JSON
    num_holders: int = 0  # its children, and the responses that end with it


@dataclass(slots=True)
class _Entry:
    header: bytes  # the response without its output, as JSON
    output: dict[str, bytes]  # by item id; the nodes' own bytes
    leaf: _Node | None
    used_at: float


class ResponseStore:
    """One API key's responses. The least recently used go first. Safe across threads."""

    def __init__(
        self,
        max_bytes: int = MAX_BYTES,
        max_responses: int = MAX_RESPONSES,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_bytes, self._max_responses, self._clock = max_bytes, max_responses, clock
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}  # by parent and item
        self._response_ids: dict[str, str] = {}  # by the id of an output item
        self._lock = threading.RLock()
        self.num_bytes = 0

    def add(self, response: Json, conversation: Sequence[Json]) -> None:
        """`conversation` is every item that the response followed."""
        header = _encode(response | {"output": []})
        items = [_encode(item) for item in (*conversation, *response["output"])]
        if sum(map(_cost, (header, *items))) > self._max_bytes:
            return  # it would push out all the others, and then itself
        with self._lock:
            self._insert(response, header, items, len(conversation))

    def _insert(self, response: Json, header: bytes, items: list[bytes], num_earlier: int) -> None:
        path: list[_Node] = []
        for item in items:
            path.append(self._child(path[-1] if path else None, item))
        own_nodes = zip(response["output"], path[num_earlier:], strict=True)
        output = {item["id"]: node.item for item, node in own_nodes}
        if leaf := path[-1] if path else None:
            leaf.num_holders += 1
        self._entries[response["id"]] = _Entry(header, output, leaf, self._clock())
        self._response_ids |= dict.fromkeys(output, response["id"])
        self.num_bytes += _cost(header)
        self.evict()

    def get(self, response_id: str) -> Json:
        entry = self._use(response_id, f"the response {response_id!r}", "response_id")
        response: Json = msgspec.json.decode(entry.header)
        return response | {"output": [msgspec.json.decode(item) for item in entry.output.values()]}

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._use(response_id, f"the response {response_id!r}", "response_id")
            self._remove(response_id)

    def conversation(self, response_id: str) -> list[Json]:
        """All items of the conversation, up to the end of that response."""
        subject = f"the previous response {response_id!r}"
        entry = self._use(
            response_id, subject, "previous_response_id", "previous_response_not_found"
        )
        node, items = entry.leaf, []
        while node is not None:
            items.append(msgspec.json.decode(node.item))
            node = node.parent
        return items[::-1]

    def output_item(self, item_id: str, param: str) -> bytes:
        entry = self._use(self._response_ids.get(item_id, ""), f"the item {item_id!r}", param)
        return entry.output[item_id]

    def evict(self) -> None:
        expiry = self._clock() - MAX_IDLE_HOURS * 3600
        with self._lock:
            while self._entries:
                response_id, oldest = next(iter(self._entries.items()))
                is_full = (
                    self.num_bytes > self._max_bytes or len(self._entries) > self._max_responses
                )
                if not is_full and oldest.used_at > expiry:
                    return
                self._remove(response_id)

    def _use(self, response_id: str, subject: str, param: str, code: str = "not_found") -> _Entry:
        with self._lock:
            self.evict()
            if (entry := self._entries.get(response_id)) is None:
                raise NotStoredError(
                    f"{subject} has expired, was deleted, or was not stored here with this API "
                    f"key; responses are kept in memory, for up to {MAX_IDLE_HOURS} hours after "
                    "their last use; send the whole conversation as input",
                    param,
                    code,
                )
            entry.used_at = self._clock()
            self._entries.move_to_end(response_id)
            return entry

    def _child(self, parent: _Node | None, item: bytes) -> _Node:
        if (node := self._nodes.get((parent, item))) is None:
            node = self._nodes[parent, item] = _Node(parent, item)
            self.num_bytes += _cost(item)
            if parent is not None:
                parent.num_holders += 1
        return node

    def _remove(self, response_id: str) -> None:
        entry = self._entries.pop(response_id)
        self.num_bytes -= _cost(entry.header)
        for item_id in entry.output:
            del self._response_ids[item_id]
        node = entry.leaf
        while node is not None:
            node.num_holders -= 1
            if node.num_holders:
                return
            del self._nodes[node.parent, node.item]
            self.num_bytes -= _cost(node.item)
            node = node.parent


def _encode(value: Json) -> bytes:
    """A copy, since msgspec leaves up to half as much again allocated behind its result."""
    return bytes(memoryview(msgspec.json.encode(value)))


def _cost(encoded: bytes) -> int:
    return len(encoded) + _OVERHEAD_BYTES
