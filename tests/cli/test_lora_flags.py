"""The flags for adapters, and the plans that they lead to."""

import json
import shutil
from dataclasses import replace

import pytest
from support.adapters import save_adapter
from support.hub import MODEL, serve_hub
from support.server import Server

from stoker import StokerError
from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.entrypoints.serve import prepare_models
from stoker.runtime.model_plan import plan_model

VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
BOTH = (LoRAModule("a", "x"), LoRAModule("b", "y=z"))


@pytest.mark.parametrize(
    "line",
    [
        "m --lora-modules a=x --lora-modules=b=y=z",
        "--enable-lora --lora_modules a=x b=y=z m",
        """m --lora-modules '{"name": "a", "path": "x"}' b=y=z --served-model-name n o""",
        """m --lora-modules '[{"name": "a", "path": "x"}, {"name": "b", "path": "y=z"}]'""",
    ],
)
def test_every_form_of_lora_modules(parse, line):
    served = parse(line)
    assert (served.adapters, [model.engine.model for model in served.models]) == (BOTH, ["m"])


def test_they_may_be_in_a_config_file(parse, tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "model: m\nmax-loras: 3\nlora-modules:\n- a=x\n- name: b\n  path: y=z\n"
    )
    served = parse(f"--config {path}")
    assert (served.adapters, served.models[0].engine.max_loras) == (BOTH, 3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-modules x", "takes NAME=PATH"),
        ("--lora-modules a,b=x", "no comma"),
        ("--lora-modules a=", "path must have"),
        ("""--lora-modules '{"name": "a"}'""", "missing required field `path`"),
        ("--lora-modules a=x --no-enable-lora", "disagree"),
        ("--max-lora-rank 513", "at most 512"),
        ("--max-loras 0", "positive integer"),
    ],
)
def test_bad_flags(parse, flags, words):
    with pytest.raises(StokerError, match=words):
        parse(f"m {flags}")


@pytest.mark.parametrize(
    ("flags", "variable", "is_open"),
    [
        ("--enable-lora --lora-modules a=x", "0", False),
        ("", "1", False),
        ("--enable-lora", "True", True),
        ("--lora-modules a=x", "1", True),
        ("--allow-runtime-lora-updating", "", True),
    ],
)
def test_clients_may_load_adapters_only_if_allowed(parse, monkeypatch, flags, variable, is_open):
    monkeypatch.setenv(VARIABLE, variable)
    assert parse(f"m {flags}").models[0].engine.enable_lora is is_open


@pytest.mark.parametrize(
    ("flags", "limits"),
    [("", (2, 6)), ("--allow-runtime-lora-updating", (4, 16)), ("--max-loras 1", (1, 6))],
)
def test_limits_fit_the_adapters(parse, tiny_llama, tmp_path, flags, limits):
    a, b = (save_adapter(tmp_path / str(rank), rank=rank) for rank in (6, 2))
    line = f"{tiny_llama} --lora-modules a={a} b={b} --draft-model {tiny_llama} --backend native"
    (plan,) = prepare_models(parse(f"{line} {flags}"))
    assert (plan.config.adapter_limits, plan.draft.config.adapter_limits.slots) == (limits, 0)


def test_with_several_models_an_adapter_must_name_its_base(parse, tiny_llama, tmp_path):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    own = save_adapter(tmp_path / "own", base_model_name_or_path=str(other))
    vague = save_adapter(tmp_path / "vague", base_model_name_or_path="acme/base")
    line = f"{tiny_llama} {other} --served-model-name one two --lora-modules a={own}"
    named = json.dumps({"name": "b", "path": str(vague), "base_model_name": "one"})
    plans = prepare_models(parse(f"{line} '{named}'"))
    assert [[adapter.name for adapter in plan.adapters] for plan in plans] == [["b"], ["a"]]
    for more, words in [
        (f"b={vague}", "'acme/base' does not pick.*base_model_name, as one of one, two"),
        (f"one={own}", "two models or adapters are named 'one'"),
        (f"a={own}", "two models or adapters are named 'a'"),
        ("--runner pooling", "only language models take adapters"),
    ]:
        with pytest.raises(StokerError, match=words):
            prepare_models(parse(f"{line} {more}"))


def test_what_has_no_slots_is_refused(tiny_llama, monkeypatch):
    plan = plan_model(EngineConfig(model=str(tiny_llama), enable_lora=True, backend="native"))
    with monkeypatch.context() as patch, pytest.raises(StokerError, match="native back end takes"):
        patch.setattr("stoker.runtime.generation.adapters.BUILT_IN_BACKENDS", ())
        plan.with_adapters({})
    exported = replace(plan.checkpoint)
    exported.is_exported = True
    with pytest.raises(StokerError, match="exported OpenVINO graph takes no LoRA"):
        replace(plan, checkpoint=exported).with_adapters({})


def test_an_adapter_whose_base_is_missing_says_what_to_do(tmp_path):
    save_adapter(tmp_path, base_model_name_or_path="/gone")
    with pytest.raises(StokerError, match=r"base is /gone, but there is no folder.*--lora-modules"):
        plan_model(EngineConfig(model=str(tmp_path)))


def test_a_hub_adapter_is_served_as_the_model_with_its_routes_closed(tiny_llama, tmp_path):
    folder = save_adapter(tmp_path / "a", base_model_name_or_path=str(tiny_llama))
    nothing = save_adapter(tmp_path / "nothing", lora_alpha=0)
    flags = "--kv-cache-tokens", 512, "--lora-modules", f"same={MODEL}", f"base={nothing}"
    with serve_hub(folder) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        with Server(MODEL, *flags, env=variables | {VARIABLE: 0}) as server:
            cards = [(card["id"], card["parent"]) for card in server.get("/v1/models").json["data"]]
            assert cards == [(name, str(tiny_llama)) for name in (MODEL, "same", "base")]
            body = {"prompt": "a", "max_tokens": 4, "temperature": 0, "logprobs": 0}
            default, own, same, base = (
                server.complete(**body, model=name)["choices"]
                for name in (None, MODEL, "same", "base")
            )
            assert default == own == same != base
            for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
                reply = server.post(path, lora_name="same", lora_path=str(nothing))
                assert reply.status == 403
                assert "--allow-runtime-lora-updating" in reply.error["message"]
