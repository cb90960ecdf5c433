"""Real models that come and go, in the test's own process."""

import asyncio
import fcntl
import gc
import os
import threading
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil
import pytest
from huggingface_hub import constants
from prometheus_client import CollectorRegistry, generate_latest
from support.adapters import save_adapter
from support.gguf_files import save_llama_gguf
from support.hub import MODEL, serve_hub
from support.ollama_store import write_manifest
from support.on_demand import cache_model
from support.tiny import random_tokens

from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.on_demand import ModelSettings, OnDemandConfig
from stoker.config.server import ServerConfig
from stoker.protocol.errors import (
    ForbiddenError,
    LoadError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from stoker.protocol.pooling import PoolingRequest
from stoker.protocol.request import GenerationRequest, TokenPrompt
from stoker.protocol.sampling_params import SamplingParams
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.model_plan import plan_model
from stoker.runtime.on_demand import loader
from stoker.runtime.registry import ModelRegistry

ENGINE = EngineConfig(backend="native", threads=1, calibration=False, kv_cache_tokens=1024)
A, B = "acme/a", "acme/b"


@pytest.fixture(autouse=True)
def cache(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder := tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "none"))
    for name in (A, B):
        cache_model(folder, name, tiny_llama)
    gc.freeze()  # as a server does; or each unload would walk all that the tests have imported
    yield folder
    gc.unfreeze()


@contextmanager
def serving(metrics=None, named=(), engine=ENGINE, **settings):
    config = OnDemandConfig(engine=engine, **settings)
    with closing(ModelRegistry(ServerConfig(), metrics or CollectorRegistry(), config)) as registry:
        plans = [plan_model(replace(ENGINE, model=str(each))) for each in named]
        registry.start(plans, [["named"]] * len(plans))
        with asyncio.Runner() as runner:
            yield registry, runner.run


async def answer(registry, model, length=5, **fields):
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    request = GenerationRequest([TokenPrompt(random_tokens(length))], params, model, **fields)
    async with registry.generate(request) as generation:
        return [token async for delta in generation.deltas for token in delta.token_ids]


async def listed(events):
    return [event async for event in events]


def loaded(registry):
    return {card.name for card in registry.models() if card.is_loaded}


def test_a_model_on_demand_answers_as_a_named_one_which_stays_loaded(tiny_llama):
    with serving(named=[tiny_llama], max_loaded_models=1) as (registry, run):
        assert loaded(registry) == {"named"}
        wanted = run(answer(registry, "named", keep_alive=0))
        assert run(answer(registry, A)) == run(answer(registry, "ACME/B:latest")) == wanted
        assert loaded(registry) == {"named", B}
        assert {each.name for each in run(registry.stored())} == {"named", A, B}
        named, other = run(registry.loaded())
        assert named.expires_at is None and other.expires_at is not None
        assert named.memory_bytes == other.memory_bytes > 0


def test_unloading_frees_the_memory_threads_locks_and_series(tmp_path):
    metrics, disk = CollectorRegistry(), tmp_path / "kv"
    engine = replace(ENGINE, kv_disk_cache=str(disk), threads=2)
    with serving(metrics, engine=engine) as (registry, run):
        run(answer(registry, B))
        threads = set(threading.enumerate())
        run(answer(registry, A, 100))
        backend = weakref.ref(registry.language_model(A)._engine.backend)
        assert A in generate_latest(metrics).decode()
        assert any("disk" in each.name for each in set(threading.enumerate()) - threads)

        run(registry.load(A, 0))
        assert backend() is None
        assert not any("disk" in each.name for each in set(threading.enumerate()) - threads)
        text = generate_latest(metrics).decode()
        assert A not in text and B in text and "vllm:cache_config_info{" in text
        (folder,) = {path.parent for path in disk.glob("*/*.kv")}
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(descriptor)

        run(answer(registry, A, 100))
        labels = {"model_name": A, "engine": "0"}
        assert metrics.get_sample_value("vllm:external_prefix_cache_hits_total", labels) == 96


def test_unloading_frees_the_tokenizer_and_ends_the_process_that_tries_grammars():
    with serving() as (registry, run):
        run(registry.load(A))
        inputs = registry.language_model(A)._llm.input_processor
        inputs.output_formats.compiler.compile('start: "a"', "grammar")
        tokenizer, children = weakref.ref(inputs.renderer.tokenizer), psutil.Process().children()
        del inputs
        run(registry.load(A, 0))
        assert tokenizer() is None
        assert len(psutil.Process().children()) == len(children) - 1


def test_the_memory_budget_unloads_and_refuses():
    with serving() as (registry, run):
        run(registry.load(A))
        size = run(registry.loaded())[0].memory_bytes
    with serving(memory_budget=1.5 * size / 2**30) as (registry, run):
        run(registry.load(A))
        run(registry.load(B))
        assert loaded(registry) == {B}
    with serving(memory_budget=1e-6) as (registry, run), pytest.raises(LoadError, match="budget"):
        run(registry.load(A))


def test_a_cache_is_sized_from_the_budget_whatever_else_is_loaded():
    engine = replace(ENGINE, kv_cache_tokens=None, max_num_seqs=256)
    with serving(engine=engine, memory_budget=1 / 64) as (registry, run):
        run(registry.load(A))
        run(registry.load(B))
        first, second = run(registry.loaded())
        assert 2**24 / 8 < first.memory_bytes == second.memory_bytes < 2**24 / 3


def test_a_model_that_fails_to_load_unloads_no_other_and_is_tried_again(cache):
    (file,) = cache.glob("*--b/snapshots/*/tokenizer.json")
    whole = file.read_bytes()
    file.write_bytes(whole[:99])
    with serving(max_loaded_models=1) as (registry, run):
        run(answer(registry, A))
        with pytest.raises(LoadError, match=r"'acme/b' cannot be loaded: .*not a valid tokenizer"):
            run(answer(registry, B))
        assert loaded(registry) == {A}
        file.write_bytes(whole)
        assert len(run(answer(registry, B))) == 4


