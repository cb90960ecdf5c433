"""The models that requests may name: those on disk, and those that the config file adds."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

from stoker.checkpoint.store import find_stored, list_stored, why_not_served
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.on_demand import ModelSettings, OnDemandConfig
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.stored import StoredModel
from stoker.runtime.on_demand.inspection import inspect_model

logger = logging.getLogger(__name__)

_RESCAN_SECONDS = 1
_RESCAN_SHARE = 0.01  # of the time at most, since a scan of many models competes with streams
_MAX_NAME_LENGTH = 512


@dataclass(frozen=True)
class Entry:
    """All that loading a model takes."""

    stored: StoredModel  # under its name in the API
    config: EngineConfig
    keep_alive: float
    adapters: tuple[LoRAModule, ...] = ()
    is_configured: bool = False  # the operator gave its source, which may be a path

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def cards(self) -> list[ModelCard]:
        """While it is not loaded. Its KV cache may then lower the context length."""
        stored, max_len = self.stored, self.config.max_model_len or self.stored.context_length
        own = ModelCard(self.name, self.config.model, max_len, int(stored.modified))
        own = replace(own, task=stored.task, is_loaded=False)
        adapters = (
            replace(own, name=a.name, source=a.path, parent=self.name) for a in self.adapters
        )
        return [own, *adapters]


class Catalog:
    """Belongs to one event loop. A request's name is only ever looked up, and never opened."""

    def __init__(self, config: OnDemandConfig) -> None:
        self._config = config
        self._entries: dict[str, Entry] = {}
        self._inspected: dict[str, StoredModel] = {}  # by name; what is outside the stores
        self._scan_task: asyncio.Task[None] | None = None
        self._next_scan_at = 0.0

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def find(self, name: str) -> Entry | None:
        """By its name, an adapter's, or another spelling. It may have appeared a moment ago."""
        if entry := self._entries.get(name):
            return entry
        for entry in self._entries.values():
            if any(adapter.name == name for adapter in entry.adapters):
                return entry
        if len(name) > _MAX_NAME_LENGTH or (stored := find_stored(name)) is None:
            return None
        for entry in self._entries.values():
            if entry.name == stored.name or self._spells(entry.name, stored):
                return entry
        self._entries[stored.name] = entry = self._entry(stored, None)
        return entry

    def why_not_served(self, name: str) -> str | None:
        """For a name that `find` does not know. None if there is nothing of it on disk."""
        return why_not_served(name) if len(name) <= _MAX_NAME_LENGTH else None

    def scan(self) -> None:
        """Reads the disk on the caller's thread."""
        listed = {each.name: each for each in list_stored()}
        entries = {}
        for name, settings in self._config.models.items():
            found = listed.get(source := settings.engine.model) or find_stored(source)
            if found and source == name:
                listed.pop(found.name, None)
            stored = self._as_configured(name, settings, found)
            entries[name] = self._entry(stored, settings)
        others = {name: each for name, each in listed.items() if name not in entries}
        self._entries = entries | {name: self._entry(each, None) for name, each in others.items()}

    async def refresh(self) -> None:
        """Returns once all that was on disk at the call is known."""
        if (earlier := self._scan_task) and not earlier.done():
            await asyncio.shield(earlier)
        await asyncio.shield(self._start_scan())

    def refresh_soon(self) -> None:
        if time.monotonic() > self._next_scan_at:
            self._start_scan()

    def _start_scan(self) -> asyncio.Task[None]:
        def scan() -> None:
            cpu_before = time.thread_time()
            try:
                self.scan()
            except Exception:
                logger.exception("Cannot list the models on disk")
            pause = (time.thread_time() - cpu_before) / _RESCAN_SHARE
            self._next_scan_at = time.monotonic() + max(pause, _RESCAN_SECONDS)

        if self._scan_task is None or self._scan_task.done():
            self._scan_task = asyncio.create_task(asyncio.to_thread(scan))
        return self._scan_task

    def _spells(self, name: str, stored: StoredModel) -> bool:
        """Whether the config file has the stored model under another spelling of its name."""
        settings = self._config.models.get(name)
        found = settings and settings.engine.model == name and find_stored(name)
        return bool(found and found.name == stored.name)

    def _as_configured(
        self, name: str, settings: ModelSettings, found: StoredModel | None
    ) -> StoredModel:
        config = settings.engine
        if found and config.runner == "auto" and config.revision is None:
            return replace(found, name=name)
        if name not in self._inspected:
            try:
                self._inspected[name] = inspect_model(name, config)
            except StokerError as error:  # it stays listed, so that a request is told the cause
                if name not in self._entries:
                    logger.warning("%s cannot be loaded now: %s", name, error)
                return StoredModel(name, task="embed" if config.runner == "pooling" else "generate")
        own = self._inspected[name]
        return replace(found, name=name, task=own.task) if found else own

    def _entry(self, stored: StoredModel, own: ModelSettings | None) -> Entry:
        settings = own or ModelSettings(replace(self._config.engine, model=stored.name))
        config, keep_alive = settings.engine, settings.keep_alive
        is_beyond = (config.max_model_len or 0) > (stored.context_length or 2**63)
        if is_beyond and "max_model_len" not in settings.own_flags:
            config = replace(config, max_model_len=None)  # for all models, the flag is a ceiling
        keep_alive = self._config.keep_alive if keep_alive is None else keep_alive
        return Entry(stored, config, keep_alive, settings.adapters, own is not None)
