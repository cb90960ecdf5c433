"""Runs a roughly packed model on a short text, to balance each matrix and estimate its error.

A few inputs of a matrix are far larger than the rest, and rotation spreads them over the rounding
of their whole group. Dividing each input by a factor, and multiplying its weights by it, leaves the
product alone. The error is least when inputs and weights then have the same sizes.

The kernels give the same bits everywhere. So does what is done with them here: IEEE arithmetic
and square roots, in a fixed order, and never BLAS.
"""

import logging
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.memory import zeroed_floats, zeroed_pages
from stoker.backends.native import _kernels
from stoker.backends.native.packing import Packer, Precision, Stack, lay_out, packed_bytes, round_up
from stoker.backends.native.recorder import Recorder
from stoker.backends.native.tape import Lookups
from stoker.backends.native.values import Value
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.weights import Role, Weight
from stoker.models.ops import Linear, Model
from stoker.protocol.arrays import Floats
from stoker.text.tokenizer import Tokenizer, find_tokenizer

logger = logging.getLogger(__name__)

Doubles = NDArray[np.float64]

_MAX_TEXT_TOKENS = 288
_STEP_TOKENS = 64
_MAX_BITS = 6  # of the rough model: enough to see sizes, and faster than more without VNNI
# Of the median, added to each input's squares: one that was quiet here may be loud elsewhere.
_FLOOR = 0.3
# From the noise that a matrix adds to its branch, to the divergence that it causes. Fitted to the
# gradients of SmolLM2-360M and Granite 4.0 350M.
_GAINS = {Role.QKV: 3.0, Role.GATE_UP: 2.5}
_OTHER_GAIN, _LOGIT_GAIN, _LOOKUP_GAIN = 1.5, 0.25, 0.3


class Calibration(NamedTuple):
    """For the stacks that multiply. An embedding that is only looked up has neither."""

    balances: dict[Stack, Floats]  # as `PackedMatrix.balance`
    errors: dict[Stack, float]


class _Branch(NamedTuple):
    """Matrices whose result is added onto the residual, and that residual before and after."""

    stacks: list[Stack]
    before: Floats
    after: Floats


