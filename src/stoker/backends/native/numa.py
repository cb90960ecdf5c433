"""On a machine with several NUMA nodes, keeps each thread near the weights that it reads.

The threads take consecutive shares of each matrix. So the first threads are bound to the first
node, and so on, and each node's share of a matrix is first written from that node, which is
where Linux then puts its pages.
"""

import logging
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stoker.backends.native import _kernels
from stoker.protocol.arrays import Bytes
from stoker.utils import host

logger = logging.getLogger(__name__)


class Node(NamedTuple):
    cpus: list[int]
    threads: range


def divide_threads(threads: int) -> list[Node]:
    """By the nodes' sizes. Empty if the threads fit in one node."""
    nodes = host.numa_nodes()
    if len(nodes) < 2:
        return []
    total = sum(map(len, nodes))
    if threads * total <= host.usable_cores() * max(map(len, nodes)):
        return []
    ends = [threads * count // total for count in accumulate(map(len, nodes))]
    return list(map(Node, nodes, map(range, [0, *ends], ends)))


def bind_threads(plan: _kernels.Plan, nodes: list[Node]) -> None:
    """Thread 0 is the caller's, and stays free."""
    bound = [
        plan.bind_thread(thread, np.array(node.cpus, np.int32))
        for node in nodes
        for thread in node.threads
        if thread
    ]
    if not all(bound):
        logger.warning("The system did not bind the threads to their NUMA nodes")


def place_pages(nodes: list[Node], matrices: list[Bytes]) -> None:
    """For tiles that have not been written to yet."""
    threads = nodes[-1].threads.stop

    def touch(node: Node) -> None:
        with suppress(OSError):  # `bind_threads` has warned of it
            os.sched_setaffinity(0, node.cpus)  # of this thread, which ends with the pool
        first, end = node.threads.start, node.threads.stop
        for tiles in matrices:
            tiles[len(tiles) * first // threads : len(tiles) * end // threads : mmap.PAGESIZE] = 0

    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(touch, nodes))
