"""Entry points. The hosts load these while half imported, so nothing is imported up here."""


def platform():
    return "stand_in_platform.StandInPlatform"


def vllm_model():
    from stand_in_worker import NoModel
    from vllm import ModelRegistry

    # vLLM inspects its own models in a subprocess, which would import everything once more.
    ModelRegistry.register_model("LlamaForCausalLM", NoModel)
