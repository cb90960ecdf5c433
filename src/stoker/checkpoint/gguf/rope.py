"""A file's rope settings, as transformers' `rope_parameters`."""

from typing import Any

import numpy as np

from stoker.checkpoint.gguf.translation import Translation

_MAX_FACTORS = 2**12
_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def rope_parameters(model: Translation, theta: float = 10_000) -> dict[str, Any]:
    """Also takes the tensors that hold rope's factors. `theta` is the architecture's default."""
    scaling = model.settings.under("rope.scaling")
    parameters: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": model.settings.number("rope.freq_base", theta),
    }
    head_size = model.config["head_dim"]
    if (rotary_size := model.size("rope.dimension_count", head_size)) != head_size:
        # The product is rounded down, so it must not fall just short.
        fraction = rotary_size / head_size
        is_exact = int(head_size * fraction) == rotary_size
        parameters["partial_rotary_factor"] = fraction if is_exact else fraction + 1e-9
    # Early files have no type, and an older key.
    old_factor = model.settings.get("rope.scale_linear")
    has_factor = scaling.get("factor", old_factor) not in (None, 0, 1)
    kind = scaling.text("type", "linear" if has_factor else "none")
    if model.has("rope_freqs") or model.has("rope_factors_long"):
        if kind not in ("none", "longrope"):
            raise model.error(f"{kind} rope scaling together with rope factors is not supported")
        return parameters | _stored_factors(model)
    if kind == "none":
        return parameters
    if kind not in ("linear", "yarn"):
        raise model.error(f"the rope scaling {kind!r} is not supported")
    parameters |= {"rope_type": kind, "factor": scaling.number("factor", old_factor)}
    if kind == "yarn":
        parameters["original_max_position_embeddings"] = _trained_length(model)
        given = (key for key in _YARN_KEYS if scaling.get(key) is not None)
        parameters |= {_YARN_KEYS[key]: scaling.number(key) for key in given}
        # The converter also puts a checkpoint's attn_factor here, which transformers ignores.
        # That is below 1, and YaRN's own gain never is.
        if parameters.get("attention_factor", 1) < 1:
            del parameters["attention_factor"]
        if scaling.get("yarn_truncate") is not None:
            parameters["truncate"] = scaling.flag("yarn_truncate")
    return parameters


def partial_rope_parameters(model: Translation) -> dict[str, Any]:
    """For a family that rotates only a part of each head, unless its config says otherwise."""
    return {"partial_rotary_factor": 1.0} | rope_parameters(model)


def take_factors(model: Translation, stem: str) -> list[float]:
    """What each of rope's frequencies is divided by."""
    (count,) = model.shape(stem, 1)
    view = model.stored.pop(model.find(stem, ".weight")[0])
    if count > _MAX_FACTORS:
        raise model.error(f"{stem} has {count} factors, but at most {_MAX_FACTORS} are supported")
    factors: list[float] = view.read_all().astype(np.float32).tolist()
    if not all(0 < factor < float("inf") for factor in factors):
        raise model.error(f"{stem} must hold positive numbers")
    return factors


def _stored_factors(model: Translation) -> dict[str, Any]:
    """Llama 3's scaling is kept only as its factors, which LongRoPE's settings can state."""
    if model.has("rope_freqs"):
        short = long = take_factors(model, "rope_freqs")
    else:
        short, long = (take_factors(model, f"rope_factors_{each}") for each in ("short", "long"))
    trained_length = _trained_length(model)
    model.config["original_max_position_embeddings"] = trained_length
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": max(model.config["max_position_embeddings"] / trained_length, 1.0),
        "attention_factor": model.settings.number("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": trained_length,
    }


def _trained_length(model: Translation) -> int:
    key = "rope.scaling.original_context_length"
    if (length := model.settings.count(key, model.config["max_position_embeddings"])) < 2:
        raise model.error(f"a context of {length} token is not supported")
    return length
