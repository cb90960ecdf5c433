"""A residual of several streams, which each part of a layer reads and writes through gates."""

from dataclasses import dataclass

from stoker.checkpoint.computed import constant
from stoker.checkpoint.weights import Role
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import GroupNorm
from stoker.models.ops import Linear, Ops, Value


@dataclass(frozen=True)
class HyperConnection:
    norm: GroupNorm  # a group for each stream
    down: Linear  # with `up`, gives a gate for each column of each stream
    up: Linear
    injection: Linear | None  # a gate for each stream; None at the model's end

    def read(self, ops: Ops[Value], streams: Value) -> list[Value]:
        """The part's input, and then the gates that `write` takes."""
        count = self.norm.num_groups
        share, size = constant(1, 1 / count), self.norm.norm.weight.size // count
        normed = self.norm(ops, streams)
        low, *gates = (
            ops.scale(each, share)
            for each in ops.linears(normed, [*filter(None, (self.down, self.injection))])
        )
        kept = ops.activate(ops.linear(ops.activate(low, "silu"), self.up), "sigmoid")
        gated = ops.multiply(kept, normed)
        total = ops.columns(gated, 0, size)
        for at in range(size, count * size, size):
            total = ops.add(total, ops.columns(gated, at, at + size), 1)
        return [ops.scale(total, share), *(ops.activate(each, "sigmoid") for each in gates)]

    def write(self, ops: Ops[Value], streams: Value, x: Value, gates: Value) -> Value:
        return ops.add(streams, spread(ops, x, gates, self.norm.num_groups), 2)


def spread(ops: Ops[Value], x: Value, gates: Value, num_streams: int) -> Value:
    """A copy of `x` for each stream, times that stream's gate."""
    copies = [ops.multiply(x, ops.columns(gates, at, at + 1)) for at in range(num_streams)]
    return ops.join(copies, 1)


def stream_norm(build: DecoderBuilder, name: str) -> GroupNorm:
    count = build.config.count("hc_count", 4)
    return GroupNorm(build.norm(name, count * build.hidden_size), count)


def hyper_connection(build: DecoderBuilder, name: str, injects: bool = True) -> HyperConnection:
    def linear(part: str, *shape: int) -> Linear:
        return Linear(build.weight(f"{name}.{part}.weight", *shape, role=Role.OTHER))

    norm, rank = stream_norm(build, f"{name}.hc_norm"), build.config.count("hc_lowrank", 320)
    width = norm.norm.weight.size
    return HyperConnection(
        norm,
        linear("input_mix_weight_down", rank, width),
        linear("input_mix_weight_up", width, rank),
        linear("block_inject_weight", norm.num_groups, width) if injects else None,
    )
