"""Models by name, from a mock hub."""

import json

import pytest
from support.hub import MODEL, serve_hub
from support.server import Server, error_line, run_stoker, wait_until


@pytest.fixture
def hub(tiny_llama):
    with serve_hub(tiny_llama) as running:
        yield running


@pytest.fixture
def env(hub, tmp_path):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": tmp_path,
        "HF_HUB_CACHE": tmp_path / "hub",
        "HF_TOKEN": "",
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_DISABLE_PROGRESS_BARS": 0,
    }


def failure(env, *arguments):
    return error_line(run_stoker("serve", *arguments, "--port", 0, env=env))


def test_a_gated_revision_is_downloaded_with_a_token_and_then_served_offline(hub, env):
    files = hub.revisions["main"]
    config = json.loads(files["config.json"]) | {"max_position_embeddings": 128}
    unwanted = {"pytorch_model.bin": b"x", "modeling.py": b"x"}
    hub.revisions["short"] = files | unwanted | {"config.json": json.dumps(config).encode()}
    hub.token = "hf_secret"
    assert f"{MODEL} is gated" in failure(env, MODEL)

    with Server(MODEL, "--revision", "short", env=env | {"HF_TOKEN": hub.token}) as server:
        assert server.client.models.retrieve(MODEL).max_model_len == 128
        assert "Downloading model.safetensors (1 of 1)" in server.log
        assert hub.token not in server.log
    assert sorted(hub.downloads) == sorted(files)

    hub.revisions.clear()
    with Server(MODEL, "--revision", "short", env=env | {"HF_HUB_OFFLINE": 1}) as server:
        assert server.complete(model=MODEL, prompt="a")["usage"]["completion_tokens"]


def test_a_mirror_without_a_listing_serves_and_may_then_go_down(hub, env):
    hub.is_mirror = True
    hub.revisions["main"]["chat_template.jinja"] = b"{{ messages[0].content }}"
    chat = {"messages": [{"role": "user", "content": "a"}]}
    with Server(MODEL, env=env) as server:
        assert server.post("/tokenize", **chat).json["count"] == 1
    assert sorted(hub.downloads) == sorted(hub.revisions["main"])

    hub.refused = dict.fromkeys(hub.revisions["main"], 503)
    with Server(MODEL, env=env) as server:
        assert server.post("/tokenize", **chat).json["count"] == 1


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "model.safetensors"])
def test_a_refused_file_is_named_and_not_taken_for_an_absent_one(hub, env, name):
    hub.is_mirror, hub.refused = True, {name: 403}
    assert f"refuses {name} of {MODEL} with status 403; check the name" in failure(env, MODEL)


def test_a_name_that_a_mirror_lacks(hub, env):
    hub.is_mirror = True
    assert "the hub has no config.json for it" in failure(env, "acme/other")


def test_an_unknown_name(env):
    assert "'acme/other' is neither a folder nor a model" in failure(env, "acme/other")


def test_an_unknown_revision(env):
    assert "has no revision 'v9'" in failure(env, MODEL, "--revision", "v9")


def test_offline_with_nothing_cached(env):
    line = failure(env | {"HF_HUB_OFFLINE": 1}, MODEL)
    assert "in the local cache" in line
    assert "offline" in line.lower()


def test_a_model_without_safetensors(hub, env):
    del hub.revisions["main"]["model.safetensors"]
    assert f"{MODEL} has no model.safetensors" in failure(env, MODEL)


def test_an_unsupported_model_fails_before_its_weights_are_downloaded(hub, env):
    hub.revisions["main"]["config.json"] = b'{"model_type": "mamba"}'
    assert "not supported" in failure(env, MODEL)
    assert "model.safetensors" not in hub.downloads


def test_sigterm_does_not_wait_for_a_download(hub, env):
    hub.stalls = True
    with Server(MODEL, env=env | {"HF_HUB_DOWNLOAD_TIMEOUT": 600}, wait=False) as server:
        wait_until(lambda: "model.safetensors" in hub.downloads)
        server.process.terminate()
        assert server.process.wait(20) == 0
