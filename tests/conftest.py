import os
import signal

import hypothesis
import pytest
from support.tiny import save_tiny_checkpoint

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the servers that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Tests and their servers keep no packed weights in the user's home."""
    os.environ["STOKER_CACHE_DIR"] = str(tmp_path_factory.mktemp("stoker-cache"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Shared by all tests: copy it before changing it."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
