"""Opens the disk tier under a name for exactly what computes its blocks."""

import logging
from hashlib import sha256
from pathlib import Path

from stoker.backends.base import Backend, Chunk, StepBatch
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.engine.kv_cache.connectors.disk.entries import EntryFolder
from stoker.engine.kv_cache.connectors.disk.tier import DiskTier
from stoker.protocol.kv_events.events import CacheGroup
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)


def open_disk_tier(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend, context_len: int, share: float
) -> DiskTier | None:
    """Before the engine's first step, since it writes to a block."""
    if config.kv_disk_cache is None:
        return None
    identity = sha256(f"{backend.description}, context {context_len}".encode())  # for LongRoPE
    identity.update(checkpoint.content_digest())
    # A block's own bytes stand for what no setting shows: kernels, layouts and libraries' versions.
    length = min(backend.block_size, context_len, config.max_num_batched_tokens)
    backend.forward(StepBatch.from_chunks([Chunk([n % 2 for n in range(length)], 0, [0], 1)]))
    for kind in CacheGroup:
        if backend.block_bytes[kind]:
            identity.update(backend.read_block(kind, 0).data)

    folder = EntryFolder(Path(config.kv_disk_cache).expanduser(), identity.digest())
    disk = DiskTier(folder, int(config.kv_disk_cache_size * 2**30 * share), backend)
    logger.info(
        "Disk cache: %d tokens in %s (at most %s)",
        sum(each.content.kind is CacheGroup.FULL for each in disk.snapshot()) * backend.block_size,
        folder.path,
        format_bytes(disk.max_bytes),
    )
    return disk
