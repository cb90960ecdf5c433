"""A back end under a host's scheduler, which owns the pages of the KV cache.

A page spans all attention layers, those with a window too, so a host sees only full attention.
With recurrent layers, a host must ask `Runner.states` how many cached pages a request can use.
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
from stoker.checkpoint.adapter.files import as_adapter
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models import describe_model, is_encoder
from stoker.models.loader import check_weights
from stoker.models.ops import Model
from stoker.plugins.adapters import Adapters
from stoker.plugins.settings import refuse_other_variables
from stoker.plugins.startup import refuse
from stoker.plugins.states import StateCache
from stoker.protocol.errors import StokerError
from stoker.runtime.generation.adapters import fit_adapter_limits
from stoker.utils import host
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)

_BLOCK_SIZE = 32  # the native back end's, and a multiple of OpenVINO's on any device
POOLING = "embedders, rerankers and classifiers"
_TOKENS_FOR_A_CHECKPOINT = 256  # of a cache whose size is given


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


def refuse_other_models(model: str, revision: str | None) -> None:
    """Those that `stoker serve` takes, before the host stumbles over their files."""
    checkpoint = locate(model, engine_config(model, revision).revision, mmproj=False)
    refuse({"an adapter as the model (give its base, and load it there)": as_adapter(checkpoint)})
    refuse({POOLING: is_encoder(checkpoint.config)})


def open_source(config: EngineConfig) -> Source:
    """All that can fail short of loading. Hosts report failures best from their first process."""
    refuse_other_variables()
    checkpoint = locate(config.model, config.revision, mmproj=False)
    fit_adapter_limits(config, checkpoint, [])  # refuses a model or a back end that takes none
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
        self.adapters = Adapters(config, model, self._backend)
        self.states = self._state_cache(config, cache_bytes) if self.state_bytes else None
        # The host must run no more requests at once, and give each its own `Chunk.state_id`.
        self.num_states = self.states.num_running if self.states else 0
        self._all_states = self.num_states + (self.states.num_checkpoints if self.states else 0)
        if cache_bytes is not None:
            num_pages = (cache_bytes - self._all_states * self.state_bytes) // self.page_bytes
            config = replace(config, kv_cache_tokens=max(num_pages, 1) * page_size)
        self._config = config

    def _state_cache(self, config: EngineConfig, cache_bytes: int | None) -> StateCache:
        budget = cache_bytes or int(self._backend.free_memory() * self._backend.cache_share)
        total = config.state_cache_slots or max(budget // 2 // self.state_bytes, 1)
        running = max(total // 2, 1) if config.enable_prefix_caching else total
        if running < config.max_num_seqs:
            logger.warning(
                "At most %d requests run at once, not %d, since each has %s of recurrent state; "
                "STOKER_STATE_CACHE_SLOTS sets the number of states",
                *(running, config.max_num_seqs, format_bytes(self.state_bytes)),
            )
        running = min(running, config.max_num_seqs)
        kept = total - running if config.enable_prefix_caching else 0
        if not config.state_cache_slots:
            kept = min(kept, max(3 * running, 64))
            if config.kv_cache_tokens:
                kept = min(kept, max(config.kv_cache_tokens // _TOKENS_FOR_A_CHECKPOINT, 8))
        return StateCache(self._backend, self.page_size, running, kept)

    def affordable_pages(self) -> int:
        """As `stoker serve` would size the cache. The host fits its context length to it."""
        slots = max(self._all_states, 2)  # the fewest that a config takes
        config = replace(self._config, max_model_len=None, state_cache_slots=slots)
        size = size_cache(config, self._backend, self._max_model_len)
        return -(-size.num_blocks.full // self._blocks_per_page)

    def allocate(self, num_pages: int) -> None:
        count = num_pages * self._blocks_per_page
        num_blocks = PerGroup(
            count, count * bool(self._backend.block_bytes.window), self._all_states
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
        if self.states:
            logger.info(
                "Recurrent states: %d for running requests and %d for the prefix cache (%s)",
                *(self.states.num_running, self.states.num_checkpoints),
                format_bytes(self._all_states * self.state_bytes),
            )

    def forward(self, chunks: Iterable[Chunk]) -> Logits:
        """A chunk lists the host's pages as its `block_ids`, and may list more than it needs."""
        chunks = list(chunks)
        while self.states and (cuts := self.states.cuts(chunks)):
            heads = []
            for at, count in cuts.items():
                tokens, start = chunks[at].token_ids, chunks[at].past_len
                heads.append(chunks[at]._replace(token_ids=tokens[:count], num_wanted=0))
                chunks[at] = chunks[at]._replace(token_ids=tokens[count:], past_len=start + count)
            self._run(heads)
        return self._run(chunks)

    def _run(self, chunks: list[Chunk]) -> Logits:
        logits = self._backend.forward(StepBatch.from_chunks(map(self._in_blocks, chunks)))
        if self.states:
            for chunk in chunks:
                self.states.advance(chunk)
        return logits

    def _in_blocks(self, chunk: Chunk) -> Chunk:
        blocks, each = chunk.block_ids, self._blocks_per_page
        if each > 1:
            blocks = [page * each + part for page in blocks for part in range(each)]
        needed = -(-(chunk.past_len + len(chunk.token_ids)) // self._backend.block_size)
        earlier = self.states.progress(chunk).latest_ids if self.states else ()
        return chunk._replace(block_ids=blocks[:needed], earlier_ids=earlier)
