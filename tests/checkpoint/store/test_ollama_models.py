"""Models in Ollama's store, from manifests that are written here as it writes them."""

import hashlib
import json

import pytest
from support.gguf_files import llama_contents, write_gguf
from support.hub import MODEL
from support.ollama_store import write_manifest
from support.on_demand import OnDemandServer
from support.routing import Router

from stoker.checkpoint import store
from stoker.checkpoint.loader import locate
from stoker.protocol.errors import StokerError

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def add(ggufs, tmp_path):
    def add(path=f"{LIBRARY}/tiny/latest", **layers):
        return write_manifest(tmp_path / "ollama", path, **{"model": ggufs["F32"]} | layers)

    return add


def blob_of(manifest):
    digest = json.loads(manifest.read_text())["layers"][0]["digest"]
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("path", "listed", "others"),
    [
        (f"{LIBRARY}/tiny/latest", "tiny:latest", ["tiny", "TINY:Latest", f"{LIBRARY}/tiny"]),
        (f"{LIBRARY}/tiny3.2/1b-q8_0", "tiny3.2:1b-q8_0", ["library/tiny3.2:1b-Q8_0"]),
        ("registry.ollama.ai/Team/tiny/latest", "Team/tiny:latest", ["team/tiny"]),
        ("hf.co/org/repo/Q8_0", "hf.co/org/repo:Q8_0", ["https://hf.co/org/repo:q8_0"]),
    ],
)
def test_a_model_is_opened_where_it_lies_by_each_of_its_names(add, path, listed, others):
    manifest = add(path)
    (model,) = store.list_stored()
    assert (model.name, model.store, model.format) == (listed, "ollama", "gguf")
    assert model.digest == hashlib.sha256(manifest.read_bytes()).hexdigest()
    for name in listed, *others:
        assert store.find_stored(name) == model
        assert list(locate(name).weight_files) == [blob_of(manifest)]


def test_a_missing_tag_is_answered_with_those_that_are_there(add):
    add(f"{LIBRARY}/tiny/1b")
    assert store.find_stored("tiny") is None
    with pytest.raises(StokerError, match="Ollama's store has tiny:1b"):
        locate("tiny")


def test_a_name_in_both_stores_is_the_hubs_and_each_listed_name_finds_its_own(add, hub, ggufs):
    hub.revisions["main"]["m-Q8_0.gguf"] = ggufs["Q8_0"].read_bytes()
    store.pull(MODEL), store.pull(f"{MODEL}:Q8_0")
    add(f"registry.ollama.ai/{MODEL}/latest"), add(f"registry.ollama.ai/{MODEL}/Q8_0")
    listed = store.list_stored()
    assert {model.name: model.store for model in listed} == {
        MODEL: "hub",
        f"{MODEL}:Q8_0": "hub",
        f"{MODEL}:latest": "ollama",
        f"registry.ollama.ai/{MODEL}:Q8_0": "ollama",
    }
    for model in listed:
        assert store.find_stored(model.name) == model
        assert (locate(model.name).commit is None) == (model.store == "ollama")


DAMAGE = {
    "is missing or cut off": lambda path: blob_of(path).write_bytes(b"GGUF"),
    "has damaged manifest": lambda path: path.write_text(path.read_text()[:-9]),
    "matching regex": lambda path: path.write_text(path.read_text().replace("sha256:", "../")),
    "in its cloud": lambda path: path.write_text(path.read_text().replace(".model", ".system")),
    "for MLX": lambda path: path.write_text(path.read_text().replace(".model", ".tensor")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_model_that_cannot_serve_names_its_cause_and_hides_no_other(add, ggufs, cause):
    add()
    DAMAGE[cause](add(f"{LIBRARY}/bad/latest", model=ggufs["Q8_0"]))
    assert [model.name for model in store.list_stored()] == ["tiny:latest"]
    (fault,) = store.list_faults()
    assert fault.startswith("bad:latest") and cause in fault
    assert store.why_not_served("bad") == fault
    with pytest.raises(StokerError, match=cause):
        locate("bad")
    with pytest.raises(StokerError, match="run `ollama rm bad:latest`"):
        store.remove("bad")


def test_the_store_is_never_changed(add, hub, tmp_path):
    add(system="Be brief.")
    before = contents(tmp_path / "ollama")
    assert store.pull("tiny").store == "ollama"
    with pytest.raises(StokerError, match="run `ollama rm tiny:latest`"):
        store.remove("tiny")
    locate("tiny").tensors()
    assert contents(tmp_path / "ollama") == before and not hub.downloads


def test_what_is_not_as_in_ollama_is_said_at_each_start(add, caplog):
    add(params={"mirostat": 2, "num_ctx": 64}, template="[INST] {{ .Prompt }}")
    for _ in range(2):
        caplog.clear()
        locate("tiny")
        assert "are not used: ['mirostat']" in caplog.text
        assert "TEMPLATE of its Modelfile, which has '[INST]', is in Go" in caplog.text
    add(params={"temperature": -1})
    with pytest.raises(StokerError, match=r"a PARAMETER of its Modelfile .* temperature"):
        locate("tiny")


def test_a_modelfile_applies_on_a_worker_and_through_a_router(add, tiny_llama, tmp_path):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    system, own, user = (
        {"role": role, "content": text}
        for role, text in [("system", "Be brief."), ("system", "Be long."), ("user", "Why")]
    )
    metadata, tensors = llama_contents(tiny_llama)
    del metadata["tokenizer.chat_template"]
    bare = write_gguf(tmp_path / "bare.gguf", metadata, tensors)
    add()
    add(f"{LIBRARY}/bare/latest", model=bare, template="<|im_start|>user\n{{ .Prompt }}")
    parameters = {"temperature": 0, "num_predict": 6}
    add(f"{LIBRARY}/brief/latest", system=system["content"], messages=history, params=parameters)

    def chat(server, model, *messages, **settings):
        reply = server.client.chat.completions.create(model=model, messages=messages, **settings)
        return reply.usage.prompt_tokens, reply.choices[0].message.content

    with OnDemandServer(tmp_path / "hub", ollama=tmp_path / "ollama") as worker:
        settings = {"temperature": 0, "max_tokens": 6}
        plain = chat(worker, "tiny", system, *history, user, **settings)
        replaced = chat(worker, "tiny", own, *history, user, **settings)
        assert plain != replaced
        stop = plain[1][-2:]
        add(f"{LIBRARY}/stops/latest", params=parameters | {"stop": [stop]})
        with Router([worker]) as router:
            # A listing makes the router look at once, and not at its worker's next scan.
            assert "stops:latest" in [each.id for each in router.client.models.list()]
            for server in worker, router:
                assert chat(server, "brief", user) == plain
                assert chat(server, "brief:latest", own, user) == replaced
                cut = chat(server, "stops:latest", system, *history, user)
                assert cut[1] == plain[1].partition(stop)[0]
        tokens = worker.post("/tokenize", model="bare", messages=[user]).json["tokens"]
        text = worker.post("/detokenize", model="bare", tokens=tokens).json["prompt"]
        assert text == "<|im_start|>user\nWhy<|im_end|>\n<|im_start|>assistant\n"
