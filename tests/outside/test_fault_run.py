"""benchmarks/faults.py, on a tiny model and a real etcd. The two cases have each fault once."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.control_plane import program
from support.server import environment

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "faults.py"
SOME = """kill_puller freeze_source kill_donor drain_and_replace
    kill_and_replace_while_etcd_is_down restart_etcd_without_its_data"""
THE_REST = """kill_and_restart freeze_and_thaw freeze_one_and_kill_another kill_source
    freeze_puller kill_prefiller freeze_prefiller freeze_donor kill_heir freeze_heir"""


@pytest.mark.parametrize(
    ("faults", "num_cut"),
    [
        pytest.param(SOME, 3, marks=pytest.mark.outside, id="some"),
        pytest.param(THE_REST, 7, marks=pytest.mark.chaos, id="the rest"),
    ],
)
def test_no_request_fails_and_no_answer_changes(tiny_llama, faults, num_cut):
    program("etcd")
    flags = "--requests=100", "--max-tokens=64", "--concurrency=8", "--bandwidth=0.4", "--no-timed"
    result = subprocess.run(
        [sys.executable, SCRIPT, "--model", tiny_llama, *flags, "--faults", *faults.split()],
        env=environment(STOKER_HEALTH_CHECK_TIMEOUT=2),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Failed: 0; different: 0" in result.stdout
    assert f"Transfers cut: {num_cut} " in result.stdout
