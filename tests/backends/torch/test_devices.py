"""Choosing a device, and each one's own code against a stand-in for its library."""

import numpy as np
import pytest
import torch
from support.families import FAMILIES
from support.server import Server, error_line, run_stoker
from support.static_shapes import fake_accelerator
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker import LLM, StokerError
from stoker.backends.torch.devices import cuda
from stoker.backends.torch.devices.plain import XpuDevice

PROMPTS = [random_tokens(length, seed=length) for length in (70, 33, 1)]


def error_against_transformers(backend, folder):
    actual = np.concatenate(run_together(backend, PROMPTS, [20, 1, 7]))
    return relative_error(actual, np.concatenate(reference_logits(folder, PROMPTS))).max()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"backend": "torch", "device": "hpu:99"}, "hpu:99 is not available"),
        ({"backend": "torch", "device": "GPU"}, "no device GPU; use cuda"),
        ({"backend": "torch", "weights": "int4"}, "not int4"),
        ({"backend": "native", "dtype": "bf16"}, "--dtype needs --backend torch"),
        ({"static_shapes": True, "cache_dir": "/dev/null/x"}, "set STOKER_CACHE_DIR"),
        ({"bucket_file": "absent.txt"}, "cannot read absent.txt"),
    ],
)
def test_what_cannot_run_is_named(tiny_llama, options, words):
    with pytest.raises(StokerError, match=words):
        LLM(tiny_llama, **options)


def test_the_command_serves_with_metrics_or_ends_in_one_line(tiny_llama):
    assert "xpu:99 is not" in error_line(
        run_stoker("serve", tiny_llama, "--port=0", "--device=xpu:99")
    )
    with Server(tiny_llama, "--backend", "torch", "--device", "cpu", "--dtype", "bf16") as server:
        assert (
            server.complete(prompt="a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"]
            == 3
        )
        assert "bfloat16 activations" in server.log
        values = {sample.name: sample.value for sample in server.samples()}
        assert values["stoker_compilations_total"] == values["stoker_padding_tokens_total"] == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU would come first")
def test_auto_prefers_an_accelerator_and_sizes_the_cache_from_what_a_step_leaves(tiny_llama, xpu):
    xpu.mem_get_info = lambda index: (3 * 2**20, 2**40)
    for is_static, share in ((False, 0.5), (True, 0.45)):
        engine = LLM(tiny_llama, gpu_memory_utilization=0.5, static_shapes=is_static)._engine.engine
        assert "PyTorch on xpu:0" in engine.backend.description
        assert (
            engine.scheduler.limits.num_blocks.full
            == int(2 * 2**20 * share) // engine.backend.block_bytes.full
        )
    assert (
        "native"
        in LLM(tiny_llama, device="cpu", backend="native")._engine.engine.backend.description
    )


def test_float16_is_no_default_for_a_model_that_overflows_it(
    tiny_llama, xpu, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(XpuDevice, "default_dtype", lambda self: torch.float16)
    gemma = save_tiny_checkpoint(tmp_path / "gemma", **FAMILIES["gemma3"])
    small = {"device": "xpu", "max_model_len": 32, "max_num_seqs": 1, "threads": 1}
    assert " float16" in open_backend(tiny_llama, **small).description
    assert " float32" in open_backend(gemma, **small).description
    assert "overflow" not in caplog.text
    assert " float16" in open_backend(gemma, dtype="f16", **small).description
    assert "can overflow float16" in caplog.text


def test_a_cuda_graph_is_captured_once_and_replayed_on_new_inputs(monkeypatch, on_the_cpu):
    module = fake_accelerator()
    monkeypatch.setattr(cuda.CudaDevice, "module", classmethod(lambda cls: module))
    monkeypatch.setattr(cuda, "find_spec", bool)
    device, runs, state = cuda.CudaDevice(0, 1, is_static=True), [], torch.zeros(1)

    def double(values):
        runs.append(len(values))
        state.add_(1)
        return values * 2 + 1

    inputs = [[1, 2], [3, 4], [5, 6, 7], [8, 9]]
    outputs = [device.run(len(each), double, [np.array(each)]).tolist() for each in inputs]
    assert outputs == [[3, 5], [7, 9], [11, 13, 15], [17, 19]]
    assert (runs, device.compilations()) == ([2, 2, 3, 3], 2)
    assert state.item() == len(inputs)  # each step takes effect once


@pytest.mark.parametrize("is_lazy", [False, True])
def test_gaudi_compiles_with_its_back_end_or_wraps_graphs(tiny_llama, gaudi, is_lazy):
    gaudi.is_lazy = is_lazy
    backend = open_backend(tiny_llama, device="hpu", dtype="f32")
    backend.warm_up()
    assert error_against_transformers(backend, tiny_llama) < 1e-4
    assert set(gaudi.calls) == ({"graph", "mark_step"} if is_lazy else {"hpu_backend"})
    assert (backend.block_size, backend.counters().compilations) == (128, 7)
