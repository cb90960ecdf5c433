"""Every benchmark at a toy size, so that none rots. Their figures mean nothing here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.families import FAMILIES
from support.server import Server, environment
from support.tiny import save_tiny_checkpoint
from support.vision import save_vision_checkpoint

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
# A command line, and words from the end of its report. It runs in the folder of `workplace`.
RUNS = {
    "accuracy.py toy --variants native-int8 native-int4": "| native-int4 | 0.",
    "adapters.py toy --rounds 1 --tokens 4": "of the base model's speed",
    "batch.py toy --rows 20 --max-tokens 4 --kills 0": "20 rows, each exactly once",
    "behaviour.py toy --only python_share": "HTTP threads' CPU time",
    "chart.py speed.json accuracy.json speed.svg": "Wrote speed.svg",
    "compare.py toy --contenders native-int8-u8 limit --workloads prefill 4k shared-4k "
    "--rounds 1 --threads 1 --peers peers": "| decode shared-4k |",
    "drafts.py toy toy --no-llama --rounds 1 --batch-rounds 0 --max-tokens 8": "code at 0.7: ",
    "embeddings.py --task embed --rounds 1 --requests 1": "cosine: least",
    "experts.py --backend native --folder .": "peak memory",
    "images.py seeing --no-llama --rounds 1": "| Stoker |",
    "index.py --entries 5000": "on two tiers",
    "input_limits.py --only depth": "| depth |",
    "instruction_sets.py toy --tokens 1 40 --rounds 1": "| 40 | ",
    "neighbours.py wordy --only choices --seconds 4": "choices",
    "plugins.py toy --contenders stoker --workloads single-stream --rounds 1": "| `stoker serve` |",
    "random_checkpoint.py toy random": "",
    "routing.py toy --rounds 1 --only overhead": "more through the router",
    "schema_coverage.py schemas --count 1": "'accepted': 1",
    "soak.py toy --minutes 0.1": "ok: no block leaked",
    "start_up.py toy --no-llama --rounds 1": "| Stoker, second start |",
    "static_shapes.py fit trace.jsonl": "Chunks of 2048",
    "structure.py toy --schemas 2": "1 queued at once",
    "switching.py toy wordy --switches 4": ", 0 failed",
    "transfer.py toy --rounds 1 --tokens 200 --seconds 0.5 --only move roles": "| p99 gap, s |",
    "tensors.py memory --rounds 1": "Python model  grpc",
}
JUDGE_SPEED = {"neighbours.py", "soak.py"}  # and so may exit with 1 at this size
RUN_ELSEWHERE = {
    "faults.py": "tests/outside/test_fault_run.py",
    "triton_install.py": ".ci/run",
}
NOT_RUN = {"genai_worker.py"}  # it needs OpenVINO GenAI, in an environment of its own


def test_no_script_is_left_out():
    texts = {path.name: path.read_text() for path in BENCHMARKS.glob("*.py")}
    covered = {command.split()[0] for command in RUNS} | RUN_ELSEWHERE.keys() | NOT_RUN
    imports = r"^ *(?:from|import) (\w+)"
    imported = {f"{m}.py" for text in texts.values() for m in re.findall(imports, text, re.M)}
    is_script = {name for name, text in texts.items() if "__main__" in text or name not in imported}
    assert is_script == covered
    for name, runner in RUN_ELSEWHERE.items():
        assert name in (BENCHMARKS.parent / runner).read_text()


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    # The benchmarks send token ids up to 30,000, in prompts of thousands.
    sizes = {"vocab_size": 30_000, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    save_tiny_checkpoint(folder / "toy", **sizes)
    save_tiny_checkpoint(folder / "moe-2b", **FAMILIES["mixtral"], **sizes)
    (folder / "moe-2b-active").symlink_to("toy")
    save_tiny_checkpoint(folder / "wordy")  # its tokenizer has text for nearly every id
    save_vision_checkpoint(folder / "seeing", "idefics3")
    (folder / "schemas").mkdir()
    (folder / "schemas" / "flag.json").write_text('{"type": "boolean"}')
    requests = (json.dumps({"input_length": 300 * number}) for number in range(1, 41))
    (folder / "trace.jsonl").write_text("\n".join(requests))
    names = ("native-int8", "native-int4", "llama-q8_0")
    speeds = {name: {"prefill": [90, 100]} for name in names}
    (folder / "speed.json").write_text(json.dumps({"samples": speeds}))
    (folder / "accuracy.json").write_text(json.dumps({"divergences": dict.fromkeys(names, 0.1)}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("command", RUNS, ids=lambda command: command.split()[0])
def test_it_runs_to_its_report(workplace, command):
    script, *arguments = command.split()
    result = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments],
        cwd=workplace,
        env=environment(),
        capture_output=True,
        text=True,
    )
    log = result.stdout + result.stderr
    assert RUNS[command] in result.stdout and "Traceback" not in log, log
    assert result.returncode == 0 or script in JUDGE_SPEED, log


@pytest.mark.slow
def test_any_running_server_is_a_peer(workplace):
    arguments = ["toy", "--contenders", "--workloads", "single-stream", "--rounds", "1"]
    with Server(workplace / "toy") as server:
        command = [sys.executable, BENCHMARKS / "compare.py", *arguments, "--peers", "peers"]
        command += ["--peer", f"another={server.url}/v1"]
        report = subprocess.run(command, cwd=workplace, check=True, capture_output=True, text=True)
    assert re.search(r"\| another \| \d", report.stdout)
