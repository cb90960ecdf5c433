"""Chooses vLLM's options, and refuses what the worker cannot do."""

from typing import Any

from vllm import envs
from vllm.platforms.interface import Platform, PlatformEnum

from stoker.plugins.startup import enter_host
from stoker.protocol.errors import RequestError

# vLLM loads this module in the middle of its own imports, so the rest is imported when used.
enter_host("vllm")


class StokerPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"  # where vLLM's own tensors are, whatever runs the model
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "stoker"

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        from stoker.plugins.vllm.openvino_variables import VARIABLES

        for name in VARIABLES:
            envs.environment_variables.setdefault(name, lambda: None)
        super().validate_environ(hard_fail)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from stoker.plugins.vllm.options import WORKER, choose_options

        # vLLM also calls this with no model, and again in the engine's process.
        if vllm_config.model_config and vllm_config.parallel_config.worker_cls != WORKER:
            choose_options(vllm_config)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm.exceptions import VLLMValidationError

        from stoker.plugins.vllm.requests import sampling_params

        try:
            sampling_params(params)
        except RequestError as error:
            raise VLLMValidationError(str(error), parameter=error.param) from None
