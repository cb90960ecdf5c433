"""The manual is true: its links lead somewhere, its reference is current, and its tutorial runs."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support.server import PATIENCE, environment

ROOT = Path(__file__).resolve().parents[1]
PORTS = ("8000", "8001", "8080")  # of getting-started.md
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    for link in re.findall(r"\]\(((?!https?:)[^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {target for target, _ in links(PAGES[0])} == set()


@pytest.mark.parametrize("name", ["architecture.md", "extending.md", "development.md"])
def test_the_source_paths_that_a_page_names_exist(name):
    paths = re.findall(r"`([\w/]+(?:\.py|\.h|/))`", prose(ROOT / "docs" / name))
    folders = [ROOT, ROOT / "src/stoker"]
    packages = "models", "plugins", "backends/native", "backends/openvino"
    folders += [folders[1] / each for each in packages]
    assert paths
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []


def test_the_reference_is_current():
    command = [sys.executable, ROOT / "scripts/generate_reference.py", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_getting_started_runs_as_written(tmp_path):
    """But for its ports, and for the install, which `.ci/run plain_install` does."""
    page = (ROOT / "docs/getting-started.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    script = re.sub(r"^(pip install|python3 -m venv) .*", "", "".join(blocks), flags=re.MULTILINE)
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = {old: new.getsockname()[1] for old, new in zip(PORTS, taken, strict=True)}
    script = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: str(ports[port[0]]), script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=tmp_path,
        env=environment(PATH=path, STOKER_PORT=ports["8000"]),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, _ = shell.communicate(timeout=3 * PATIENCE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, output
    assert "Paris" in output and "Tokyo" in output, output
    assert len(set(re.findall(r"x-stoker-worker: (\S+)", output))) == 1, output
    first, second = map(int, re.findall(r"x-stoker-matched-tokens: (\d+)", output))
    assert first == 0 < second
