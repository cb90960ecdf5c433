"""A back end under a host's scheduler, which owns the pages of the KV cache.

A page spans all attention layers, those with a window too, so a host sees only full attention.
Recurrent state is kept for live requests alone, so a host must not reuse such a model's pages.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from stoker.backends.base import Chunk, PerGroup, StepBatch
from stoker.backends.choice import choose_backend, load_backend
from stoker.backends.logits import Logits
from stoker.backends.sizing import context_length, size_cache
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models import describe_model
from stoker.models.loader import check_weights
from stoker.models.ops import MAX_NGRAM, Model
from stoker.protocol.errors import StokerError
from stoker.utils import host
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)

_BLOCK_SIZE = 32  # the native back end's, and a multiple of OpenVINO's on any device


class Source(NamedTuple):
    checkpoint: Checkpoint
    model: Model
    max_model_len: int
    backend: str
    page_size: int  # the smallest that the host may use: it must choose before the model loads

    @property
    def is_recurrent(self) -> bool:
        return bool(self.model.state_specs)


def engine_config(model: str, revision: str | None, **settings: Any) -> EngineConfig:
    # Offline, a host swaps the name for its folder, and keeps the revision.
    return EngineConfig(
        model=model, revision=None if Path(model).is_dir() else revision, **settings
    )


def read_config(model: str, revision: str | None) -> Config:
    return locate(model, engine_config(model, revision).revision, mmproj=False).config


def gguf_folder(model: str, revision: str | None) -> str | None:
    """What a host is given in place of a GGUF model: its config and tokenizer, as their own files.

    Stoker finds the model again from that folder.
    """
    checkpoint = locate(model, engine_config(model, revision).revision, mmproj=False)
    return str(checkpoint.folder) if checkpoint.is_gguf else None


def open_source(config: EngineConfig) -> Source:
    """All that can fail short of loading. Hosts report failures best from their first process."""
    checkpoint = locate(config.model, config.revision, mmproj=False)
    model = describe_model(checkpoint.config)
    max_model_len = context_length(config, model)
    backend = choose_backend(config, checkpoint)
    checkpoint.fetch_weights()
    check_weights(model, checkpoint)
    return Source(checkpoint, model, max_model_len, backend, _page_size(config, backend))


def _page_size(config: EngineConfig, backend: str) -> int:
    if backend != "torch":
        return _BLOCK_SIZE
    from stoker.backends.torch.devices import DEVICES, visible_accelerator

    name = config.device.lower().partition(":")[0]
    kind = DEVICES.get(visible_accelerator() or "cpu" if name == "auto" else name)
    return kind.block_size if kind else _BLOCK_SIZE


class Runner:
    def __init__(
        self, config: EngineConfig, page_size: int, cache_bytes: int | None = None
    ) -> None:
        checkpoint, model, self._max_model_len, *_ = open_source(config)
        self.vocab_size = model.vocab_size
        self.page_size = page_size
        threads = config.threads or host.usable_cores()
        logger.info("Loading %s with %d threads", config.model, threads)
        self._backend = load_backend(config, checkpoint, model, self._max_model_len, threads)
        self._blocks_per_page, left = divmod(page_size, self._backend.block_size)
        if left:
            raise StokerError(f"the page size must be a multiple of {self._backend.block_size}")
        full_bytes, window_bytes, self.state_bytes = self._backend.block_bytes
        self.page_bytes = self._blocks_per_page * (full_bytes + window_bytes)
        # The host must run no more requests at once, and give each its own `Chunk.state_id`.
        self.num_states = self._count_states(config, cache_bytes) if self.state_bytes else 0
        if cache_bytes is not None:
            num_pages = (cache_bytes - self.num_states * self.state_bytes) // self.page_bytes
            config = replace(config, kv_cache_tokens=max(num_pages, 1) * page_size)
        self._config = config
        self._latest_ids: dict[int, list[int]] = {}  # by state, which sees every token in order

    def _count_states(self, config: EngineConfig, cache_bytes: int | None) -> int:
        budget = cache_bytes or int(self._backend.free_memory() * self._backend.cache_share)
        count = config.state_cache_slots or max(budget // 2 // self.state_bytes, 1)
        logger.info("The host's prefix cache is off, because the model has recurrent layers")
        if count < config.max_num_seqs:
            logger.warning(
                "At most %d requests run at once, not %d, since each has %s of recurrent state; "
                "STOKER_STATE_CACHE_SLOTS sets the number",
                *(count, config.max_num_seqs, format_bytes(self.state_bytes)),
            )
        return min(count, config.max_num_seqs)

    def affordable_pages(self) -> int:
        """As `stoker serve` would size the cache. The host fits its context length to it."""
        slots = max(self.num_states, 2)  # the fewest that a config takes
        config = replace(self._config, max_model_len=None, state_cache_slots=slots)
        size = size_cache(config, self._backend, self._max_model_len)
        return -(-size.num_blocks.full // self._blocks_per_page)

    def allocate(self, num_pages: int) -> None:
        count = num_pages * self._blocks_per_page
        num_blocks = PerGroup(
            count, count * bool(self._backend.block_bytes.window), self.num_states
        )
        is_asked = self._config.kv_cache_tokens is not None
        try:
            self._backend.allocate_cache(num_blocks, commit=is_asked)
        except MemoryError:
            raise StokerError("ran out of memory while allocating the KV cache") from None
        self._backend.warm_up()
        logger.info("Running %s", self._backend.description)
        size = format_bytes(num_pages * self.page_bytes)
        logger.info("KV cache: %d tokens (%s)", num_pages * self.page_size, size)
        if self.num_states:
            size = format_bytes(self.num_states * self.state_bytes)
            logger.info("Recurrent state: %d requests (%s)", self.num_states, size)

    def forward(self, chunks: Iterable[Chunk]) -> Logits:
        """A chunk lists the host's pages as its `block_ids`, and may list more than it needs."""
        return self._backend.forward(StepBatch.from_chunks(map(self._in_blocks, chunks)))

    def _in_blocks(self, chunk: Chunk) -> Chunk:
        blocks, each = chunk.block_ids, self._blocks_per_page
        if each > 1:
            blocks = [page * each + part for page in blocks for part in range(each)]
        needed = -(-(chunk.past_len + len(chunk.token_ids)) // self._backend.block_size)
        earlier = self._latest_ids.get(chunk.state_id, []) if chunk.past_len else []
        if self.num_states:
            self._latest_ids[chunk.state_id] = [*earlier, *chunk.token_ids][-MAX_NGRAM:]
        return chunk._replace(block_ids=blocks[:needed], earlier_ids=earlier)
