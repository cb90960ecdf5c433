"""Atheris's targets for GGUF, which parser_targets.py runs.

Changing bytes mostly tests the container. Changing whole values gets past it, into the rest.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.architectures import ARCHITECTURES, translate
from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.gguf.parts import open_local, translate_parts
from stoker.checkpoint.gguf.small_files import small_files
from stoker.checkpoint.views import View
from stoker.models import describe_decoder
from stoker.text.tokenizer import Tokenizer

sys.path.append(str(Path(__file__).parents[1]))

from support.gguf_files import write_gguf

SCRATCH = tempfile.TemporaryDirectory()
TOKENIZERS = ["gpt2", "llama", "gemma4", "bert", "t5"]
VOCABULARY = {
    "pre": "qwen2",
    "tokens": ["[UNK]", "[CLS]", "[SEP]", "a", "b", "ab", "▁c", "[PAD7]"],
    "token_type": [2, 3, 3, 1, 1, 1, 4, 5],
    "scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0, -4.0, -5.0],
    "merges": ["a b"],
    "unknown_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "add_bos_token": True,
}
SETTINGS = {
    "block_count": 1,
    "context_length": 64,
    "embedding_length": 4,
    "feed_forward_length": 4,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.sliding_window": 8,
    "rope.dimension_count": 2,
    "expert_used_count": 1,
    "expert_gating_func": 2,
    "leading_dense_block_count": 0,
    "shortconv.l_cache": 2,
    **{f"ssm.{key}": 2 for key in ("conv_kernel", "state_size", "time_step_rank", "inner_size")},
    "ssm.group_count": 1,
    **{f"attention.{key}_length_mla": 4 for key in ("key", "value")},
    **{f"attention.indexer.{key}": 2 for key in ("head_count", "key_length", "top_k")},
    **{f"attention.{key}": 2 for key in ("key_length_swa", "kv_lora_rank", "compress_ratios")},
    **{f"hyper_connection.{key}": 2 for key in ("count", "low_rank")},
}
OTHER_SETTINGS = [
    *("expert_count", "nextn_predict_layers", "pooling_type", "attention.key_length"),
    *("attention.sliding_window_pattern", "attention.rope_pattern", "attention.shared_kv_layers"),
    *("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_log_multiplier", "ple.layers"),
    *("expert_group_count", "final_logit_softcapping", "embedding_length_per_layer_input"),
]
OTHER_KEYS = [
    *("general.sampling.temp", "general.sampling.top_k", "tokenizer.chat_template.x"),
    *(f"tokenizer.ggml.{key}" for key in ("precompiled_charsmap", "suppress_tokens")),
    *(f"tokenizer.ggml.{key}" for key in ("metaspace.prepend_scheme", "add_eos_token")),
]
SHAPES = {
    "token_embd.weight": (8, 4),
    "blk.0.attn_output.weight": (4, 4),
    "blk.0.ffn_down.weight": (4, 4),
}
EXPERTS = {"blk.0.ffn_down_exps.weight": (2, 4, 2), "blk.0.ffn_gate_up_exps.weight": (2, 4, 4)}
QKV = {"blk.0.attn_qkv.weight": (12, 4)}
DELTA_NET = {"blk.0.attn_qkv_gate.weight": (8, 4), "blk.0.ssm_out.weight": (4, 2)}
OWN_SHAPES = {
    "bert": QKV | {"position_embd.weight": (8, 4), "token_types.weight": (4,)},
    "deepseek2": EXPERTS | {"blk.0.attn_k_b.weight": (2, 2, 2), "blk.0.attn_v_b.weight": (2, 4, 2)},
    "gemma4": {"rope_freqs.weight": (1,)},
    "llama": QKV | {"rope_freqs.weight": (1,)},
    **dict.fromkeys(("glm4moe", "gpt-oss", "qwen3moe", "qwen3vlmoe"), EXPERTS | QKV),
    **dict.fromkeys(("qwen35", "qwen3next", "qwen4exp"), DELTA_NET),
}
OTHER_TENSORS = [
    *("cls.output.weight", "cls.weight", "rope_factors_long.weight", "rope_factors_short.weight"),
    *(f"blk.0.{stem}" for stem in ("ssm_a", "ssm_d", "ssm_dt.bias", "attn_qkv.bias")),
    *(f"blk.0.ssm_{stem}.weight" for stem in ("in", "conv1d", "norm", "beta_alpha")),
    *(f"blk.0.ffn_{stem}_shexp.weight" for stem in ("gate_inp", "gate", "up", "down")),
    *(f"blk.0.{stem}.weight" for stem in ("ffn_gate_inp", "shortconv.conv", "attn_q", "attn_norm")),
    *EXPERTS,
]
VALUES = [
    *(None, 0, 1, 2, 3, -1, 1000, 2**20, 2**40, 0.5, 1e30, float("nan"), True, False),
    *("", "yarn", "linear", "first", [], [0], [1], [2**63], [True], [0.5], ["a"], [4, *[0] * 7]),
]


def contents(architecture, tokenizer):
    shapes = SHAPES | OWN_SHAPES.get(architecture, {})
    if architecture in ("qwen3next", "qwen4exp"):
        shapes |= EXPERTS | {
            f"blk.0.ffn_{stem}.weight": (2, 4) for stem in ("gate_inp", "down_shexp")
        }
    settings = SETTINGS | {"expert_count": 2 * (shapes.keys() >= EXPERTS.keys())}
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": tokenizer}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in VOCABULARY.items()}, shapes


def use(model):
    for view in model.views().values():
        assert view.read_all().shape == view.shape
        assert view.read((slice(view.shape[0] - 1, view.shape[0]),)).shape[1:] == view.shape[1:]
    files = small_files(model)
    Tokenizer(files["tokenizer.json"], {}, {}, "it")
    if model.architecture != "bert":
        describe_decoder(Config(json.loads(files["config.json"])))


def gguf_files(data):
    (path := Path(SCRATCH.name, "fuzzed.gguf")).write_bytes(data)
    use(translate_parts([open_local(path)]))


def file_seeds():
    for tokenizer, name in zip(
        TOKENIZERS, ["llama", "qwen3moe", "qwen35", "bert", "bert"], strict=True
    ):
        metadata, shapes = contents(name, tokenizer)
        tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        yield write_gguf(Path(SCRATCH.name, "seed.gguf"), metadata, tensors).read_bytes()


def gguf_settings(data):
    provider = atheris.FuzzedDataProvider(data)

    def pick(choices):
        return list(choices)[provider.ConsumeUInt(1) % len(choices)]

    architecture = pick(ARCHITECTURES)
    metadata, shapes = contents(architecture, pick(TOKENIZERS))
    keys = [*metadata, *OTHER_KEYS, *(f"{architecture}.{key}" for key in OTHER_SETTINGS)]
    while provider.remaining_bytes():
        if pick([True, False]):
            metadata[pick(keys)] = pick(VALUES)
        else:
            shape = tuple(pick(range(1, 13)) for _ in range(pick(range(5))))
            shapes[pick([*shapes, *OTHER_TENSORS])] = shape
    values = {
        key: Array(len(value), value.copy) if isinstance(value, list) else value
        for key, value in metadata.items()
        if value is not None
    }
    stored = {
        name: View("F32", shape, lambda index, shape=shape: np.ones(shape, np.float32)[index])
        for name, shape in shapes.items()
        if shape
    }
    use(translate(Metadata(values, "it"), stored, "it"))


def setting_seeds():
    return [bytes([at, at]) for at in range(len(ARCHITECTURES))]
