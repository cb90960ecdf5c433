"""Hosts in network namespaces of their own, joined only by a switch that delays and drops packets.

A host's one link is a TUN device, whose other end this process holds. So nothing needs netem or a
firewall, and a link can be cut after an exact number of bytes. Run as a script, it is a host.
"""

import fcntl
import http.client
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from contextlib import ExitStack

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
_PATIENCE_SECONDS = 120


class Host:
    def __init__(self, address):
        self.address = address

    def __enter__(self):
        self._control, theirs = socket.socketpair()
        with theirs:
            command = "unshare", "--map-root-user", "--net", sys.executable, "-I", __file__
            self._holder = subprocess.Popen([*command, self.address], stdin=theirs)
        self.link = self._receive()
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--user", "--net"]
        self.prefix.append("--preserve-credentials")
        return self

    def __exit__(self, *_):
        self._control.close()
        self._holder.wait()
        os.close(self.link)

    def connect(self, port):
        """From the host itself, so that no fault of the network touches it."""
        self._control.send(b".")
        connection = http.client.HTTPConnection(self.address, port)
        connection.auto_open = False  # it must never connect from outside the namespace
        connection.sock = socket.socket(fileno=self._receive())
        connection.sock.settimeout(_PATIENCE_SECONDS)
        connection.sock.connect((self.address, port))
        return connection

    def _receive(self):
        descriptors = socket.recv_fds(self._control, 1, 1)[1]
        assert descriptors, "this needs user namespaces, /dev/net/tun and iproute2"
        return descriptors[0]


class Network:
    """A link is a pair of hosts, and has the same faults in both directions."""

    def __init__(self, num_hosts):
        self.hosts = [Host(f"192.0.2.{number + 1}") for number in range(num_hosts)]
        self.num_dropped = 0
        self._delays, self._limits, self._carried = {}, {}, Counter()

    def __enter__(self):
        with ExitStack() as stack:
            for host in self.hosts:
                stack.enter_context(host)
            self._is_open, switch = True, threading.Thread(target=self._switch)
            switch.start()
            stack.callback(switch.join)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._is_open = False
        self._stack.close()

    def delay(self, one, other, seconds):
        """Each way."""
        self._delays[frozenset((one, other))] = seconds

    def cut(self, one, other, after_bytes=0):
        """Packets are then lost in silence."""
        link = frozenset((one, other))
        self._limits[link] = self._carried[link] + after_bytes

    def heal(self):
        self._delays, self._limits, self.num_dropped = {}, {}, 0

    def _switch(self):
        senders = {host.link: host for host in self.hosts}
        receivers = {socket.inet_aton(host.address): host for host in self.hosts}
        queues = {}  # by link: when each packet is due, and where
        while self._is_open:
            due = min((queue[0][0] for queue in queues.values() if queue), default=float("inf"))
            wait = min(max(due - time.monotonic(), 0), 0.1)
            for descriptor in select.select(senders, [], [], wait)[0]:
                packet = os.read(descriptor, 2**16)
                if packet[0] >> 4 != 4 or not (receiver := receivers.get(packet[16:20])):
                    continue
                link = frozenset((senders[descriptor], receiver))
                if self._carried[link] >= self._limits.get(link, float("inf")):
                    self.num_dropped += 1
                    continue
                self._carried[link] += len(packet)
                due = time.monotonic() + self._delays.get(link, 0)
                queues.setdefault(link, deque()).append((due, receiver, packet))
            for queue in queues.values():
                while queue and queue[0][0] <= time.monotonic():
                    _, receiver, packet = queue.popleft()
                    os.write(receiver.link, packet)


def placed(server, host):
    """Makes a `Server` that has not started run on a host. Its `url` is that host's."""
    server.host, server.ip = host, host.address
    server.address_line = rf"Listening at http://{host.address}:(\d+)"
    server.connect = lambda: host.connect(server.port)
    server._command = [*host.prefix, *server._command, "--host", host.address]
    return server


def _hold(address):
    """Sends its link, and then a new socket for each byte that it is sent."""
    link = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(link, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _IFF_TUN | _IFF_NO_PI))
    script = f"link set lo up\naddress add {address}/24 dev eth0\nlink set eth0 up\n"
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, env=path, check=True)
    control = socket.socket(fileno=0)
    socket.send_fds(control, [b"."], [link])
    while control.recv(1):
        with socket.socket() as made:
            socket.send_fds(control, [b"."], [made.fileno()])


if __name__ == "__main__":
    _hold(sys.argv[1])
