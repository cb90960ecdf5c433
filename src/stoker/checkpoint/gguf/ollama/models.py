"""A language model as Ollama's converter writes it, under llama.cpp's keys and tensor names.

Each change goes by what the file holds, so a file of llama.cpp's passes through as it is.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.gguf.layouts import with_rope_pairs
from stoker.checkpoint.views import Index, View, Views
from stoker.protocol.errors import StokerError

ARCHITECTURE_NAMES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "glm4moelite": "deepseek2"}
# Of what it keeps in the model's own file: towers for images and sound, and Qwen3.5's MTP head.
_OTHER_PARTS = ("v.", "mm.", "a.", "mtp.", "vision_tower.", "model.vision_tower.")
_KEYS = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_GEMMA3_1B_LAYERS, _GEMMA3_STRETCHED_LAYERS = 26, (34, 48, 62)
_GPT_OSS_TRAINED_LENGTH = 4096
_QWEN3_VL_SECTIONS = [24, 20, 20]


def is_ollamas(metadata: Metadata) -> bool:
    """llama.cpp's converter names every model, and Ollama's scores every kind of vocabulary."""
    has_scores = metadata.get("tokenizer.ggml.scores") is not None
    return has_scores and metadata.get("general.name") is None


def as_array(items: list[Any]) -> Array:
    return Array(len(items), items.copy)


@dataclass
class _File:
    architecture: str
    settings: dict[str, Any]  # the keys under the architecture's name, without it
    stored: Views
    original: Metadata  # the same keys as they were, for typed reads
    origin: str
    is_ollamas: bool

    def rename(self, pattern: str, replacement: str) -> None:
        self.stored = {re.sub(pattern, replacement, key): view for key, view in self.stored.items()}

    def fill(self, key: str, value: object) -> None:
        self.settings.setdefault(key, value)


def as_llama_cpps(metadata: Metadata, stored: Views, origin: str) -> tuple[Metadata, Views]:
    name = metadata.text("general.architecture")
    original, is_own = metadata.under(name), is_ollamas(metadata)
    settings = {key: value for key, value in original.values.items() if not _is_unset(key, value)}
    settings = {own: settings[key] for key, own in _KEYS.items() if key in settings} | settings
    stored = {key: view for key, view in stored.items() if not key.startswith(_OTHER_PARTS)}
    file = _File(ARCHITECTURE_NAMES.get(name, name), settings, stored, original, origin, is_own)
    if name in _CHANGES:
        _CHANGES[name](file)
    values = {key: each for key, each in metadata.values.items() if not key.startswith(f"{name}.")}
    values |= {f"{file.architecture}.{key}": value for key, value in file.settings.items()}
    return Metadata(values | {"general.architecture": file.architecture}, origin), file.stored


def _is_unset(key: str, value: object) -> bool:
    """It writes Go's zero value for a setting that config.json lacks."""
    is_optional = key.startswith("rope.scaling.") or key == "expert_gating_func"
    return is_optional and not isinstance(value, bool) and value in (0, "", "default")


def _llama(file: _File) -> None:
    if head_size := file.original.natural("attention.head_dim", 0):
        file.settings["rope.dimension_count"] = head_size  # it assumes hidden size over heads
    for name, view in list(file.stored.items()) if file.is_ollamas else ():
        if name.endswith(("attn_q.bias", "attn_k.bias")):  # it permutes only the weights
            size = head_size or file.original.count("rope.dimension_count")
            if size % 2 == 0 and view.shape[0] % size == 0:
                file.stored[name] = with_rope_pairs(view, size)
    up, gate = (file.stored.get(f"blk.0.ffn_{part}_exps.weight") for part in ("up", "gate"))
    if up and gate and up.shape != gate.shape:  # it gives each of Mixtral's two the other's name
        swaps = {"_up_exps": "_down_exps", "_down_exps": "_up_exps"}
        file.stored = {
            re.sub("|".join(swaps), lambda match: swaps[match[0]], name): view
            for name, view in file.stored.items()
        }


def _gpt_oss(file: _File) -> None:
    file.fill("rope.scaling.type", "yarn")
    file.fill("rope.scaling.original_context_length", _GPT_OSS_TRAINED_LENGTH)
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename(r"\.ffn_norm\.", ".post_attention_norm.")
    # The first files keep the rows of the gate and the up projection in turns.
    for name in [name for name in file.stored if ".ffn_gate_up_exps." in name]:
        if len((view := file.stored[name]).shape) > 1 and view.shape[1] % 2 == 0:
            del file.stored[name]
            for first, part in enumerate(("gate", "up")):
                file.stored[name.replace("gate_up", part)] = _every_other_row(view, first)


def _every_other_row(stack: View, first: int) -> View:
    shape = (stack.shape[0], stack.shape[1] // 2, *stack.shape[2:])

    def read(index: Index) -> Any:
        whole = [*index, *(slice(0, size) for size in shape[len(index) : 2])]
        start, stop, step = whole[1].indices(shape[1])
        whole[1] = slice(2 * start + first, 2 * stop, 2 * step)
        return stack.read(tuple(whole))

    return replace(stack, shape=shape, read=read, gather=None)


def _gemma3(file: _File) -> None:
    if "dense.0.weight" in file.stored:
        raise StokerError(f"{file.origin} is EmbeddingGemma, which is read only from safetensors")
    if not file.is_ollamas:
        return
    file.fill("attention.layer_norm_rms_epsilon", 1e-6)
    num_layers = file.original.count("block_count")
    if num_layers == _GEMMA3_1B_LAYERS:  # its published file has a cap, which the model has not
        file.settings.pop("final_logit_softcapping", None)
    is_stretched = num_layers in _GEMMA3_STRETCHED_LAYERS or "vision.block_count" in file.settings
    if is_stretched and "rope.scaling.type" not in file.settings:
        file.settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}


def _gemma4(file: _File) -> None:
    file.rename(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


def _phi3(file: _File) -> None:
    if file.is_ollamas and (factors := file.stored.get("rope_factors_long.weight")):
        file.settings["rope.dimension_count"] = 2 * factors.shape[0]  # Phi-4 mini turns only a part


def _olmo3(file: _File) -> None:
    file.fill("rope.scaling.yarn_attn_factor", file.settings.get("rope.scaling.attn_factor"))


def _lfm2(file: _File) -> None:
    file.rename(r"^output_norm\.", "token_embd_norm.")


def _glm4_moe_lite(file: _File) -> None:
    for part in "key", "value":  # it swaps a head's sizes with the latent ones
        file.settings[f"attention.{part}_length_mla"] = file.settings.get(
            f"attention.{part}_length"
        )


def _qwen(file: _File) -> None:
    file.rename(r"\.ssm_dt$", ".ssm_dt.bias")
    if any(name.endswith(".ssm_ba.weight") for name in file.stored):
        file.architecture = "qwen3next"
    if not file.is_ollamas:
        return
    keys = ("rope.dimension_sections", "mrope_sections", "rope.mrope_section")
    stated = (file.original.array(key, int) for key in keys if file.original.get(key))
    sections = next(filter(None, stated), _QWEN3_VL_SECTIONS)
    file.settings["rope.dimension_sections"] = as_array([*sections, 0][:4])
    if isinstance(layers := file.settings.get("vision.deepstack_visual_indexes"), Array):
        file.fill("n_deepstack_layers", layers.length)


_CHANGES: dict[str, Callable[[_File], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm4_moe_lite,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "olmo3": _olmo3,
    "phi3": _phi3,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next", "qwen3vl", "qwen3vlmoe"), _qwen),
}
