"""The processes of faults.py, all on loopback: etcd, a router and its workers."""

import asyncio
import os
import secrets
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
    role: str | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


class Fleet:
    def __init__(self, session, model, folder, bandwidth):
        self.key, self.bandwidth = secrets.token_hex(), bandwidth  # MB/s
        self._session, self._model, self._folder = session, model, folder
        (folder / "logs").mkdir()
        self._processes = []
        self._etcd_port, self._peer_port = _free_port(), _free_port()
        self._discover = "--discover", f"etcd://127.0.0.1:{self._etcd_port}/stoker"
        self.workers = []  # those that are well, oldest first, without the prefill worker
        self._blows = {}
        self.seconds_to_out = defaultdict(list)  # by blow

    async def start(self):
        await self.start_etcd()
        self.router = self._stoker(_free_port(), "route")
        await self._until(lambda: self._answers(f"{self.router.url}/workers"), self.router)
        roles = "both", "both", "prefill"
        await asyncio.gather(*(self.start_worker(role=role) for role in roles))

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

    async def start_worker(self, port=None, role="both"):
        flags = "--backend", "native", "--threads", 1, "--kv-cache-tokens", 4096, "--role", role
        flags += "--max-model-len", 512, "--kv-transfer-bandwidth", self.bandwidth
        worker = self._stoker(port or _free_port(), "serve", self._model, *flags)
        await self._admit(worker._replace(role=role))

    async def thaw(self, worker):
        worker.process.send_signal(signal.SIGCONT)
        await self._admit(worker)

    async def strike(self, blow):
        """Signals the oldest worker while it has requests, and returns it once it is out."""
        worker = self.workers.pop(0)
        await self._until(lambda: self._state(worker, "requests_in_flight"), worker)
        self.signal(worker, blow)
        await self.wait_until_out(worker)
        return worker

    def signal(self, worker, blow):
        self._blows[worker] = blow, time.monotonic()
        worker.process.send_signal(blow)
        if worker in self.workers:
            self.workers.remove(worker)

    async def wait_until_out(self, worker):
        async def is_out():
            return not await self._state(worker, "healthy")

        blow, struck_at = self._blows.pop(worker)
        await self._until(is_out, self.router)
        self.seconds_to_out[BLOWS[blow]].append(time.monotonic() - struck_at)
        if blow == signal.SIGKILL:
            await asyncio.to_thread(worker.process.wait)  # so that its port is free

    async def total(self, server, name):
        """The sum of a counter's series. None if the server has ended."""
        with suppress(aiohttp.ClientError):
            async with self._session.get(f"{server.url}/metrics") as response:
                lines = (await response.text()).splitlines()
            own = "\n".join(line for line in lines if line.startswith(name))  # it is polled
            families = text_string_to_metric_families(own)
            return round(sum(sample.value for family in families for sample in family.samples))
        return None

    async def _admit(self, worker):
        await self._until(lambda: self._state(worker, "healthy"), worker)
        if worker.role == "prefill":
            self.prefiller = worker
        else:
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
        env = os.environ | NO_TELEMETRY | {"STOKER_FLEET_KEY": self.key}
        with (self._folder / "logs" / f"{name}-{port}.log").open("a") as log:
            process = subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log)
        self._processes.append(process)
        return Member(port, process)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
