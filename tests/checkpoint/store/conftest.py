import pytest
from support.gguf_files import save_llama_gguf
from support.hub import serve_hub, use_hub


@pytest.fixture(autouse=True)
def hub(tiny_llama, tmp_path, monkeypatch):
    """Both stores are empty, and no test here sees the user's."""
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr("stoker.checkpoint.store.download._RETRY_SECONDS", 0)
    with serve_hub(tiny_llama) as hub:
        use_hub(hub, tmp_path / "hub", monkeypatch)
        yield hub


@pytest.fixture(scope="session")
def ggufs(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    kinds = "F32", "Q8_0"
    return {kind: save_llama_gguf(folder / f"m-{kind}.gguf", tiny_llama, kind) for kind in kinds}
