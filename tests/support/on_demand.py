"""A Hub cache of tiny models, for servers that load them on demand."""

import hashlib
import shutil

from support.server import Server


def cache_model(cache, name, folder, version="main"):
    """Lays a checkpoint out as the Hub's library does. Returns its snapshot."""
    repository = cache / f"models--{name.replace('/', '--')}"
    commit = hashlib.sha1(f"{name} {version}".encode()).hexdigest()
    snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return snapshot


class OnDemandServer(Server):
    def __init__(self, cache, *flags, hub=None, ollama=None, **options):
        env = {"HF_HUB_CACHE": cache, "STOKER_BACKEND": "native"}
        env |= {"OLLAMA_MODELS": ollama or cache / "none"}
        env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0} if hub else {"HF_HUB_OFFLINE": 1}
        super().__init__("--kv-cache-tokens", 1024, "--no-calibration", *flags, env=env, **options)

    def loaded(self):
        return {card["id"] for card in self.get("/v1/models").json["data"] if card["loaded"]}

    def unload_all(self):
        for name in self.loaded():
            assert self.post("/stoker/v1/load", model=name, keep_alive=0).status == 200
