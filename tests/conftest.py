import hypothesis
import pytest
from support.tiny import save_tiny_checkpoint

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Shared by all tests: copy it before changing it."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
