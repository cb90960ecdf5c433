import pytest
from support.gguf_files import (
    idefics3_contents,
    llama_contents,
    save_llama_gguf,
    with_tokens,
    write_gguf,
)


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


@pytest.fixture(scope="session")
def smol_gguf(tiny_llama, tmp_path_factory):
    """The tiny model with Idefics3's tokens. Shared by all tests."""
    metadata, tensors = llama_contents(tiny_llama)
    metadata |= with_tokens(metadata, "<image>", "<fake_token_around_image>")
    path = tmp_path_factory.mktemp("smol-gguf") / "smol-F32.gguf"
    return write_gguf(path, metadata | {"general.name": "Smol 1B"}, tensors)


@pytest.fixture
def mmproj(tmp_path):
    """Writes a tower for `smol_gguf`, with other metadata or tensors. None removes one."""

    def write(name="mmproj-F16.gguf", metadata=None, tensors=None, text_width=128, seed=0):
        own_metadata, own_tensors = idefics3_contents(text_width, seed)
        kept = {k: v for k, v in (own_tensors | (tensors or {})).items() if v is not None}
        return write_gguf(tmp_path / name, own_metadata | (metadata or {}), kept)

    return write
