"""What vLLM and SGLang say of themselves: their load, their cache and their event sockets."""

import logging
import re
from typing import Any

from stoker.protocol.kv_events.events import MAX_RANKS
from stoker.router.fleet.address import Address
from stoker.router.placement.kv_events.subscriber import EventSource

logger = logging.getLogger(__name__)

# The whole page is large, and a parser would take milliseconds of the event loop for each worker.
_SAMPLE = re.compile(
    r"^(?:vllm:(?P<vllm>num_requests_running|num_requests_waiting|cache_config_info)"
    r"|sglang:(?P<sglang>num_running_reqs|num_queue_reqs|page_size|max_total_num_tokens))"
    r"(?P<labels>\{.*\}|) (?P<value>\d{1,12}(?:\.\d+)?(?:e\+?\d\d?)?)",
    re.MULTILINE,
)
_PRESSURE = re.compile(
    r"^(?:(?P<waiting>vllm:num_requests_waiting|sglang:num_queue_reqs)"
    r"|vllm:kv_cache_usage_perc|sglang:token_usage)"
    r"(?:\{.*\}|) (?P<value>\d{1,12}(?:\.\d+)?(?:e[+-]?\d\d?)?)",
    re.MULTILINE,
)
_LABEL = re.compile(r'(\w+)="(\d{1,12})"')


def read_metrics(page: str) -> tuple[int, int | None, int | None]:
    """Sequences running or waiting, on all ranks; a block's tokens; and one rank's cache's."""
    num_sequences, block_size, cache_tokens = 0, None, None
    for sample in _SAMPLE.finditer(page):
        value = int(float(sample["value"]))
        match sample["vllm"] or sample["sglang"]:
            case "cache_config_info":
                labels = {name: int(number) for name, number in _LABEL.findall(sample["labels"])}
                block_size = labels.get("block_size")
                cache_tokens = (block_size or 0) * labels.get("num_gpu_blocks", 0) or None
                if 'enable_prefix_caching="False"' in sample["labels"]:
                    cache_tokens = 0
            case "page_size":
                block_size = value
            case "max_total_num_tokens":
                cache_tokens = value
            case _:
                num_sequences += value
    return num_sequences, block_size, cache_tokens


def read_pressure(page: str) -> tuple[int | None, float | None]:
    """Sequences waiting, on all ranks, and the share of the fullest rank's cache that is in use."""
    samples = [(each["waiting"], float(each["value"])) for each in _PRESSURE.finditer(page)]
    queues = [int(value) for is_queue, value in samples if is_queue]
    usages = [value for is_queue, value in samples if not is_queue]
    return sum(queues) if queues else None, max(usages, default=None)


def advertised_sources(answer: dict[str, Any], address: Address) -> list[EventSource]:
    """By rank, from vLLM's /kv_event_sources or SGLang's /server_info."""
    try:
        if "0" in answer:
            return [_vllm_source(answer[str(rank)], address) for rank in range(len(answer))]
        if config := answer.get("kv_events"):
            ranks = range(min(config.get("dp_size") or 1, MAX_RANKS))
            return [_sglang_source(config, address, rank) for rank in ranks]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        logger.warning("%s describes its KV events in an unknown way: %r", address.url, error)
    return []


def _vllm_source(config: dict[str, Any], address: Address) -> EventSource:
    replay = config.get("replay_endpoint")
    return EventSource(address.reach(config["endpoint"]), replay and address.reach(replay))


def _sglang_source(config: dict[str, Any], address: Address, rank: int) -> EventSource:
    def reach(port: int) -> str:
        return address.reach(f"tcp://{config['endpoint_host']}:{port}", rank)

    replay_port = config.get("replay_endpoint_port_base")
    return EventSource(reach(config["endpoint_port_base"]), replay_port and reach(replay_port))
