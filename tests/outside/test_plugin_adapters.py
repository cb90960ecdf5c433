"""LoRA adapters, a server's seed, and the prefix cache with recurrent layers, in each host."""

from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from support.adapters import random_factors, save_adapter
from support.families import FAMILIES
from support.hosts import KINDS, ask, cramped_flags, own_tokens, run_script, started
from support.routing import Router, fresh_tokens
from support.tiny import save_tiny_checkpoint

from stoker import LLM, SamplingParams

pytestmark = pytest.mark.hosts

COUNT = 12
SEED = 5


def save_mlp_adapter(folder, seed, rank=4):
    tensors = {name: each for name, each in random_factors(seed, rank).items() if "mlp" in name}
    return save_adapter(folder, rank=rank, tensors=tensors)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    adapters = {name: save_mlp_adapter(folder / name, seed) for seed, name in enumerate("abc")}
    model = save_tiny_checkpoint(folder / "model", **FAMILIES["qwen3.5"])
    return SimpleNamespace(model=model, adapters=adapters)


@pytest.fixture(scope="module", params=KINDS)
def host(request, files):
    given = [f"{name}={path}" for name, path in files.adapters.items()]
    flags = {
        "vllm": ["--enable-lora", "--max-loras", 2, "--lora-modules", *given],
        "sglang": ["--admin-api-key", "admin", "--max-device-loras", 2, "--lora-paths", *given],
    }[kind := request.param]
    flags += {
        "vllm": ["--seed", SEED],
        # The adapters change up_proj, which SGLang counts as one module with gate_proj.
        "sglang": [
            *("--random-seed", SEED, "--lora-target-modules", "gate_proj", "o_proj"),
            *("--enable-eplb", "--enable-paged-experts"),  # these must do nothing
        ],
    }[kind]
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}
    with started(kind, files.model, *cramped_flags(kind), *flags, **variables) as host:
        host.wait_until_ready()
        host.kind = kind
        yield host


def named(host, adapter):
    return "tiny" if not adapter else adapter if host.kind == "vllm" else f"tiny:{adapter}"


def manage(host, verb, **body):
    path = f"{'/v1' * (host.kind == 'vllm')}/{verb}_lora_adapter"
    return host.request("POST", path, body, {"Authorization": "Bearer admin"})


def test_a_chat_resumes_near_its_last_prompt_and_others_at_their_fork(host, files):
    first = fresh_tokens(210)
    forks = [first[:100] + fresh_tokens(30) for _ in range(2)]
    prompts = [first, first[:205] + fresh_tokens(40), *forks]
    expected = own_tokens(files.model, prompts, COUNT)
    found = [ask(host, prompt, COUNT) for prompt in prompts]
    assert found == list(zip(expected, (0, 192, 0, 96), strict=True))
    assert ask(host, first, COUNT, cache_salt="pepper") == (expected[0], 0)


def test_choices_that_start_together_share_no_state(host, files):
    prompt = fresh_tokens(50)
    (expected,) = own_tokens(files.model, [prompt], COUNT)
    body = {"prompt": [prompt] * 4, "max_tokens": COUNT, "min_tokens": COUNT, "temperature": 0}
    for _ in range(2):
        choices = host.complete(model="tiny", **body, return_token_ids=True)["choices"]
        assert [choice["token_ids"] for choice in choices] == [expected] * 4


def test_more_adapters_than_slots_answer_as_in_stoker_serve(host, files):
    prompt, names = fresh_tokens(90), [None, *files.adapters]
    expected = [own_tokens(files.model, [prompt], 40, files.adapters.get(n))[0] for n in names]
    assert len(set(map(tuple, expected))) == len(names)
    for cached in 0, 64:  # no adapter finds another's pages or state
        with host.slowed(), ThreadPoolExecutor(len(names)) as pool:
            found = pool.map(lambda name: ask(host, prompt, 40, model=named(host, name)), names)
            assert list(found) == [(tokens, cached) for tokens in expected]


