"""Which workers a router is told to have, by its flags and by discovery."""

from collections.abc import Callable, Sequence

from stoker.protocol.errors import StokerError
from stoker.router.fleet.address import Address
from stoker.router.fleet.discovery.source import Skips, Source, Watcher


class Roster:
    """Where several name one URL, the flags come first, and then the sources in their order."""

    def __init__(
        self,
        given: Sequence[Address],
        sources: Sequence[Source],
        limit: int,
        on_change: Callable[[Source], None],
    ) -> None:
        self.watchers = [Watcher(source, self._take) for source in sources]
        self._given = {address.url: address for address in given}
        self.addresses = dict(self._given)  # by URL
        self._found: dict[Watcher, list[Address]] = {watcher: [] for watcher in self.watchers}
        self._skips = {watcher: Skips(watcher.source.name) for watcher in self.watchers}
        self._limit = limit
        self._on_change = on_change

    def _take(self, watcher: Watcher) -> None:
        found, reasons = [], {}
        for text in sorted(watcher.listing):
            try:
                found.append(Address.parse(text))
            except StokerError as error:
                reasons[text.rpartition("@")[2]] = str(error)  # without any password
        others = (len(each) for key, each in self._found.items() if key is not watcher)
        room = max(self._limit - len(self._given) - sum(others), 0)
        if len(found) > room:
            found.sort(key=lambda address: address.url not in self.addresses)
            reasons["further workers"] = f"a router takes up to {self._limit}"
        self._skips[watcher].report(reasons)
        self._found[watcher] = found[:room]
        self.addresses = dict(self._given)
        for addresses in self._found.values():
            for address in addresses:
                self.addresses.setdefault(address.url, address)
        self._on_change(watcher.source)
