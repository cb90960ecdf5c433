"""The sizes along one dimension. The first three are Gaudi's, but always end at `highest`."""

import math

from stoker.protocol.errors import StokerError

MAX_SIZES = 4096


def linear(lowest: int, step: int, highest: int) -> list[int]:
    """Doubles from `lowest` while below `step`, and then takes each multiple of it."""
    _check(lowest, step, highest, (highest - lowest) // max(step, 1))
    sizes = {*range(_round_up(lowest, step), highest, step), highest}
    return sorted(sizes.union(_doublings(lowest, min(step, highest))))


def exponential(lowest: int, step: int, highest: int, limit: int) -> list[int]:
    """`limit` points in geometric progression, rounded up to `step`, after any 0 or 1."""
    _check(lowest, step, highest, limit)
    if limit <= 1 or not highest:
        return [highest]
    first = step if lowest <= 1 else lowest
    points = (first * (highest / first) ** (1 / (limit - 1) * index) for index in range(limit))
    sizes = {min(math.ceil(point / step) * step, highest) for point in points}
    return sorted(sizes | {highest} | ({lowest} if lowest <= 1 else set()))


def padding_aware(
    lowest: int, step: int, highest: int, pad_max: int, pad_percent: int
) -> list[int]:
    """Keeps a multiple of `step` only if some size would be padded too much without it."""
    _check(lowest, step, highest, (highest - lowest) // max(step, 1) // 256)
    if pad_percent > 50:
        raise StokerError(f"a bucket range's PAD_PERCENT must be at most 50, not {pad_percent}")
    sizes = sorted({lowest, *_doublings(lowest or 1, min(step + 1, highest))})
    for size in range(_round_up(sizes[-1] + 1, step), highest, step):
        padding = size + step - sizes[-1] - 1  # at worst, if this one were left out
        is_too_much = 0 < pad_max < padding or 100 * padding > pad_percent * (size + step)
        if is_too_much or (pad_max and size % pad_max == 0):
            sizes.append(size)
    return sorted({*sizes, highest})


def powers(lowest: int, factor: int, highest: int) -> list[int]:
    """`lowest` times each power of `factor`, without one that is nearly `highest`."""
    sizes = []
    while 4 * lowest <= 3 * highest:
        sizes.append(lowest)
        lowest *= factor
    return [*sizes, highest]


def _doublings(size: int, end: int) -> list[int]:
    sizes = []
    while 0 < size < end:
        sizes.append(size)
        size *= 2
    return sizes


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _check(lowest: int, step: int, highest: int, count: int) -> None:
    if step < 1 or not 0 <= lowest <= highest:
        raise StokerError(f"no bucket range has MIN {lowest}, STEP {step} and MAX {highest}")
    if count > MAX_SIZES:
        raise StokerError(f"a bucket range has more than {MAX_SIZES} sizes; raise its STEP")
