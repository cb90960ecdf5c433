import sys
from types import SimpleNamespace

import pytest
import torch
from support.static_shapes import fake_accelerator

from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.devices.plain import XpuDevice


@pytest.fixture(autouse=True)
def own_cache_folder(monkeypatch, tmp_path):
    for name in ("STOKER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Keeps every device's tensors on the CPU."""
    set_up = Device.__init__

    def init(self, *arguments, **named):
        set_up(self, *arguments, **named)
        self.handle = torch.device("cpu")

    monkeypatch.setattr(Device, "__init__", init)


@pytest.fixture
def xpu(monkeypatch, on_the_cpu):
    """An accelerator that pads, and samples by itself, but compiles nothing."""
    module = fake_accelerator()
    monkeypatch.setattr(XpuDevice, "module", classmethod(lambda cls: module))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return module


@pytest.fixture
def gaudi(monkeypatch, on_the_cpu, tmp_path):
    """A stand-in for Habana's library, which notes its `calls`."""
    state = SimpleNamespace(calls=[], is_lazy=False)

    def noting(name):
        def note(given=None, **options):
            state.calls.append(options.get("backend", name))
            return given

        return note

    hpu = fake_accelerator()
    hpu.wrap_in_hpu_graph = noting("graph")
    metric = SimpleNamespace(stats=lambda: [("TotalNumber", 7)])
    modules = {
        "hpu": hpu,
        "hpu.metrics": SimpleNamespace(metric_global=lambda name: metric),
        "core": SimpleNamespace(mark_step=noting("mark_step")),
        "utils.internal": SimpleNamespace(is_lazy=lambda: state.is_lazy),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"habana_frameworks.torch.{name}", module)
    monkeypatch.setattr(torch, "compile", noting("compile"))
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", str(tmp_path))
    return state
