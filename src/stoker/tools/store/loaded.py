"""The models that a running worker or router has loaded.

It is asked through Ollama's API, which both have, and which takes a client's key.
"""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

from stoker.tools.server_client import ServerClient
from stoker.tools.store.tables import table
from stoker.utils.units import format_bytes

_TIMEOUT_SECONDS = 30
_NO_LIMIT = timedelta(days=3650)  # that API says "never" with a date that is centuries away


class _Model(msgspec.Struct):
    name: str
    expires_at: Annotated[datetime, msgspec.Meta(tz=True)]
    size: int = 0
    size_vram: int = 0
    context_length: int = 0


class _Models(msgspec.Struct):
    models: list[_Model]


def loaded_table(url: str, api_key: str | None) -> str:
    models = asyncio.run(_fetch(ServerClient(url, api_key, "", "a Stoker server")))
    rows = (
        [
            model.name.removesuffix(":latest"),  # that API gives every name a tag
            format_bytes(model.size) if model.size else "",
            "accelerator" if model.size_vram else "CPU" * bool(model.size),
            str(model.context_length or ""),
            _time_left(model.expires_at - datetime.now(UTC)),
        ]
        for model in models
    )
    return table(["NAME", "MEMORY", "DEVICE", "CONTEXT", "UNLOADS"], rows)


async def _fetch(client: ServerClient) -> list[_Model]:
    async with client.request("GET", "api/ps", seconds=_TIMEOUT_SECONDS) as response:
        return msgspec.json.decode(await response.read(), type=_Models).models


def _time_left(left: timedelta) -> str:
    if left > _NO_LIMIT:
        return "no time limit"
    seconds = left.total_seconds()
    for unit, length in ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= 2 * length:
            return f"in {seconds / length:.0f} {unit}"
    return "once idle"
