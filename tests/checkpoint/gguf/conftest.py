import pytest
from support.gguf_files import llama_contents, save_llama_gguf, write_gguf


@pytest.fixture(scope="session")
def tiny_gguf(tiny_llama, tmp_path_factory):
    """In float32. Shared by all tests: copy it before changing it."""
    return save_llama_gguf(tmp_path_factory.mktemp("tiny-gguf") / "tiny-F32.gguf", tiny_llama)


@pytest.fixture
def changed(tiny_llama, tmp_path):
    """Writes the tiny model with other metadata or tensors. None removes one."""

    def write(metadata=None, tensors=None, name="tiny.gguf", **options):
        own_metadata, own_tensors = llama_contents(tiny_llama)
        kept = {k: v for k, v in (own_tensors | (tensors or {})).items() if v is not None}
        return write_gguf(tmp_path / name, own_metadata | (metadata or {}), kept, **options)

    return write
