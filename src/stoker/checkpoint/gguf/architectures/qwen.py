"""Qwen2 and Qwen3."""

import numpy as np

from stoker.checkpoint.gguf.layouts import require
from stoker.checkpoint.gguf.rope import rope_parameters
from stoker.checkpoint.gguf.translation import HEAD_NORM_NAMES, Translation
from stoker.checkpoint.views import Index, View
from stoker.protocol.arrays import Floats


def qwen2(model: Translation) -> None:
    model.decoder("qwen2", "Qwen2")
    _attention(model)


def qwen3(model: Translation) -> None:
    model.decoder("qwen3", "Qwen3")
    _attention(model)
    model.names |= HEAD_NORM_NAMES
    if model.has("cls.output"):
        _reranker(model)


def _reranker(model: Translation) -> None:
    """The converter keeps the LM head's rows for "yes" and "no". The score is their difference."""

    def difference(view: View) -> View:
        require(len(view.shape) == 2 and view.shape[0] == 2)

        def read(index: Index) -> Floats:
            rows = view.read_all().astype(np.float32)
            return (rows[:1] - rows[1:])[index]

        return View("F32", (1, view.shape[1]), read)

    model.change("cls.output", difference)
    model.names["cls.output"] = "score"
    model.config |= {
        "architectures": ["Qwen3ForSequenceClassification"],
        "num_labels": 1,
        "is_original_qwen3_reranker": True,
    }


def qwen3_moe(model: Translation) -> None:
    model.decoder("qwen3_moe", "Qwen3Moe")
    _attention(model)
    experts(model)
    model.names |= HEAD_NORM_NAMES


def _attention(model: Translation) -> None:
    model.attention()
    model.config["rope_parameters"] = rope_parameters(model)


def experts(model: Translation) -> None:
    model.experts("num_experts", "moe_intermediate_size")
    is_sparse = model.layers_with("ffn_gate_inp")
    model.config |= {
        "norm_topk_prob": model.settings.flag("expert_weights_norm", True),
        "mlp_only_layers": [layer for layer, each in enumerate(is_sparse) if not each],
    }
