"""What config.json says about quantisation, and the refusal of what we cannot decode."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from stoker.checkpoint.config import Config
from stoker.protocol.errors import StokerError

GPTQ_BITS = (2, 3, 4, 8)
_COMPRESSED_FORMATS = (
    *("dense", "fakequant", "mixed-precision", "naive-quantized", "int-quantized"),
    *("float-quantized", "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    "mxfp8-quantized",
)


@dataclass(frozen=True)
class Scheme:
    """The settings that occur in a checkpoint.

    The stored tensors show which matrices are quantised, and with which of the settings. So lists
    of targets, of ignored modules and of overrides are not needed.
    """

    method: str
    bits: tuple[int, ...] = ()  # of packed integers
    tiles: tuple[tuple[int, int], ...] = ()  # the rows and columns that share a scale
    zeros_are_lowered: bool = False  # GPTQ's first format stores each zero point less one
    # Without these tensors a matrix would still decode, but wrongly.
    needs_zeros: bool = False
    needs_g_idx: bool = False


def read_scheme(config: Config) -> Scheme | None:
    """None for a checkpoint that is not quantised."""
    config = config.language_model()
    # The first compressed-tensors checkpoints have the second key.
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    settings = config.section(key)
    if not settings.values:
        return None
    method = str(settings.get("quant_method") or _unnamed_method(config, key)).lower()
    if method not in _READERS:
        raise StokerError(
            f"checkpoints quantised with {method} are not supported; use the original, or one "
            f"quantised with {', '.join(_READERS)}"
        )
    return _READERS[method](settings)


def _unnamed_method(config: Config, key: str) -> str:
    settings = config.section(key)
    if key == "compression_config":
        return "compressed-tensors"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if settings.get("quant_algo"):
        return "modelopt"
    return "MLX" if config.get("quantization") else "an unnamed method"


def _require(method: str, settings: Config, key: str, allowed: Collection[object]) -> None:
    """The setting may also be absent."""
    value = settings.get(key)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise StokerError(
            f"{method} checkpoints with {key} {value!r} are not supported, only with "
            + ", ".join(map(str, allowed))
        )


def _forbid(method: str, settings: Config, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise StokerError(f"{method} checkpoints with {key} are not supported")


def _groups(settings: Config) -> tuple[tuple[int, int], ...]:
    """A size of -1 means whole rows."""
    return () if settings.get("group_size", -1) == -1 else ((1, settings.count("group_size")),)


def _blocks(settings: Config, key: str) -> tuple[tuple[int, int], ...]:
    if settings.get(key) is None:
        return ()
    height, width = settings.items(key, 2, (int,))
    if min(height, width) < 1:
        raise StokerError(f"config.json: {key} must be positive")
    return ((height, width),)


def _gptq(settings: Config) -> Scheme:
    for key in ("checkpoint_format", "format"):
        _require("gptq", settings, key, ("gptq", "gptq_v2"))
    _require("gptq", settings, "pack_dtype", ("int32",))
    _forbid("gptq", settings, "is_marlin_format", "rotation", "adapter")
    overrides = settings.section("dynamic")
    variants = [settings, *(overrides.section(k) for k, v in overrides.values.items() if v)]
    for each in variants:
        _require("gptq", each, "bits", GPTQ_BITS)
    bits = settings.count("bits")
    layout = str(settings.get("checkpoint_format", settings.get("format", "gptq"))).lower()
    return Scheme(
        "gptq",
        tuple(dict.fromkeys(each.count("bits", bits) for each in variants)),
        tuple(dict.fromkeys(tile for each in variants for tile in _groups(each))),
        zeros_are_lowered=layout == "gptq",
        needs_g_idx=bool(settings.get("desc_act") and _groups(settings)),
    )


def _awq(settings: Config) -> Scheme:
    for key in ("version", "checkpoint_format", "format"):
        _require("awq", settings, key, ("gemm",))
    for key in ("bits", "w_bit"):
        _require("awq", settings, key, (4,))
    _require("awq", settings, "zero_point", (True,))
    if settings.get("backend") == "llm-awq":
        raise StokerError("awq checkpoints with backend 'llm-awq' are not supported")
    return Scheme(
        "awq", (4,), _groups(settings.with_defaults(group_size=settings.get("q_group_size", 128)))
    )


def _compressed_tensors(settings: Config) -> Scheme:
    method = "compressed-tensors"
    _forbid(method, settings, "transform_config", "moe_sparsity_config")
    sparsity = settings.section("sparsity_config").get("format", "dense")
    if sparsity != "dense":  # a dense file holds its zeros like any other value
        raise StokerError(f"{method} checkpoints with sparsity {sparsity!r} are not supported")
    listed = settings.section("config_groups")
    groups = [listed.section(name) for name in listed.values]
    for each in (settings, *groups):
        _require(method, each, "format", _COMPRESSED_FORMATS)
    weights = [group.section("weights") for group in groups if group.get("weights")]
    if not weights:  # only activations or the KV cache
        return Scheme(method)
    for each in weights:
        _require(method, each, "type", ("int", "float"))
        _require(method, each, "strategy", ("tensor", "channel", "group", "tensor_group", "block"))
        _require(method, each, "num_bits", (4, 8) if each.get("type") == "float" else range(1, 9))
    return Scheme(
        method,
        tuple(each.count("num_bits", 8) for each in weights if each.get("type") != "float"),
        tuple(
            tile for each in weights for tile in _groups(each) + _blocks(each, "block_structure")
        ),
        needs_zeros=not any(each.flag("symmetric", True) for each in weights),
        needs_g_idx=all(each.get("actorder") in (True, "group") for each in weights),
    )


def _fp8(settings: Config) -> Scheme:
    return Scheme("fp8", tiles=_blocks(settings, "weight_block_size"))


_READERS: dict[str, Callable[[Config], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": lambda _: Scheme("mxfp4"),
}
