import os
import shlex
from contextlib import nullcontext

import pytest

from stoker.cli.main import app


@pytest.fixture
def parse(monkeypatch):
    """From a command line to what would be served."""
    for name in [name for name in os.environ if name.startswith(("STOKER_", "VLLM_"))]:
        monkeypatch.delenv(name)
    served = []
    monkeypatch.setattr(
        "stoker.entrypoints.serve.serve", lambda language, *_: served.append(language)
    )
    monkeypatch.setattr("stoker.cli.serve.until_signalled", lambda **_: nullcontext())
    monkeypatch.setattr("stoker.cli.server_options.set_up_logging", lambda *_: None)

    def parse(line):
        app(["serve", *shlex.split(line)], standalone_mode=False)
        return served.pop()

    return parse
