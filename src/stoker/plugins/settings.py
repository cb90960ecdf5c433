"""What a host has no flag for comes from the variables that `stoker serve` reads."""

import os
from collections.abc import Mapping
from typing import Any

from stoker.config.engine import EngineConfig
from stoker.plugins.startup import refuse
from stoker.protocol.errors import StokerError

_WORDS = ("backend", "weights", "device", "dtype", "kv_cache_dtype", "bucket_strategy")
_PATHS = ("bucket_file", "cache_dir")
_COUNTS = ("threads", "kv_cache_tokens", "state_cache_slots")
_SIZES = ("weight_cache_size",)
_SWITCHES = ("static_shapes", "skip_warmup", "calibration")
# What `stoker serve` would do for these, a host would silently leave undone.
_REFUSED = {
    **dict.fromkeys(("STOKER_DRAFT_MODEL", "STOKER_SPECULATIVE_CONFIG", "STOKER_MMPROJ"), ""),
    "STOKER_LORA_MODULES": " (use the host's own flag)",
}
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def read_settings(environment: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Fields of `EngineConfig`, checked."""
    settings: dict[str, Any] = {}
    for name in (*_WORDS, *_PATHS, *_COUNTS, *_SIZES, *_SWITCHES):
        variable = f"STOKER_{name.upper()}"
        if not (text := environment.get(variable, "").strip()):
            continue
        if name in _SWITCHES:
            settings[name] = read_switch(variable, text)
        elif name in _SIZES and text.replace(".", "", 1).isdecimal():
            settings[name] = float(text)
        else:
            settings[name] = int(text) if name in _COUNTS and text.isdecimal() else text
        try:
            EngineConfig(**settings)
        except StokerError as error:
            raise StokerError(f"{variable}: {error}") from None
    return settings


def refuse_other_variables() -> None:
    refuse({name + hint: os.environ.get(name, "").strip() for name, hint in _REFUSED.items()})


def read_switch(variable: str, text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise StokerError(f"{variable} must be 1 or 0, not {text!r}")
    return _TRUTH[text.lower()]
