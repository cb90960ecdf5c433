"""adapter_config.json: the scale of each matrix's change, and the variants that are refused."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self, TypeVar

import msgspec

from stoker.checkpoint.config import ADAPTER_CONFIG_FILE
from stoker.protocol.errors import StokerError, last_line

T = TypeVar("T")

MERGE_ADVICE = "merge it with PEFT's merge_and_unload() and serve the result"
_MAX_PATTERN_LENGTH = 1024
_PATTERN_SECONDS = 10  # for all keys of one pattern

_Rank = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]

# With any of these, the model is no longer its base plus `b @ a` for some matrices.
_VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "megatron_config": "Megatron's parallel layers",
    "modules_to_save": "modules that were trained whole",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "LoRA on parameters, such as stacked experts",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias of LoRA's own",
}
# They steer training, or choose the modules, which the tensors' names show as well. PEFT itself
# disregards fan_in_fan_out for linear layers.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's
}
# The others (PiSSA, OLoRA, CorDA, Astra, LoRA-GA, LoftQ) rewrite the base's weights.
_PLAIN_INITIALISATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of PEFT's `LoraConfig` that matter to a server. A scale is never guessed."""

    peft_type: str
    task_type: str = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base
    r: _Rank
    lora_alpha: _Alpha
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    bias: str = "none"
    init_lora_weights: bool | str = True

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Raises StokerError, naming the setting, for all that is not plain LoRA."""
        values = {key: value for key, value in values.items() if value is not None}
        if "peft_type" not in values:
            raise StokerError(f"{ADAPTER_CONFIG_FILE} lacks peft_type, so PEFT did not write it")
        if values["peft_type"] != "LORA":
            raise _unsupported(f"peft_type {values['peft_type']!r:.60}", "only LORA is")
        try:
            config = msgspec.convert(values, cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise StokerError(f"{ADAPTER_CONFIG_FILE}: {error}") from None
        config._refuse_variants()
        for key in sorted(values.keys() - {*cls.__struct_fields__} - _WITHOUT_EFFECT):
            if values[key] and key in _VARIANTS:
                raise _unsupported(f"{key} ({_VARIANTS[key]})", MERGE_ADVICE)
            if values[key]:
                advice = "it is unknown here; remove it if it does not change the output"
                raise _unsupported(f"the setting {key!r:.60}", advice)
        return config

    def ranks_and_scales(self, modules: Collection[str]) -> dict[str, tuple[int, float]]:
        """By module, as PEFT names them: `model.layers.0.self_attn.q_proj`."""
        ranks = _matched("rank_pattern", self.rank_pattern, modules, self.r)
        alphas = _matched("alpha_pattern", self.alpha_pattern, modules, self.lora_alpha)
        return {
            module: (rank, alphas[module] / (math.sqrt(rank) if self.use_rslora else rank))
            for module, rank in ranks.items()
        }

    def _refuse_variants(self) -> None:
        if self.task_type != "CAUSAL_LM":
            raise _unsupported(f"task_type {self.task_type!r:.60}", "only CAUSAL_LM is")
        if self.bias != "none":
            raise _unsupported(f"bias {self.bias!r:.60} (trained biases)", MERGE_ADVICE)
        start = self.init_lora_weights
        if isinstance(start, str) and start.lower() not in _PLAIN_INITIALISATIONS:
            raise _unsupported(
                f"init_lora_weights {start!r:.60}",
                "it changes the base's weights; save the adapter with PEFT's "
                f"path_initial_model_for_weight_conversion, or {MERGE_ADVICE}",
            )


def _unsupported(setting: str, advice: str) -> StokerError:
    return StokerError(f"{ADAPTER_CONFIG_FILE}: {setting} is not supported: {advice}")


def _matched(
    field: str, pattern: Mapping[str, T], modules: Collection[str], default: T
) -> dict[str, T]:
    """For each module, the value of the first key that matches the end of its name.

    Keys are regular expressions from a stranger's file. Pydantic's engine takes linear time and
    bounded memory, where Python's own could hold the interpreter for ever.
    """
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    values: dict[str, T] = {}
    deadline = time.monotonic() + _PATTERN_SECONDS
    for key, value in pattern.items():
        if len(key) > _MAX_PATTERN_LENGTH or time.monotonic() > deadline:
            raise StokerError(f"{ADAPTER_CONFIG_FILE}: {field} has too long or too many keys")
        try:
            matcher = SchemaValidator(core_schema.str_schema(pattern=rf"^(.*\.)?({key})$"))
        except SchemaError as error:
            raise _unsupported(f"the key {key!r:.80} of {field}", last_line(error)) from None
        unset = (module for module in modules if module not in values)
        values |= dict.fromkeys(filter(matcher.isinstance_python, unset), value)
    return {module: values.get(module, default) for module in modules}
