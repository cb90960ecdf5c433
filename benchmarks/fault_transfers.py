"""The faults of faults.py that strike a worker while KV blocks are on their way to or from it."""

import asyncio
import secrets
import signal
import time
from collections import Counter

from fault_fleet import BLOWS

from stoker.protocol.kv_transfer import PLAN_HEADER, TransferPlan, signed_header

ATTEMPTS = 10  # on a busy machine, a transfer may be nearly over before it is seen
LATEST = 0.75  # the share of a prompt's blocks that may have been sent when the signal is
SENT, RECEIVED = (f"stoker_kv_transfer_{each}_bytes_total" for each in ("sent", "received"))


class Cutter:
    """Moves one long prompt, under a new salt each time, while no other request can move blocks.

    So the workers' counters tell how far it has come, and their bandwidth how far it can have.
    """

    def __init__(self, fleet, clients, case):
        self._fleet, self._clients, self._case = fleet, clients, case
        self.num_cut = Counter()  # by victim and blow

    async def measure(self):
        """Before any other request runs."""
        before = await self._fleet.total(self._fleet.prefiller, SENT)
        await self._ask(self._fleet.router)
        self._size = await self._fleet.total(self._fleet.prefiller, SENT) - before
        if not self._size:
            raise RuntimeError("the prefill worker sent no blocks")

    async def cut(self, victim, blow):
        attempt = {"source": self._pull, "puller": self._prefill, "prefiller": self._prefill}
        for _ in range(ATTEMPTS):
            if await attempt.get(victim, self._handover)(victim, blow):
                self.num_cut[f"{victim} {BLOWS[blow]}"] += 1
                return
        raise RuntimeError("no transfer was caught in flight; lower --bandwidth")

    async def _pull(self, victim, blow):
        """The plan is a router's, since a real one may find it better to go to the holder."""
        fleet, (source, puller), salt = self._fleet, self._fleet.workers, secrets.token_hex()
        plan = {PLAN_HEADER: signed_header(fleet.key, TransferPlan((source.url,)))}
        async with self._clients.apart():
            await self._ask(source, salt)
            struck = await self._strike(source, lambda: self._ask(puller, salt, plan), True, blow)
        return await self._recover(*struck, blow)

    async def _prefill(self, victim, blow):
        fleet = self._fleet
        async with self._clients.apart():
            struck = await self._strike(
                fleet.prefiller, lambda: self._ask(fleet.router), victim == "prefiller", blow
            )
        return await self._recover(*struck, blow)

    async def _handover(self, victim, blow):
        fleet, donor = self._fleet, self._fleet.workers[0]

        def drain():
            fleet.workers.remove(donor)
            donor.process.terminate()
            return asyncio.create_task(asyncio.to_thread(donor.process.wait))

        async with self._clients.apart():
            await self._ask(donor)
            struck, ended, is_in_time = await self._strike(donor, drain, victim == "donor", blow)
        if struck is donor:  # the router has dropped it already, but it may have requests
            await asyncio.gather(self._clients.settle(), fleet.start_worker())
            donor.process.kill()
            await ended
        else:
            await asyncio.gather(self._recover(struck, ended, True, blow), fleet.start_worker())
            if status := await ended:
                raise RuntimeError(f"a drained worker exited with {status}")
        return is_in_time

    async def _strike(self, sender, begin, at_sender, blow):
        """Returns the victim if there was one, the task of `begin`, and whether it was in time."""
        fleet = self._fleet
        others = [each for each in fleet.workers if each is not sender]

        async def counts():
            received = (fleet.total(each, RECEIVED) for each in others)
            return await asyncio.gather(fleet.total(sender, SENT), *received)

        def is_in_time():
            sent = now[0] - before[0] + (time.monotonic() - asked_at) * fleet.bandwidth * 1e6
            return sent < LATEST * self._size

        before, task = await counts(), begin()
        while not task.done():
            asked_at, now = time.monotonic(), await counts()
            if None in now:  # a donor has ended
                break
            grown = zip(others, before[1:], now[1:], strict=True)
            if receiver := next((each for each, old, new in grown if new > old), None):
                if not is_in_time():
                    break
                victim = sender if at_sender else receiver
                fleet.signal(victim, blow)
                return victim, task, is_in_time()
            await asyncio.sleep(0.01)
        return None, task, False

    async def _recover(self, victim, task, is_in_time, blow):
        if victim is not None:
            await self._fleet.wait_until_out(victim)
            if blow == signal.SIGSTOP:  # no request may need it to wake
                await asyncio.gather(task, self._clients.settle())
                await self._fleet.thaw(victim)
            else:
                await self._fleet.start_worker(victim.port, victim.role)
        await task
        return is_in_time

    def _ask(self, server, salt=None, headers=None):
        body, expected = self._case
        body = body | {"cache_salt": salt or secrets.token_hex()}
        return self._clients.send(server.url, body, expected, True, headers)
