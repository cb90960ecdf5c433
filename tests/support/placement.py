"""A balancer over made-up targets."""

from stoker.protocol.kv_events.events import BlocksStored, CacheId, pack_tokens
from stoker.router.placement.balancer import Balancer
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.kv_index.keys import PromptKeys
from stoker.router.placement.lease import RequestInfo
from stoker.router.placement.target import Target


class Fleet:
    def __init__(self, size=2, events=True, cache_tokens=100_000, policy="cache-aware"):
        self.index = KVIndex()
        self.balancer = Balancer(self.index, policy)
        self.targets = [Target(16, cache_tokens, rank, f"w{rank}") for rank in range(size)]
        for target in self.targets if events else ():
            target.feed = EventFeed(self.index, CacheId("pod", "m", target.rank))
            target.feed.is_connected = True
        self.now = 0.0

    def place(self, tokens, only=None, **info):
        self.now += 0.001
        targets = self.targets if only is None else [self.targets[only]]
        candidates = dict.fromkeys(targets, (PromptKeys(tokens),))
        return self.balancer.place(candidates, RequestInfo(**info), self.now)

    def serve(self, tokens, only=None, seconds=0.0):
        lease = self.place(tokens, only)
        self.now += seconds
        lease.end_prefill(self.now)
        lease.close(self.now)
        return lease

    def announce(self, rank, tokens, tier="gpu"):
        hashes = list(range(1, len(tokens) // 16 + 1))
        event = BlocksStored(hashes, None, pack_tokens(tokens[: 16 * len(hashes)]), 16, tier)
        self.index.apply(CacheId("pod", "m", rank), [event])
        return hashes


def text(number, length):
    return [number] * length
