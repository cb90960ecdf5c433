"""benchmarks/faults.py, with each fault once, on a tiny model and a real etcd."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.control_plane import program
from support.server import environment

pytestmark = pytest.mark.outside

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "faults.py"


def test_no_request_fails_and_no_answer_changes(tiny_llama):
    program("etcd")
    flags = "--requests=200", "--max-tokens=64", "--concurrency=8", "--no-timed"
    result = subprocess.run(
        [sys.executable, SCRIPT, "--model", tiny_llama, *flags],
        env=environment(STOKER_HEALTH_CHECK_TIMEOUT=2),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Failed: 0; different: 0" in result.stdout
