"""Sees that SGLang runs no model or cache of its own."""

from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from stoker.plugins.startup import enter_host

# SGLang loads this module in the middle of its own imports, so the rest is imported when used.
enter_host("sglang")


class StokerPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"  # or the first penalty would stall every request while C++ compiles

    def apply_server_args_defaults(self, server_args: Any) -> None:
        """SGLang has just chosen its own sampler. The other options are set earlier, by a hook."""
        from stoker.plugins.sglang.sampler import SAMPLER

        server_args.sampling_backend = SAMPLER

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from stoker.plugins.sglang.pool import EmptyPool

        return EmptyPool if kind == "mha" else None
