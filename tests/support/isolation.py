"""A network that has only loopback, for programs that would otherwise call home."""

import subprocess
from contextlib import contextmanager


@contextmanager
def loopback_only():
    """Yields the prefix that runs a command inside. Every port is free there."""
    hold = "ip link set lo up && echo ready && exec cat"
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--net", "sh", "-c", f"PATH=$PATH:/usr/sbin:/sbin; {hold}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout.readline() == b"ready\n", "this needs user namespaces, and iproute2"
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
