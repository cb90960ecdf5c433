"""What SGLang's platform interface has no place for."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import record_foreign_defaults
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.model_config_parser_registry import register_model_config_parser
from sglang.srt.layers.sampler import register_sampler_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from stoker.plugins.sglang.config import PARSER, PlainConfigParser
from stoker.plugins.sglang.lora import LoRAManager
from stoker.plugins.sglang.options import choose_options
from stoker.plugins.sglang.sampler import SAMPLER, StokerSampler
from stoker.plugins.startup import refusal

_UNSUPPORTED_FIELDS = (
    *("input_embeds", "image_data", "video_data", "audio_data", "positional_embed_overrides"),
    "return_sampling_mask",
)
_CONFIGURATOR = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_ANY_SIZE = 1 << 50  # bytes


def register() -> None:
    register_sampler_backend(SAMPLER, StokerSampler)
    register_model_config_parser(PARSER)(PlainConfigParser)
    # The first step in resolving the options. By the platform's turn, a device has been chosen.
    register_resolution_hook("validate_removed_options")(_set_options)
    hooks: dict[str, Callable[..., Any]] = {
        f"{_CONFIGURATOR}.config_from_budget": _size_cache,
        f"{_CONFIGURATOR}.resolve_max_num_reqs": _limit_requests,
        "managers.tokenizer_manager.TokenizerManager._validate_one_request": _check_request,
        "model_executor.model_runner.ModelRunner.init_lora_manager": _manage_adapters,
    }
    for name, hook in hooks.items():
        pkgutil.resolve_name(f"sglang.srt.{name}")  # SGLang would only log a missing target
        HookRegistry.register(f"sglang.srt.{name}", hook, HookType.AROUND)


def _set_options(args: Any, step: Callable[[Any], None]) -> None:
    step(args)
    record_foreign_defaults(args, "stoker", choose_options)


def _size_cache(original: Callable[..., Any], configurator: Any, budget_bytes: int) -> Any:
    runner = configurator.model.stoker_runner
    sizes = original(
        configurator, _ANY_SIZE, cap_tokens=runner.affordable_pages() * runner.page_size
    )
    runner.allocate(sizes.max_total_num_tokens // runner.page_size + 1)  # page 0 is kept back
    return sizes


def _limit_requests(original: Callable[..., int], configurator: Any, num_tokens: int) -> int:
    most = original(configurator, num_tokens)
    return min(most, configurator.model.stoker_runner.num_states or most)


def _manage_adapters(original: Callable[..., None], runner: Any) -> None:
    model = runner.model
    runner.lora_manager = LoRAManager(model.stoker_runner.adapters, model.loaded_adapters)


def _check_request(
    original: Callable[..., None], manager: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    used = {name: getattr(request, name, None) for name in _UNSUPPORTED_FIELDS}
    used["bidir_prefix_len"] = getattr(request, "bidir_prefix_len", None) not in (None, -1)
    used["beam_width"] = (request.sampling_params.get("beam_width") or 1) > 1
    if message := refusal(used):
        raise ValueError(message)  # SGLang answers with 400
    original(manager, request, *args, **kwargs)
