"""What calibration says of each matrix. The native kernels measure it, on any device's behalf.

So the result depends neither on the CPU nor on the threads, and no rough graph is compiled.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.backends.precision import is_narrow
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.weights import Role, Tensors, Weight
from stoker.config.engine import WeightFormat
from stoker.models.ops import Model
from stoker.protocol.arrays import Floats

logger = logging.getLogger(__name__)

INT4_GROUP = 32
# In a 4-bit model: the inputs that share a scale and a zero point, by the bits that a weight then
# takes. None is 8 bits, with one scale for a row.
_GROUPS = {4.375: 64, 4.75: INT4_GROUP, 8.0: None}
_NOISE = {4.375: 81e-4, 4.75: 63e-4, 8.0: 0.6e-4}  # as in native/bits.py
_PLAIN_BITS = 4.75


@dataclass(frozen=True)
class Tuning:
    """Empty without calibration."""

    # A matrix's inputs are multiplied by these, and its columns divided.
    balances: dict[Weight, Floats] = field(default_factory=dict)
    groups: dict[Weight, int | None] = field(default_factory=dict)  # as in `_GROUPS`

    def balance(self, parts: Sequence[Weight]) -> Floats | None:
        """Of matrices with one input."""
        return self.balances.get(_largest(parts))

    def int4_group(self, parts: Sequence[Weight]) -> int | None:
        return self.groups.get(_largest(parts), INT4_GROUP)


def tune(
    checkpoint: Checkpoint,
    model: Model,
    tensors: Tensors,
    weight_format: WeightFormat,
    threads: int,
) -> Tuning:
    try:
        from stoker.backends.native import _kernels
    except ImportError:
        logger.warning("The weights are not calibrated, since the native kernels are not built")
        return Tuning()
    from stoker.backends.native.bits import default_bits, spend_bits
    from stoker.backends.native.calibration import calibrate_checkpoint
    from stoker.backends.native.packing import Packer, Stack

    packer = Packer(tensors, _kernels.instruction_sets()[0], threads)
    if packer.instruction_set == "portable":
        logger.warning(
            "Calibrating on the portable kernels, which takes about 3 minutes of one core for each "
            "billion weights; --no-calibration skips it"
        )
    try:
        balances, errors = calibrate_checkpoint(checkpoint, model, weight_format, packer)
    except ValueError as error:
        logger.warning("The weights are not calibrated: the native kernels say %s", error)
        return Tuning()

    bits: dict[Stack, float] = {}
    for is_expert in (False, True) if weight_format == "int4" else ():
        stacks = [
            stack
            for stack in errors
            if stack.first_weight.is_expert == is_expert
            and stack.first_weight.role is not Role.EMBEDDING  # which has 8 already
            and not all(is_narrow(part.weight) for part in stack.matrices[0].parts)  # floats
        ]
        least = {stack: _least_bits(stack.matrices[0].inputs) for stack in stacks}
        # The native back end's budget: its table gives some matrices 7 bits.
        table = {s: default_bits("int4", s.first_weight, model.num_layers, False) for s in stacks}
        budget = sum(s.size * max(least[s], _PLAIN_BITS, table[s]) for s in stacks)
        bits |= spend_bits(least, errors, budget, _NOISE)

    tuning = Tuning()
    for stack, factors in balances.items():
        for number, matrix in enumerate(stack.matrices):
            for part in matrix.parts:
                tuning.balances[part.weight] = factors[number % len(factors), : matrix.inputs]
                if stack in bits:
                    tuning.groups[part.weight] = _GROUPS[bits[stack]]
    return tuning


def _least_bits(width: int) -> float:
    return next(bits for bits, group in _GROUPS.items() if width % (group or width) == 0)


def _largest(parts: Sequence[Weight]) -> Weight:
    return max(parts, key=lambda part: part.size)
