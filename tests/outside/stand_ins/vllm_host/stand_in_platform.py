from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum


class StandInPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "stand_in_worker.StandInWorker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def validate_request(cls, processed_inputs, params):
        if getattr(params, "prompt_logprobs", None) is not None:
            raise VLLMValidationError("The stand-in worker has no prompt logprobs.")
