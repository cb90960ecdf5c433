"""Rotary position embeddings, and the ways that checkpoints stretch them."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError

Frequencies = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Rope:
    """Element `i` of a head pairs with element `i + rotary_size / 2`; the rest pass through."""

    head_size: int
    max_len: int
    short_frequencies: Frequencies  # radians per position, [rotary_size / 2]
    gain: float = 1.0  # multiplies both cosine and sine
    long_frequencies: Frequencies | None = None  # LongRoPE's, for contexts past `short_len`
    short_len: int | None = None  # the default context, if it is not `max_len`
    axes: NDArray[np.intp] | None = (
        None  # for each frequency, the axis of positions that it follows
    )

    @property
    def rotary_size(self) -> int:
        return 2 * len(self.short_frequencies)

    def frequencies(self, max_model_len: int) -> Floats:
        """One set serves the whole process: cached keys cannot change as a sequence grows."""
        if self.long_frequencies is not None and max_model_len > (self.short_len or 0):
            return self.long_frequencies.astype(np.float32)
        return self.short_frequencies.astype(np.float32)


def halves_order(head_size: int, interleaved: int) -> NDArray[np.intp]:
    """A head's elements as `Rope` pairs them, if the first so many are stored pair by pair."""
    pairs = np.arange(interleaved).reshape(-1, 2)
    return np.concatenate([*pairs.T, np.arange(interleaved, head_size)])


def interleaved_axes(rope: Rope, config: Config, default: list[int]) -> Rope:
    """Qwen's, for images: the pairs follow time, row and column in turn, and the last only time."""
    settings = rope_settings(config).with_defaults(mrope_section=default)
    sections = np.array(settings.items("mrope_section", 3, (int,)))
    turns, axes = np.divmod(np.arange(len(rope.short_frequencies)), 3)
    return replace(rope, axes=axes * (turns < sections[axes]))


def rope_settings(config: Config) -> Config:
    """From transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return section.with_defaults(
        rope_theta=config.get("rope_theta", 10_000),
        partial_rotary_factor=config.get("partial_rotary_factor"),
    )


def read_rope(config: Config, head_size: int, aliases: dict[str, str] | None = None) -> Rope:
    max_len = config.count("max_position_embeddings")
    params = rope_settings(config)
    kind = str(params.get("rope_type", params.get("type", "default")))
    kind = (aliases or {}).get(kind, kind)
    theta = params.number("rope_theta")
    rotary_size = int(head_size * params.number("partial_rotary_factor", 1.0))
    if rotary_size % 2 or not 0 < rotary_size <= head_size:
        raise StokerError(f"config.json: cannot rotate {rotary_size} of {head_size} head elements")
    if kind == "proportional":  # the pairs span the whole head, and the slowest stand still
        base = theta ** -(np.arange(0, head_size, 2) / head_size)
        base[rotary_size // 2 :] = 0
        return Rope(head_size, max_len, base / params.number("factor", 1))
    base = theta ** -(np.arange(0, rotary_size, 2) / rotary_size)
    trained_len = config.count(
        "original_max_position_embeddings", params.get("original_max_position_embeddings", max_len)
    )

    match kind:
        case "default" | "dynamic":  # dynamic scaling only starts past max_position_embeddings
            return Rope(head_size, max_len, base)
        case "linear":
            # Checkpoints differ on whether max_position_embeddings is already stretched.
            factor = params.number("factor")
            return Rope(head_size, int(max_len * max(factor, 1)), base / factor, short_len=max_len)
        case "llama3":
            turns = trained_len * base / (2 * math.pi)
            low, high = params.number("low_freq_factor"), params.number("high_freq_factor")
            kept = np.interp(turns, [low, high], [0, 1])
            return Rope(head_size, max_len, _blend(base, params.number("factor"), kept))
        case "yarn":
            factor = params.number("factor", max_len / trained_len)
            kept = _yarn_kept(params, rotary_size, theta, trained_len)
            scaled_len = max(max_len, int(trained_len * factor))
            return Rope(
                head_size, scaled_len, _blend(base, factor, kept), _yarn_gain(params, factor)
            )
        case "longrope":
            factor = max(params.number("factor", max_len / trained_len), 1)
            gain = math.sqrt(1 + math.log(factor) / math.log(trained_len))
            short, long = (
                base / np.array(params.items(key, len(base), (float, int)))
                for key in ("short_factor", "long_factor")
            )
            gain = params.number("attention_factor", gain)
            return Rope(head_size, max_len, short, gain, long, trained_len)
    raise StokerError(f"the rope scaling {kind!r} is not supported")


def _blend(base: Frequencies, factor: float, kept: Frequencies) -> Frequencies:
    """Each frequency as trained where `kept` is 1, and slowed by `factor` where it is 0."""
    return base * (kept + (1 - kept) / factor)


def _yarn_kept(params: Config, rotary_size: int, theta: float, trained_len: int) -> Frequencies:
    def pair_that_turns(times: float) -> float:
        return rotary_size / 2 * math.log(trained_len / (2 * math.pi * times), theta)

    first = pair_that_turns(params.number("beta_fast", 32))
    last = pair_that_turns(params.number("beta_slow", 1))
    if params.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_size - 1)
    return np.interp(np.arange(rotary_size // 2), [first, max(last, first + 1e-3)], [1, 0])


def _yarn_gain(params: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if params.get("mscale") and params.get("mscale_all_dim"):
        gain = (1 + growth * params.number("mscale")) / (
            1 + growth * params.number("mscale_all_dim")
        )
    return params.number("attention_factor", gain)
