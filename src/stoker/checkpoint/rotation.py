"""The Hadamard rotation that makes matrices and their inputs easy to quantise.

A few input channels of a transformer are far larger than the rest, and would set the scale of
their whole group. Rotating a matrix's columns and its input alike leaves the product unchanged,
and spreads each outlier over a block of channels.
"""

import math
from functools import cache

import numpy as np

from stoker.protocol.arrays import Floats

BLOCK_SIZE = 64


@cache
def hadamard(width: int) -> Floats:
    """The rotation of one block of a row of `width` values. It is its own inverse."""
    size = math.gcd(width, BLOCK_SIZE)
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / math.sqrt(size)).astype(np.float32)


def rotate(rows: Floats) -> Floats:
    block = hadamard(rows.shape[1])
    return (rows.reshape(-1, len(block)) @ block).reshape(rows.shape)
