"""`stoker triton-worker` and the program that it launches, here a script that never gets ready."""

import psutil
from support.server import Server, wait_until


class Launcher(Server):
    subcommand = "triton-worker"


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_neither_triton_nor_its_children_outlive_a_killed_worker(tmp_path):
    program = tmp_path / "tritonserver"
    program.write_text("#!/bin/sh\nsleep 1000 &\nwait\n")
    program.chmod(0o755)
    with Launcher("--model-repository", tmp_path, "--tritonserver", program, wait=False) as worker:
        parent = psutil.Process(worker.process.pid)
        wait_until(lambda: "sleep" in [each.name() for each in parent.children(recursive=True)])
        (launched,) = (each for each in parent.children() if each.name() == "tritonserver")
        family = [launched, *launched.children()]
        worker.process.kill()
        wait_until(lambda: not any(map(is_alive, family)))
