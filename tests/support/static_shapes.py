"""Traffic of every kind, and stand-ins for devices that the test machine lacks."""

import random
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from stoker import SamplingParams


def mixed_requests(count, max_len, vocab_size, seed=0):
    """Prompts that share prefixes and repeat themselves, up to the longest that fits."""
    rng = random.Random(seed)
    stems = [[rng.randrange(3, vocab_size) for _ in range(max_len)] for _ in range(3)]
    prompts, params = [], []
    for number in range(count):
        length = rng.choice([1, 2, max_len - 1, *(rng.randrange(1, max_len) for _ in range(9))])
        loop = [rng.randrange(3, vocab_size) for _ in range(rng.choice([2, 50]))]
        prompts.append((rng.choice(stems)[: rng.randrange(length)] + loop * length)[:length])
        settings = rng.choice(
            [
                {"temperature": 0, "logit_bias": dict.fromkeys(loop[:1], 100)},
                {"temperature": 0, "logprobs": 2, "frequency_penalty": 0.5},
                {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
                {"temperature": 1, "n": 2, "prompt_logprobs": None if number % 5 else 1},
            ]
        )
        max_tokens = min(rng.randrange(1, 24), max_len - length)
        params.append(
            SamplingParams(max_tokens=max_tokens, seed=number, ignore_eos=True, **settings)
        )
    return prompts, params


class OperationLog(TorchDispatchMode):
    """Counts each operation with its shapes, as a device that compiles them all would see it."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = tensors_in([*args, *(kwargs or {}).values(), result])
        self.calls[func.__name__, *(each.shape for each in tensors)] += 1
        return result


def tensors_in(values):
    """Several times quicker than `tree_leaves`."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class FakeCudaGraph(TorchDispatchMode):
    """Like a real one, it replays operations on the very tensors that they were captured with."""

    def __init__(self):
        super().__init__()
        self._operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a read back to the host"
        # A capture only records.
        result = args[0] if func._schema.is_mutable else func(*args, **(kwargs or {}))
        self._operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        def refresh(old, new):
            if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                old.copy_(new)

        for func, args, kwargs, result in self._operations:
            tree_map(refresh, result, func(*args, **kwargs))


def fake_accelerator(free_bytes=2**30, step_bytes=2**20):
    """What torch.cuda and its like offer, for tensors that stay on the CPU."""
    return SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda index: None,
        synchronize=lambda: None,
        is_bf16_supported=lambda including_emulation: True,
        mem_get_info=lambda index: (free_bytes, 2 * free_bytes),
        reset_peak_memory_stats=lambda index: None,
        memory_allocated=lambda index: 0,
        max_memory_allocated=lambda index: step_bytes,
        CUDAGraph=FakeCudaGraph,
        graph_pool_handle=object,
        graph=lambda graph, **_: graph,
    )