class _Observer(Recorder):
    """Exports the residuals, and ends at the head's input."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.branches: list[_Branch] = []
        self.head: tuple[Stack, float] | None = None  # with its logits' scale
        self._recent: list[Stack] = []

    def add(self, residual: Value, x: Value, scale: float) -> Value:
        residual = self._plain(residual)
        before = self._export(residual)
        total = super().add(residual, x, scale)
        self.branches.append(_Branch(self._recent, before, self._export(total)))
        self._recent = []
        return total

    def logits(self, x: Value, head: Weight, scale: float, cap: float | None) -> Value:
        self.head = self._stack([Linear(head)]), scale
        return x

    def _stack(self, *matrices: Sequence[Linear], interleaved: bool = False) -> Stack:
        self._recent.append(super()._stack(*matrices, interleaved=interleaved))
        return self._recent[-1]


def calibrate_checkpoint(
    checkpoint: Checkpoint, model: Model, weight_format: HeldFormat, packer: Packer
) -> Calibration:
    if find_tokenizer(checkpoint.tokenizer_folder) is None:
        logger.warning("The weights are not calibrated, since the model has no tokenizer")
        return Calibration({}, {})
    prompts = calibration_prompts(Tokenizer.read(checkpoint.tokenizer_folder), model)
    logger.info("Calibrating the weights on %d built-in tokens", sum(map(len, prompts)))
    return calibrate(model, weight_format, packer, prompts)


def calibration_prompts(tokenizer: Tokenizer, model: Model) -> list[list[int]]:
    """There are several, because a first token's activations are unlike any other's."""
    texts = files(__package__).joinpath("calibration.txt").read_text("utf-8").split("\n---\n")
    encoded = (tokenizer.encode(text, add_special_tokens=True) for text in texts)
    prompts = [[token for token in ids if token < model.vocab_size] for ids in encoded]
    if not model.is_encoder:
        return [ids[:_MAX_TEXT_TOKENS] for ids in prompts]
    # An encoder reads a sequence in one step. Each piece keeps the marks around its text.
    size = max(min(_STEP_TOKENS, model.max_len) - 2, 1)
    pieces = (
        [ids[0], *ids[1:-1][at : at + size], ids[-1]]
        for ids in prompts
        for at in range(0, min(len(ids) - 2, _MAX_TEXT_TOKENS), size)
    )
    return [ids[: model.max_len] for ids in pieces]


def calibrate(
    model: Model, weight_format: HeldFormat, packer: Packer, prompts: list[list[int]]
) -> Calibration:
    plan = _kernels.Plan(packer.instruction_set, packer.threads)
    observer = _Observer(
        plan, packer.tensors, weight_format, model.num_layers, _MAX_TEXT_TOKENS, _STEP_TOKENS
    )
    observer.finish(result := model(observer))
    precisions = {
        stack: Precision(min(int(bits), _MAX_BITS)) for stack, bits in observer.stacks.items()
    }
    matrices = lay_out(precisions, zeroed_pages(packed_bytes(precisions)), packer.tensors)
    weight_squares = packer.pack_roughly(matrices)
    squares = {stack: np.zeros(stack.input_shape, np.float32) for stack in matrices}
    observer.tape.play({s: matrix._replace(squares=squares[s]) for s, matrix in matrices.items()})

    shares = np.zeros(len(observer.branches))  # of the residual's energy, summed over the tokens
    with np.errstate(all="ignore"):  # a model may overflow; its matrices are then left as they are
        for outputs in _steps(plan, model, observer.lookups, prompts, result.width):
            if observer.head:
                squares[observer.head[0]] += np.square(outputs).sum(0)
            for at, (_, before, after) in enumerate(observer.branches):
                before, after = before[: len(outputs)], after[: len(outputs)]
                shares[at] += (np.square(after - before).sum(1) / np.square(after).sum(1)).sum()
        gains = {
            stack: _GAINS.get(stack.first_weight.role, _OTHER_GAIN) * share
            for branch, share in zip(observer.branches, shares, strict=True)
            for stack in branch.stacks
        }
        found = Calibration({}, {})
        for stack in matrices:
            inputs, weights = (each[stack].astype(float) for each in (squares, weight_squares))
            balance = _balance(stack, inputs, weights)
            noise = _noise(inputs * np.square(balance), weights / np.square(balance))
            if observer.head and stack == observer.head[0]:
                scale = observer.head[1]
                error = _LOGIT_GAIN * scale * scale * noise / stack.matrices[0].outputs
                if stack.first_weight == model.embedding:
                    error += _LOOKUP_GAIN * sum(map(len, prompts))
            else:
                error = gains.get(stack, np.nan) * noise / (inputs * weights).sum()
            if 0 < error < np.inf:
                found.balances[stack], found.errors[stack] = balance.astype(np.float32), error
    return found


def _steps(
    plan: _kernels.Plan, model: Model, lookups: Lookups, prompts: list[list[int]], width: int
) -> Iterator[Floats]:
    """Runs them one after another, and yields each step's output."""
    blocks = range(_MAX_TEXT_TOKENS // _kernels.BLOCK)
    counts = len(blocks), len(blocks), 1
    pools = tuple(
        np.zeros(count * size, np.uint8)
        for count, size in zip(counts, plan.block_bytes(), strict=True)
    )
    outputs = zeroed_floats(_STEP_TOKENS, round_up(width, _kernels.GROUP))
    for prompt in prompts:
        for start in range(0, len(prompt), _STEP_TOKENS):
            tokens = prompt[start : start + _STEP_TOKENS]
            chunk = Chunk(tokens, start, blocks, len(tokens), earlier_ids=prompt[:start])
            lookups.fill(batch := StepBatch.from_chunks([chunk]), model)
            plan.run(batch, pools, outputs)
            yield outputs[: len(tokens)]


def _balance(stack: Stack, inputs: Doubles, weights: Doubles) -> Doubles:
    """From sums of squares, each `[inputs of the stack, padded width]`."""
    width, balance = stack.matrices[0].inputs, np.ones(stack.input_shape)
    inputs, weights = inputs[:, :width], weights[:, :width]
    mean = inputs.mean(1, keepdims=True)
    if len(inputs) > 1:  # an expert may have seen only a token or two
        floor = mean
    else:
        floor = np.maximum(_FLOOR * np.median(inputs, 1, keepdims=True), 1e-8 * mean)
    factors = np.sqrt(np.sqrt((weights + 1e-3 * weights.mean(1, keepdims=True)) / (inputs + floor)))
    factors /= np.median(factors, 1, keepdims=True)
    is_usable = (np.isfinite(factors) & (factors > 0)).all(1)
    balance[is_usable, :width] = factors[is_usable]
    return balance


def _noise(inputs: Doubles, weights: Doubles) -> float:
    """The product's squared error, if rounding added as much as each group's mean square."""
    inputs, weights = (each.reshape(-1, _kernels.GROUP) for each in (inputs, weights))
    return float((inputs.sum(1) * weights.mean(1)).sum())
