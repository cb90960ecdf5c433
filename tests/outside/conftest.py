import os
import shutil
import subprocess

import pytest

# These programs are to reach nothing but the test's own server, and report to no one.
QUIET = {
    "CI": "true",  # OpenVINO's and NNCF's switch for telemetry
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "disabled",
}


@pytest.fixture
def run_program(tmp_path):
    """Runs a program from PATH in tmp_path. `.ci/run outside_programs` installs them."""

    def run(name, *arguments):
        if shutil.which(name) is None:
            pytest.skip(f"{name} is not on PATH")
        result = subprocess.run(
            [name, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | QUIET | {"HF_HOME": str(tmp_path / "hf")},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run
