"""The processes of faults.py, all on loopback: etcd, a router and its workers."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from peers import NO_TELEMETRY
from prometheus_client.parser import text_string_to_metric_families

PATIENCE_SECONDS = 300
BLOWS = {signal.SIGKILL: "killed", signal.SIGSTOP: "frozen", signal.SIGTERM: "drained"}


class Member(NamedTuple):
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


class Fleet:
    def __init__(self, session, model, folder):
        self._session, self._model, self._folder = session, model, folder
        (folder / "logs").mkdir()
        self._processes = []
        self._etcd_port, self._peer_port = _free_port(), _free_port()
        self._discover = "--discover", f"etcd://127.0.0.1:{self._etcd_port}/stoker"
        self.workers = []  # those that are well, oldest first
        self.seconds_to_out = defaultdict(list)  # by blow

    async def start(self, num_workers):
        await self.start_etcd()
        self.router = self._stoker(_free_port(), "route")
        await self._until(lambda: self._answers(f"{self.router.url}/workers"), self.router)
        await asyncio.gather(*(self.start_worker() for _ in range(num_workers)))

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    async def start_etcd(self):
        client, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._etcd = self._spawn(
            "etcd",
            self._etcd_port,
            *("etcd", "--data-dir", self._folder / "etcd", "--initial-cluster", f"default={peer}"),
            *("--listen-client-urls", client, "--advertise-client-urls", client),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
        )
        await self._until(lambda: self._answers(f"{client}/health"), self._etcd)

    def kill_etcd(self, lose_data=False):
        self._etcd.process.kill()
        self._etcd.process.wait()
        if lose_data:
            shutil.rmtree(self._folder / "etcd")

    async def start_worker(self, port=None):
        flags = "--backend", "native", "--threads", 1, "--kv-cache-tokens", 16384
        await self._admit(self._stoker(port or _free_port(), "serve", self._model, *flags))

    async def thaw(self, worker):
        worker.process.send_signal(signal.SIGCONT)
        await self._admit(worker)

    async def strike(self, blow):
        """Signals the oldest worker while it has requests, and returns it once it is out."""
        worker = self.workers.pop(0)

        async def is_out():
            return not await self._state(worker, "healthy")

        await self._until(lambda: self._state(worker, "requests_in_flight"), worker)
        struck_at = time.monotonic()
        worker.process.send_signal(blow)
        await self._until(is_out, self.router)
        self.seconds_to_out[BLOWS[blow]].append(time.monotonic() - struck_at)
        if blow == signal.SIGKILL:
            await asyncio.to_thread(worker.process.wait)  # so that its port is free
        return worker

    async def num_moved(self):
        async with self._session.get(f"{self.router.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples)
        return round(sum(s.value for s in samples if s.name == "stoker_router_failures_total"))

    async def _admit(self, worker):
        await self._until(lambda: self._state(worker, "healthy"), worker)
        self.workers.append(worker)

    async def _state(self, worker, field):
        """As the router has it. None if it does not list the worker."""
        async with self._session.get(f"{self.router.url}/workers") as response:
            listed = (await response.json())["workers"]
        return next((each[field] for each in listed if each["url"] == worker.url), None)

    async def _answers(self, url):
        with suppress(aiohttp.ClientError):
            async with self._session.get(url) as response:
                return response.ok
        return False

    async def _until(self, condition, needed):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not await condition():
                if needed.process.poll() is not None:
                    raise RuntimeError(f"{needed.process.args} has ended; see --logs")
                await asyncio.sleep(0.02)

    def _stoker(self, port, subcommand, *arguments):
        command = sys.executable, "-m", "stoker", subcommand, *arguments, *self._discover
        return self._spawn(subcommand, port, *command, "--host", "127.0.0.1", "--port", port)

    def _spawn(self, name, port, *command):
        with (self._folder / "logs" / f"{name}-{port}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=os.environ | NO_TELEMETRY, stdout=log, stderr=log
            )
        self._processes.append(process)
        return Member(port, process)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
