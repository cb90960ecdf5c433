"""What a model's headers say of it. One that we cannot serve raises StokerError."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.checkpoint.safetensors import file_views
from stoker.checkpoint.task import read_task
from stoker.checkpoint.views import FLOATS
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Task
from stoker.protocol.stored import StoredModel

# Those of `stoker.models`, which lies above this package. A test keeps them equal.
ENCODER_TYPES = {"bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta"}
DECODER_TYPES = {
    *("deepseek_v3", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "gemma4_unified"),
    *("gemma4_unified_text", "glm4", "glm4_moe", "glm4_moe_lite", "gpt_oss", "granite"),
    *("granitemoe", "granitemoehybrid", "idefics3", "lfm2", "lfm2_moe", "llama", "ministral"),
    *("ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
    *("qwen3_vl", "qwen3_vl_moe", "qwen3_vl_moe_text", "qwen3_vl_text", "qwen4", "qwen4_exp"),
    *("qwen4_exp_text", "qwen4_moe", "qwen4_moe_text", "qwen4_text", "smollm3", "smolvlm"),
}


def supported_task(checkpoint: Checkpoint) -> Task:
    """From the small files alone."""
    config = checkpoint.config
    model_type = str(config.get("model_type"))
    if model_type not in DECODER_TYPES | ENCODER_TYPES and not checkpoint.is_exported:
        raise StokerError(
            f"the model_type {model_type!r:.60} is not supported; `stoker models` lists those that "
            "are"
        )
    if not checkpoint.is_exported:
        read_scheme(config)
    is_encoder = model_type in ENCODER_TYPES or config.get("use_bidirectional_attention") is True
    return read_task(checkpoint, is_encoder)


def folder_details(checkpoint: Checkpoint) -> StoredModel:
    """Of safetensors or an OpenVINO export, with no name, size or time yet."""
    config = checkpoint.config
    length = config.language_model().get("max_position_embeddings")
    model = StoredModel(
        "",
        format="openvino" if checkpoint.is_exported else "safetensors",
        family=str(config.get("model_type")),
        task=supported_task(checkpoint),
        context_length=length if type(length) is int else None,
        has_vision=config.get("vision_config") is not None,
    )
    if checkpoint.is_exported:
        return model
    if scheme := read_scheme(config):  # its tensors are packed, so their shapes count nothing
        return replace(model, quantization=scheme.method.upper())
    counts = sum(
        (_float_counts(path, _stamp(path)) for path in checkpoint.weight_files), Counter[str]()
    )
    commonest = max(counts, key=counts.__getitem__, default="")
    return replace(model, num_parameters=counts.total(), quantization=commonest)


def gguf_details(parts: Sequence[Path]) -> StoredModel:
    """With no name, size or time yet."""
    details = _gguf_details(tuple(parts), tuple(map(_stamp, parts)))
    if isinstance(details, str):
        raise StokerError(details)
    return details


def _stamp(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@lru_cache(maxsize=1024)
def _float_counts(path: Path, _stamp: object) -> Counter[str]:
    counts = Counter[str]()
    for view in file_views(path).values():
        if view.dtype in FLOATS:
            counts[view.dtype] += math.prod(view.shape)
    return counts


@lru_cache(maxsize=1024)
def _gguf_details(paths: tuple[Path, ...], _stamps: object) -> StoredModel | str:
    """A fault is returned as its message, so that it is remembered too."""
    from gguf import LlamaFileType

    from stoker.checkpoint.gguf.ollama.towers import has_tower
    from stoker.checkpoint.gguf.parts import open_local, translate_parts

    try:
        parts = list(map(open_local, paths))
        model = translate_parts(parts)
        model.views()
    except StokerError as error:
        return str(error)
    metadata, class_name = parts[0].header.metadata, model.config["architectures"][0]
    task: Task = "generate"
    if class_name.endswith("ForSequenceClassification"):
        task = "rerank" if model.config.get("num_labels") == 1 else "classify"
    elif class_name.endswith("Model") or model.settings.get("pooling_type"):
        task = "embed"
    type_names = {each.value: each.name.partition("_")[2] for each in LlamaFileType}
    type_names.setdefault(4, "MXFP4")  # in Ollama's files
    entries = [entry for part in parts for entry in part.header.entries.values()]
    return StoredModel(
        "",
        format="gguf",
        family=metadata.text("general.architecture"),
        num_parameters=sum(math.prod(entry.shape) for entry in entries),
        quantization=type_names.get(metadata.get("general.file_type"), ""),
        task=task,
        context_length=model.config["max_position_embeddings"],
        has_vision=has_tower(parts[0].header),
    )
