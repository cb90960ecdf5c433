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
