import pytest
import tokenizers
from support.server import EXACT, RIGGED_STOKER, Server


@pytest.fixture(scope="session")
def server(tiny_llama):
    """Exact arithmetic, under the names "tiny" and "org/alias"."""
    names = ["--served-model-name", "tiny", "--served-model-name", "org/alias"]
    with Server(tiny_llama, *EXACT, *names) as running:
        yield running


@pytest.fixture(scope="session")
def tokenizer(tiny_llama):
    return tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))


@pytest.fixture
def rigged(tiny_llama, tmp_path):
    """Makes a server that obeys the switches in tmp_path."""

    def make(*flags, **options):
        env = {"SWITCHES": tmp_path}
        return Server(tiny_llama, *flags, env=env, program=RIGGED_STOKER, **options)

    return make
