"""Splits a step's attention into a few calls, each of which fits a bucket."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.backends.bucketing.shapes import Bucket, Buckets, ExactShapes

Shapes = Buckets | ExactShapes

_CALL_COST = 16_384  # pairs of a query and a key that take as long as one more call


class Call(NamedTuple):
    bucket: Bucket
    sequences: list[int]  # their places in the step


def plan_calls(shapes: Shapes, past_lens: Sequence[int], lengths: Sequence[int]) -> list[Call]:
    """`lengths` are the new tokens of each sequence. With one, it is decoding."""
    size = shapes.block_size
    decoding = {i: past_lens[i] // size + 1 for i, length in enumerate(lengths) if length == 1}
    prompts = {
        i: Bucket(1, length, past_lens[i] // size) for i, length in enumerate(lengths) if length > 1
    }
    return _decode_calls(shapes, list(decoding), decoding) + _prompt_calls(shapes, prompts)


def _decode_calls(shapes: Shapes, sequences: list[int], blocks: dict[int, int]) -> list[Call]:
    if not sequences:
        return []
    shape = Bucket(len(sequences), 1, sum(blocks[each] for each in sequences))
    if bucket := shapes.fit_decode(shape):
        return [Call(bucket, sequences)]
    if len(sequences) == 1:
        raise ValueError(f"no decode bucket holds {shape}")
    half = len(sequences) // 2
    parts = (sequences[:half], sequences[half:])
    return [call for part in parts for call in _decode_calls(shapes, part, blocks)]


def _prompt_calls(shapes: Shapes, prompts: dict[int, Bucket]) -> list[Call]:
    """The longest first, each with as many others as gives the most work for the cost."""
    size = shapes.block_size
    waiting = sorted(prompts, key=prompts.__getitem__, reverse=True)
    calls = []
    while waiting:
        best, best_yield = None, 0.0
        work = blocks = 0
        for count, sequence in enumerate(waiting, 1):
            work += prompts[sequence].prompt_cost(size) + _CALL_COST
            blocks = max(blocks, prompts[sequence].blocks)
            bucket = shapes.fit_prompt(Bucket(count, prompts[waiting[0]].query, blocks))
            if bucket is None:
                break
            if (gain := work / (bucket.prompt_cost(size) + _CALL_COST)) > best_yield:
                best, best_yield = Call(bucket, waiting[:count]), gain
        if best is None:
            raise ValueError(f"no prompt bucket holds {prompts[waiting[0]]}")
        calls.append(best)
        del waiting[: len(best.sequences)]
    return calls