def test_adapters_come_and_go_and_a_bad_one_harms_nothing(host, files, tmp_path):
    prompt, folder = fresh_tokens(90), tmp_path / "new"
    for seed in 5, 6:  # the second has the name and the path of the first
        (expected,) = own_tokens(files.model, [prompt], COUNT, save_mlp_adapter(folder, seed))
        loaded = manage(host, "load", lora_name="new", lora_path=str(folder))
        assert loaded.status == 200, loaded.text
        assert ask(host, prompt, COUNT, model=named(host, "new")) == (expected, 0)
        wide = str(save_mlp_adapter(tmp_path / "wide", 0, rank=32))
        for path, words in (wide, "--max-lora-rank"), (str(tmp_path / "absent"), "no folder"):
            refused = manage(host, "load", lora_name="bad", lora_path=path)
            assert refused.status >= 400 and words in refused.text
        assert ask(host, prompt, COUNT, model=named(host, "new")) == (expected, 64)
        assert manage(host, "unload", lora_name="new").status == 200


def test_sglang_loads_only_adapters_within_its_target_modules(host, tmp_path):
    name = "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {"A": (4, 192), "B": (128, 4)}
    tensors = {f"{name}.lora_{part}.weight": np.ones(shapes[part], "f4") for part in shapes}
    folder = save_adapter(tmp_path / "down", tensors=tensors)
    reply = manage(host, "load", lora_name="down", lora_path=str(folder))
    if host.kind == "sglang":
        assert reply.status == 400
        assert "it changes down_proj, which --lora-target-modules leaves out" in reply.text
    else:  # which was given no such bound
        assert reply.status == manage(host, "unload", lora_name="down").status == 200


def test_the_hosts_seed_decides_requests_that_bring_none(host, files):
    """The other requests in this file are greedy, and use up no seeds."""
    prompt, random = fresh_tokens(10), Random(SEED)
    params = [
        SamplingParams(temperature=2, max_tokens=1, min_tokens=1, seed=random.getrandbits(63))
        for _ in range(4)
    ]
    own = LLM(str(files.model), backend="native", threads=1).generate([prompt] * 4, params)
    expected = [list(each.outputs[0].token_ids) for each in own]
    assert len(set(map(tuple, expected))) > 1
    assert [ask(host, prompt, 1, temperature=2)[0] for _ in params] == expected


def test_a_router_passes_an_adapters_request_on(host, files):
    prompt = fresh_tokens(40)
    (expected,) = own_tokens(files.model, [prompt], COUNT, files.adapters["a"])
    body = {"prompt": prompt, "max_tokens": COUNT, "min_tokens": COUNT, "temperature": 0}
    assert ask(host, prompt, COUNT, model=named(host, "a"))[0] == expected
    direct = host.complete(model=named(host, "a"), **body)["choices"][0]["text"]
    with Router([host]) as router:
        router.wait_for(host, kind=host.kind)
        assert router.complete(model="a", **body)["choices"][0]["text"] == direct


_OFFLINE = """
import json, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

llm = LLM(sys.argv[1], enable_lora=True)
loras = [LoRARequest("absent", 1, "/absent"), LoRARequest("a", 2, sys.argv[2])]
prompts = [{"prompt_token_ids": json.loads(sys.argv[3])}] * 2
params = SamplingParams(temperature=0, max_tokens=12, min_tokens=12)
bad, good = (each.outputs[0] for each in llm.generate(prompts, params, lora_request=loras))
print("found", bad.finish_reason, list(good.token_ids))
"""


def test_in_vllm_as_a_library_a_missing_adapter_fails_only_its_request(files, tmp_path):
    prompt, adapter = fresh_tokens(40), files.adapters["a"]
    printed = run_script("vllm", tmp_path, _OFFLINE, files.model, adapter, prompt)
    (expected,) = own_tokens(files.model, [prompt], COUNT, adapter)
    assert f"found error {expected}" in printed.splitlines()
