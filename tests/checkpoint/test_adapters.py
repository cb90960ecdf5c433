"""Reading PEFT's files: what is taken, and what is refused by name."""

import dataclasses
import logging
import shutil
import time

import numpy as np
import pytest
from support.adapters import CONFIG, WEIGHTS, random_factors, save_adapter, save_peft_adapter
from support.families import FAMILIES
from support.tiny import save_tiny_checkpoint

from stoker import LLM, LoRARequest, StokerError
from stoker.checkpoint.adapter import config as adapter_config
from stoker.checkpoint.adapter.files import locate_adapter
from stoker.config.engine import EngineConfig
from stoker.runtime.model_plan import plan_model

V_PROJ = "base_model.model.model.layers.0.self_attn.v_proj"


@pytest.fixture(scope="module")
def plan(tiny_llama):
    return plan_model(EngineConfig(model=str(tiny_llama), max_lora_rank=8))


@pytest.fixture
def read(plan):
    return lambda folder: plan.with_adapters({"a": locate_adapter(str(folder))}).adapters[0]


def test_every_field_of_pefts_config_has_been_judged():
    import peft

    judged = {*adapter_config.AdapterConfig.__struct_fields__, *adapter_config._VARIANTS}
    judged |= adapter_config._WITHOUT_EFFECT
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - judged == set()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora .DoRA."),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights 'olora'"),
        ({"target_modules": [], "target_parameters": ["v_proj.weight"]}, "target_parameters"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* is not supported"),
        ({"target_modules": ["lm_head"]}, "lm_head.* is not supported"),
    ],
)
def test_pefts_variants_are_refused_by_name(tiny_llama, tmp_path, read, settings, words):
    save_peft_adapter(tiny_llama, tmp_path, **{"target_modules": ["v_proj"]} | settings)
    with pytest.raises(StokerError, match=words):
        read(tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"peft_type": None}, "lacks peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        ({"init_lora_weights": "loftq"}, "'loftq' is not supported"),
        ({"use_next_years": True}, "'use_next_years' is not supported"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"lora_alpha": None}, "missing required field `lora_alpha`"),
        ({"r": 0}, r"\$\.r"),
        ({"r": 5}, r"shape \[4, 128\], but rank 5"),
        ({"rank": 9}, "rank is 9, but --max-lora-rank is 8"),
        ({"alpha_pattern": {"(": 1}}, "the key '.' of alpha_pattern"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 1}}, "of alpha_pattern"),
        ({"lora_alpha": 1e9}, "a value beyond"),
    ],
)
def test_bad_settings(tmp_path, read, settings, words):
    with pytest.raises(StokerError, match=words):
        read(save_adapter(tmp_path, **settings))


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({f"{V_PROJ}.lora_B.weight": None}, "lacks the tensor .*v_proj.lora_B"),
        ({f"{V_PROJ}.lora_B.weight": np.ones((65, 4), "f4")}, "is it for another model"),
        ({f"{V_PROJ}.lora_B.weight": np.ones((64, 4), "i1")}, "stored as 'I8'"),
        ({f"{V_PROJ}.lora_B.weight": np.full((64, 4), np.nan, "f4")}, "NaN"),
        ({f"{V_PROJ}.lora_magnitude_vector": np.ones(64, "f4")}, "lora_magnitude_vector"),
        ({"model.layers.0.self_attn.v_proj.lora_A.weight": np.ones((4, 128), "f4")}, "twice"),
        ({f"x.lora_{part}.weight": np.ones((4, 4), "f4") for part in "AB"}, "changes x, but"),
        (dict.fromkeys(random_factors()), "no tensor"),
    ],
)
def test_no_tensor_is_dropped(tmp_path, read, changed, words):
    tensors = {k: v for k, v in (random_factors() | changed).items() if v is not None}
    with pytest.raises(StokerError, match=words):
        read(save_adapter(tmp_path, tensors=tensors))


def test_missing_and_damaged_files(tmp_path, read):
    weights = save_adapter(tmp_path) / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-1])
    for words, then in [
        ("cut off or damaged", lambda: weights.rename(tmp_path / "adapter_model.bin")),
        ("only safetensors", lambda: (tmp_path / CONFIG).write_text(" " * 2**21)),
        ("larger than the limit", (tmp_path / CONFIG).unlink),
        ("is no PEFT adapter", lambda: shutil.rmtree(tmp_path)),
        ("there is no folder", tmp_path.mkdir),
    ]:
        with pytest.raises(StokerError, match=words):
            read(tmp_path)
        then()


def test_a_pattern_that_would_backtrack_for_ever_is_matched(tmp_path, read):
    began_at = time.process_time()
    slow = read(save_adapter(tmp_path, alpha_pattern={"(.*)*(.*)*x": 1}))
    assert time.process_time() - began_at < 5
    assert slow.digest == read(save_adapter(tmp_path)).digest


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_multimodal_adapter_is_its_text_part(tmp_path, read, caplog, prefix):
    caplog.set_level(logging.INFO, "stoker")
    tensors = {
        k.replace("model.layers.", f"{prefix}layers."): v for k, v in random_factors().items()
    }
    tensors["base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"] = np.ones(1, "f4")
    pattern = {f"^{prefix}layers.*": 4}
    multimodal = read(save_adapter(tmp_path, tensors=tensors, lora_alpha=1, alpha_pattern=pattern))
    assert "Skipping 1 tensors" in caplog.text
    assert multimodal.digest == read(save_adapter(tmp_path)).digest
    assert multimodal.digest != read(save_adapter(tmp_path, lora_alpha=5)).digest


def test_only_a_tokenizer_or_template_that_differs_is_warned_of(tiny_llama, tmp_path, read, caplog):
    caplog.set_level(logging.WARNING, "stoker")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_llama / name, save_adapter(tmp_path))
    read(tmp_path)
    assert not caplog.text
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "tokenizer.json").write_text('{"added_tokens": [{"id": 400, "content": "<new>"}]}')
    read(tmp_path)
    assert "another chat template" in caplog.text and "the token '<new>'" in caplog.text


def test_a_routed_expert_is_refused_by_name(tmp_path):
    base = save_tiny_checkpoint(tmp_path / "base", **FAMILIES["mixtral"])
    name = "base_model.model.model.layers.0.block_sparse_moe.experts.0.w1"
    shapes = {"A": (4, 128), "B": (192, 4)}
    tensors = {f"{name}.lora_{part}.weight": np.ones(shapes[part], "f4") for part in shapes}
    request = LoRARequest("a", 1, save_adapter(tmp_path / "a", tensors=tensors))
    llm = LLM(base, enable_lora=True, threads=1, kv_cache_tokens=512, calibration=False)
    with pytest.raises(StokerError, match=r"experts\.0\.gate_proj.weight, which is not supported"):
        llm.generate("a", lora_request=request)