@pytest.mark.parametrize("kind", [MemoryError, BaseException])  # as a panic in Rust is
def test_an_unforeseen_fault_in_a_load_is_counted_and_harms_no_other(monkeypatch, kind):
    def fail(_):
        raise kind("out of luck")

    with serving(metrics := CollectorRegistry()) as (registry, run):
        wanted = run(answer(registry, A))
        monkeypatch.setattr(loader, "load_llm", fail)
        with pytest.raises(LoadError, match="out of luck"):
            run(answer(registry, B))
        assert metrics.get_sample_value("stoker_model_load_failures_total") == 1
        assert run(answer(registry, A)) == wanted


def test_a_crash_harms_no_other_model_nor_the_health(monkeypatch):
    with serving() as (registry, run):
        wanted = run(answer(registry, B))
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="engine died"):
            patch.setattr(LLMEngine, "step", lambda _: 1 / 0)
            run(answer(registry, A))
        assert loaded(registry) == {B}
        assert run(answer(registry, A)) == run(answer(registry, B)) == wanted


def test_a_loaded_model_serves_during_another_s_load(monkeypatch):
    may_go_on, load = threading.Event(), loader.load_llm

    async def scenario():
        await answer(registry, A)
        monkeypatch.setattr(loader, "load_llm", lambda plan: may_go_on.wait(60) and load(plan))
        other = asyncio.create_task(answer(registry, B))
        await answer(registry, A)
        assert (await registry.status()).on_demand.awaited == [B]
        may_go_on.set()
        return await other

    with serving() as (registry, run):
        assert len(run(scenario())) == 4


def test_models_appear_change_and_go(cache, tiny_llama):
    with serving() as (registry, run):
        cache_model(cache, "acme/new", tiny_llama)
        assert run(registry.load("acme/new")) > 0 == run(registry.load("acme/new"))
        cache_model(cache, "acme/new", tiny_llama, "second")
        (cache / "models--acme--b").rename(cache / "elsewhere")
        run(registry.refresh())
        assert run(registry.load("acme/new")) > 0
        assert {card.name for card in registry.models()} == {A, "acme/new"}


def test_a_request_opens_no_path_and_starts_no_download_unless_allowed(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme").mkdir()
    (tmp_path / B).symlink_to(tiny_llama)
    with serve_hub(tiny_llama) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        absent = {"absent": ModelSettings(replace(ENGINE, model=MODEL))}
        with serving(models=absent) as (registry, run):
            for name in (str(tiny_llama), f"./{B}", f"{A}/..", MODEL, "a\0b", "a" * 10**6):
                with pytest.raises(UnknownModelError):
                    run(answer(registry, name))
            with pytest.raises(LoadError, match="working folder"):
                run(answer(registry, B))
            with pytest.raises(LoadError, match="not wholly in the local cache"):
                run(answer(registry, "absent"))
            with pytest.raises(ForbiddenError, match="--allow-pull"):
                run(listed(registry.pull(MODEL)))
        assert hub.downloads == []
        with serving(allow_pull=True) as (registry, run):
            assert run(listed(registry.pull(MODEL)))[-1].status == "success"
            assert MODEL in [card.name for card in registry.models()]


def test_ollama_s_models_load_by_their_names_there(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    monkeypatch.chdir(tmp_path)
    save_llama_gguf(file := tmp_path / "model.gguf", tiny_llama)
    for path in ("tiny/latest", "tiny/1b", "shadowed/latest"):
        write_manifest(store, f"registry.ollama.ai/library/{path}", model=file)
    write_manifest(store, "registry.ollama.ai/library/damaged/latest", model="not GGUF")
    (tmp_path / "shadowed").mkdir()
    own = {"tiny": ModelSettings(replace(ENGINE, model="tiny", max_model_len=64))}
    with serving(models=own) as (registry, run):
        assert run(answer(registry, "tiny:latest")) == run(answer(registry, "Tiny:1B"))
        assert loaded(registry) == {"tiny", "tiny:1b"}
        assert registry.model("tiny:latest").max_model_len == 64
        with pytest.raises(LoadError, match="working folder has its own shadowed"):
            run(answer(registry, "shadowed"))
        with pytest.raises(UnknownModelError, match=r"'damaged' cannot be served: .*GGUF"):
            run(answer(registry, "damaged"))


def test_each_model_has_its_own_settings(tiny_llama, tmp_path):
    shared = replace(ENGINE, max_model_len=10**6)  # more than the models have
    adapter = LoRAModule("tuned", str(save_adapter(tmp_path / "adapter")))
    models = {
        A: ModelSettings(replace(ENGINE, model=A, max_model_len=64), (adapter,), keep_alive=0),
        "vectors": ModelSettings(replace(ENGINE, model=str(tiny_llama), runner="pooling")),
    }
    with serving(engine=shared, models=models) as (registry, run):
        assert run(registry.describe("vectors")).capabilities == ("embedding",)
        assert run(registry.describe(B)).capabilities[0] == "completion"
        with pytest.raises(RequestError, match="does not generate text"):
            run(answer(registry, "vectors"))
        assert loaded(registry) == set()
        assert run(registry.pool(PoolingRequest(inputs=["a"]))).load_seconds > 0
        assert run(answer(registry, "tuned")) != run(answer(registry, B, 5))
        with pytest.raises(RequestError, match="64 tokens"):
            run(answer(registry, A, 100))
        assert len(run(answer(registry, B, 100))) == 4
        assert loaded(registry) == {"vectors", B}
