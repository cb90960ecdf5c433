"""Atheris finds no crash in the parsers that Stoker has of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.fuzz

PROGRAM = Path(__file__).with_name("parser_targets.py")
TARGETS = [
    "kv_events",
    "http_tensors",
    "grpc_tensors",
    "packets",
    "bucket_files",
    "tool_calls",
    "gemma_schemas",
    "gguf_files",
    "gguf_settings",
    "adapters",
    "pythonic_arguments",
    "tekken_files",
]


@pytest.mark.parametrize("target", TARGETS)
def test_no_input_crashes_a_parser(target, seconds, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    flags = [f"-max_total_time={seconds}", "-timeout=60", "-print_final_stats=1"]
    result = subprocess.run(
        [sys.executable, PROGRAM, target, corpus, *flags],
        cwd=tmp_path,  # where it leaves the input that crashed
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stdout[-4000:]
    num_inputs = int(re.search(r"number_of_executed_units: (\d+)", result.stdout)[1])
    first, *_, last = map(int, re.findall(r" ft: (\d+)", result.stdout))
    assert last > first, "no input reached anything that the seeds had not"
    print(f"\n{target}: {num_inputs} inputs")
