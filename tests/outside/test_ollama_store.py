"""Models that the real `ollama create` has converted, against the checkpoints they came from."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from support import embedders, quantized
from support.families import FAMILIES, FULL, SLIDING
from support.gguf_files import save_llama_gguf
from support.ollama_store import real_ollama
from support.server import EXACT, Server
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint
from support.tokenizers_in_use import save_sentencepiece_tokenizer
from support.vision import (
    VISION_FAMILIES,
    random_picture,
    reference_answer,
    reference_processor,
    save_vision_checkpoint,
    user_message,
)

from stoker import LLM, SamplingParams
from stoker.checkpoint.loader import locate
from stoker.checkpoint.store import find_stored, list_faults, list_stored
from stoker.protocol.errors import StokerError

pytestmark = pytest.mark.outside

PROMPTS = [random_tokens(90)]
# What a file does not record is set as the published models have it.
AS_PUBLISHED = {
    "llama3": {"dtype": "float32"},
    "llama-biased-linear-rope": {},
    "llama-odd-sizes": {},
    "mixtral": {"sliding_window": None},
    "qwen2-late-window": {"use_sliding_window": False},
    "phi3-window": {},
    "phi4-longrope": {},
    "gpt-oss": {"swiglu_limit": 7.0},
    "olmo3": {},
    "ministral3": {},
    "lfm2": {},
    "lfm2-moe": {},
    "qwen3-next": {},
    "deepseek-v3": {"n_group": 1, "topk_group": 1},
    "glm4-moe-lite": {"q_lora_rank": 64},
    "gemma3": {
        "query_pre_attn_scalar": 64,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            FULL: {"rope_type": "default", "rope_theta": 20_000.0},
        },
    },
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_GEMMA3_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
# Likewise: the text's config, and the image processor's.
VISION_AS_PUBLISHED = {
    "gemma3": (
        {"query_pre_attn_scalar": 64, "num_hidden_layers": 6, "layer_types": None}
        | {"rope_parameters": _GEMMA3_ROPE},
        _HALVES,
    ),
    "gemma4-edge": ({}, {}),
    "mistral3": ({}, _CLIP),
    "qwen3-vl-moe": ({"head_dim": 128, "norm_topk_prob": True}, {}),
    "qwen3.5": ({}, {}),
}


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with real_ollama(home) as create, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(home / "models"))
        yield create


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def round_to_halves(folder):
    """The converter stores matrices in float16, which is then exact."""
    path = folder / "model.safetensors"
    tensors = {k: v.astype(np.float16).astype(np.float32) for k, v in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    return folder


def respell_config(folder):
    """The converter knows the keys of transformers 4, which published checkpoints have."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text["rope_parameters"]
    if FULL in rope:
        text["rope_local_base_freq"], rope = rope[SLIDING]["rope_theta"], rope[FULL]
    kind = rope["rope_type"]
    text["rope_theta"] = rope["rope_theta"]
    text["rope_scaling"] = rope | ({} if kind == "default" else {"type": kind})
    text |= {key: rope[key] for key in ["partial_rotary_factor"] if key in rope}
    text |= {"num_experts": text.get("num_experts", text.get("num_local_experts"))}
    if config["model_type"] == "gpt_oss":
        config["experts_per_token"] = config["num_experts_per_tok"]
    if config["model_type"] == "gemma4":
        text["global_head_dim"] = FAMILIES["gemma4-edge"]["global_head_dim"]
    if config["model_type"] == "gemma3":  # it knows the published models' by their depth
        config |= {key: text[key] for key in ("num_attention_heads", "num_key_value_heads")}
    (folder / "config.json").write_text(json.dumps(config))


def save_gemma4_tokenizer(folder, special_tokens):
    save_sentencepiece_tokenizer(folder, metaspace=False)
    tokenizer = embedders.read_tokenizer(folder)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.post_processor = None
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    update_json(folder / "tokenizer_config.json", **roles)
    update_json(folder / "config.json", image_token_id=tokenizer.token_to_id("<|image|>"))


