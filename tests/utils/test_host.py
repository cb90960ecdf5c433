"""The CPU and memory allowance, read from fake /proc and /sys trees."""

import os
import subprocess
import sys

import pytest

import stoker
from stoker.cli.main import main
from stoker.utils import host

GIB = 2**30
V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "5:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n1:name=systemd:/\n0::/"}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A machine of 8 cores with two threads each, and 16 GiB available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    machine = {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {16 * 2**20} kB"}
    for cpu in range(16):
        path = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        machine[path] = f"{cpu % 8},{cpu % 8 + 8}"

    def write(membership, cgroup_files):
        limits = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
        for name, text in (machine | membership | limits).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ({}, {}, 8),
        (V2, {"pod/app/cpu.max": "max 100000"}, 8),
        (V2, {"pod/app/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/app/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "6400000 100000"}, 8),
        (V2, {"pod/app/cpu.max": "600000 100000", "pod/cpu.max": "300000 100000"}, 3),
        ({"proc/self/cgroup": "0::/"}, {"cpu.max": "200000 50000"}, 4),
        (V1, {"cpu/docker/1/cpu.cfs_quota_us": -1, "cpu/docker/1/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/docker/1/cpu.cfs_quota_us": 3000, "cpu/docker/1/cpu.cfs_period_us": 1000}, 3),
        # Docker mounts the container's own group at the top.
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_cores(tree, membership, files, cores):
    assert host.usable_cores(tree(membership, files)) == cores


def test_cores_follow_the_affinity_mask(tree, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1, 2})
    assert host.usable_cores(tree({}, {})) == 3


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ({}, {}, 16),
        (V2, {"pod/app/memory.max": "max", "pod/app/memory.current": GIB}, 16),
        (V2, {"pod/app/memory.max": 4 * GIB, "pod/app/memory.current": GIB}, 3),
        (V2, {"pod/memory.max": "max", "pod/memory.high": 3 * GIB, "pod/memory.current": GIB}, 2),
        (V2, {"pod/memory.max": 2 * GIB, "pod/memory.high": "max", "pod/memory.current": GIB}, 1),
        (V2, {"pod/memory.max": 64 * GIB, "pod/memory.current": GIB}, 16),
        (V2, {"pod/memory.max": GIB, "pod/memory.current": 2 * GIB}, 0),
        (
            V2,
            {
                "pod/memory.max": 4 * GIB,
                "pod/memory.current": 4 * GIB,
                "pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
            3,
        ),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": 1}, 16),
        (
            V1,
            {
                "memory/docker/1/memory.limit_in_bytes": 4 * GIB,
                "memory/docker/1/memory.usage_in_bytes": 3 * GIB,
                "memory/docker/1/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            2,
        ),
    ],
)
def test_memory(tree, membership, files, gib):
    assert host.free_memory(tree(membership, files)) == gib * GIB


def test_windows_is_refused_in_one_line(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(SystemExit, match=r"^error: Windows is not supported[^\n]*$"):
        main()
    with pytest.raises(stoker.StokerError, match="Windows is not supported"):
        stoker.__getattr__("LLM")


def test_the_command_gets_that_far_without_the_modules_that_windows_lacks():
    lacking = "fcntl", "resource", "termios", "uvloop"
    code = f"import sys; sys.modules.update(dict.fromkeys({lacking})); import stoker.cli.main"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
