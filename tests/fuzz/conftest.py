import os

import pytest


@pytest.fixture
def seconds():
    """For each target."""
    return int(os.environ.get("FUZZ_SECONDS", 45))
