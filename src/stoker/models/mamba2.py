"""Mamba-2's mixer, as Granite 4's hybrids have it."""

import math
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.computed import constant, exponential, selected_rows, squeezed
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role, Weight
from stoker.models.builder import DecoderBuilder
from stoker.models.cache_specs import StateSpec
from stoker.models.decoder import GroupNorm, Kept
from stoker.models.ops import Linear, Ops, SelectiveScan, Value
from stoker.protocol.errors import StokerError


@dataclass(frozen=True)
class Mamba2:
    projections: tuple[Linear, ...]  # the scan's inputs, the output's gate and the step
    scan: SelectiveScan
    norm: GroupNorm
    output: Linear

    @property
    def cache(self) -> StateSpec:
        return self.scan.state

    def __call__(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> Value:
        qkv, gate, step = ops.linears(x, self.projections)
        scanned = ops.selective_scan(qkv, step, self.scan)
        return self.norm(ops, ops.multiply(scanned, ops.activate(gate, "silu")))


def mamba2(build: DecoderBuilder, layer: int) -> Mamba2:
    config, name = build.config, f"model.layers.{layer}.mamba"
    state = _state(config, build.hidden_size)
    heads, channels = state.num_value_heads, state.channels
    width = heads * state.value_size
    x, b, c = np.split(np.arange(channels), [width, (width + channels) // 2])

    def as_qkv(stored: Weight) -> Weight:
        return selected_rows(stored, "C, B and x", np.concatenate([c, b, x]))

    def parts(stored: Weight) -> list[Weight]:
        gate, inputs, step = stored.split(width, channels, heads)
        return [as_qkv(inputs), gate, step]

    bias = config.flag("mamba_proj_bias")
    joined = build.linear(layer, "mamba.in_proj", Role.QKV, width + channels + heads, bias=bias)
    biases = parts(joined.bias) if joined.bias else [None] * 3
    return Mamba2(
        tuple(map(Linear, parts(joined.weight), biases)),
        SelectiveScan(
            state,
            as_qkv(squeezed(build.weight(f"{name}.conv1d.weight", channels, 1, state.taps))),
            as_qkv(build.weight(f"{name}.conv1d.bias", channels))
            if config.flag("mamba_conv_bias", True)
            else constant(channels, 0),
            exponential(build.weight(f"{name}.A_log", heads)),
            build.weight(f"{name}.dt_bias", heads),
            build.weight(f"{name}.D", heads),
        ),
        GroupNorm(build.norm(f"{name}.norm", width), state.num_key_heads),
        build.linear(layer, "mamba.out_proj", Role.OUTPUT, build.hidden_size, width, bias),
    )


def _state(config: Config, hidden_size: int) -> StateSpec:
    width, heads = config.count("mamba_expand", 2) * hidden_size, config.count("mamba_n_heads", 128)
    groups = config.count("mamba_n_groups", 1)
    if width % heads or heads % groups:
        raise StokerError(
            "config.json: mamba_n_groups must divide mamba_n_heads, and that the expanded size"
        )
    # transformers 5 writes an infinity as an object.
    if config.get("time_step_limit") not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
        raise StokerError("config.json: a time_step_limit is not supported")
    sizes = config.count("mamba_d_state", 256), width // heads, config.count("mamba_d_conv", 4)
    return StateSpec(groups, heads, *sizes)