def with_mxfp4_experts(folder):
    """The converter takes gpt-oss only so. The folder keeps the same values as floats."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, packed = quantized.load(folder), {}
    for name in [name for name in stored if name.endswith("_proj")]:
        count, inputs, outputs = stored[name].shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        stored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    quantized.save(folder, stored)
    return {name: each for name, each in stored.items() if not name.endswith("_proj")} | packed


def logit_error(name, expected):
    backend = open_backend(name, threads=1, backend="torch", weights="float")
    return relative_error(run_together(backend, PROMPTS, [90])[0], expected).max()


@pytest.mark.parametrize("family", AS_PUBLISHED)
def test_a_converted_family_gives_the_same_logits(family, create, tmp_path):
    round_to_halves(save_tiny_checkpoint(tmp_path, **FAMILIES[family] | AS_PUBLISHED[family]))
    packed = with_mxfp4_experts(tmp_path) if family == "gpt-oss" else None
    (expected,) = reference_logits(tmp_path, PROMPTS)
    if packed:
        quantized.save(tmp_path, packed)
    respell_config(tmp_path)
    assert logit_error(create(family, tmp_path), expected) < 1e-4


@pytest.mark.parametrize("family", VISION_AS_PUBLISHED)
def test_a_tower_in_the_models_file_gives_the_same_logits(family, create, tmp_path, monkeypatch):
    own, (text, pixels) = VISION_FAMILIES[family], VISION_AS_PUBLISHED[family]
    monkeypatch.setitem(VISION_FAMILIES, family, own._replace(settings=own.settings | pixels))
    text = own.config["text_config"] | text
    if family == "qwen3-vl-moe":
        text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [24, 20, 20]}
    round_to_halves(save_vision_checkpoint(tmp_path, family, text_config=text))
    if family == "gemma4-edge":
        save_gemma4_tokenizer(tmp_path, list(own.tokens.values()))
    content = ["Look:", random_picture(70, 45), "What is it"]
    token_ids, logits = reference_answer(tmp_path, reference_processor(tmp_path, family), content)
    tensors = load_file(tmp_path / "model.safetensors")
    if family == "gemma3":
        tensors = {k.replace("_tower.", "_tower.vision_model."): v for k, v in tensors.items()}
    if family == "qwen3-vl-moe":
        tensors |= {k: v.swapaxes(1, 2).copy() for k, v in tensors.items() if ".experts." in k}
    save_file(tensors, tmp_path / "model.safetensors")
    respell_config(tmp_path)
    limits = {key: own.settings[key] for key in own.settings.keys() & {"max_soft_tokens"}}
    options = {"backend": "torch", "threads": 1, "kv_cache_tokens": 1024}
    llm = LLM(create(f"{family}:vision", tmp_path), mm_processor_kwargs=limits, **options)
    sampling = SamplingParams(max_tokens=1, temperature=0, logprobs=20)
    (result,) = llm.chat([user_message(*content)], sampling, use_tqdm=False)
    assert list(result.prompt_token_ids) == token_ids
    (row,) = result.outputs[0].logprobs
    expected = (logits[-1] - np.logaddexp.reduce(logits[-1]))[list(row)]
    np.testing.assert_allclose([each.logprob for each in row.values()], expected, atol=1e-4)
    assert find_stored(f"{family}:vision").has_vision


def test_an_adapter_layer_gives_pefts_logits(create, tmp_path):
    import peft
    import torch
    import transformers

    base = round_to_halves(save_tiny_checkpoint(tmp_path / "base"))
    settings = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    model.half().float().save_pretrained(tmp_path / "lora")
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "lora"
    )
    with torch.no_grad():
        expected = model(torch.tensor(PROMPTS)).logits[0].numpy()
    (tmp_path / "lora/adapter_model.safetensors").rename(tmp_path / "lora/model.safetensors")
    create("plain", base)
    assert logit_error(create("tuned", "plain", f"ADAPTER {tmp_path / 'lora'}"), expected) < 1e-4
    assert logit_error("plain", expected) > 0.1


def test_a_converted_embedder_gives_the_same_states(create, tmp_path):
    round_to_halves(embedders.save_pooled_model(tmp_path))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trained = tokenizers.BertWordPieceTokenizer()
    trained.train_from_iterator([json.__doc__], 300, special_tokens=special, show_progress=False)
    tokenizers.BertWordPieceTokenizer(trained.get_vocab()).save(str(tmp_path / "tokenizer.json"))
    embedders.write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    # Its client sends files without their folders, so the Pooling module shares config.json.
    module = {"type": "sentence_transformers.models.Pooling", "path": "."}
    embedders.write_json(tmp_path / "modules.json", [module])
    update_json(tmp_path / "config.json", pooling_mode_mean_tokens=True)
    with Server(create("embedder", tmp_path), *EXACT) as server:
        reply = server.post("/v1/embeddings", input=embedders.TEXTS)
    actual = [each["embedding"] for each in reply.json["data"]]
    states = embedders.reference_states(tmp_path, embedders.TEXTS)
    expected = embedders.unit(np.array([each.mean(0) for each in states]))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert find_stored("embedder").task == "embed"


def test_a_modelfile_is_read_as_ollama_wrote_it(create, tiny_llama, tmp_path, caplog):
    create("Team/Tiny:v1.5", save_llama_gguf(tmp_path / "tiny.gguf", tiny_llama))
    instructions = """
        SYSTEM "Be brief."
        MESSAGE user Hi
        MESSAGE assistant Ho
        PARAMETER temperature 0.25
        PARAMETER stop "User:"
        TEMPLATE "User: {{ .Prompt }}"
    """
    create("hf.co/acme/pirate:Q8_0", "Team/Tiny:v1.5", instructions)
    locate("team/tiny:V1.5")
    assert "TEMPLATE" not in caplog.text
    locate("hf.co/acme/pirate:q8_0")
    assert "the TEMPLATE of its Modelfile is in Go, and is not used" in caplog.text
    model = find_stored("hf.co/acme/pirate:Q8_0")
    assert (model.system, [each["content"] for each in model.messages]) == (
        "Be brief.",
        ["Hi", "Ho"],
    )
    assert model.parameters == {"temperature": 0.25, "stop": ["User:"]}
    listed = {tuple(line.split()[:2]) for line in create.run("list").splitlines()[1:]}
    assert {(m.name, m.digest[:12]) for m in list_stored() if m.store == "ollama"} == listed


def test_another_family_is_refused_by_name(create, tmp_path):
    create("old:2b", save_tiny_checkpoint(tmp_path, "gemma2", head_dim=32))
    with pytest.raises(StokerError, match="the GGUF architecture gemma2 is not supported"):
        locate("old:2b")
    assert find_stored("old:2b") is None
    assert any(each.startswith("old:2b: the GGUF architecture gemma2") for each in list_faults())
    create.run("rm", "old:2b")
