"""From a GGUF model's metadata and tensors to the config and the tensors of Hugging Face's."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.gguf.layouts import (
    MisfitError,
    joined_rows,
    require,
    split_rows,
    with_rope_halves,
)
from stoker.checkpoint.gguf.vocabulary import Vocabulary
from stoker.checkpoint.views import View, Views
from stoker.protocol.errors import StokerError

FULL, SLIDING = "full_attention", "sliding_attention"

_MAX_LAYERS = _MAX_EXPERTS = 1024
_MAX_SIZE = 2**20  # of a hidden state or a head
# A layer's number, a stem such as attn_q, and a suffix.
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)

# Hugging Face's name for each stem, within the layer if it is in one. A stack of experts has {}.
_DECODER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
HEAD_NORM_NAMES = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_EXPERT_NAMES = {"ffn_gate_inp": "mlp.router"} | {
    f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")
}


def shared_expert_names(name: str) -> dict[str, str]:
    return {f"ffn_{part}_shexp": f"{name}.{part}_proj" for part in ("gate", "up", "down")}


class Translation:
    """An architecture's function fills in `config` and `names`, and changes the stored tensors."""

    def __init__(self, metadata: Metadata, stored: Views, origin: str) -> None:
        self.metadata = metadata
        self.architecture = metadata.text("general.architecture")
        self.settings = metadata.under(self.architecture)
        self.stored = dict(stored)  # under the file's names
        self.origin = origin
        self.config: dict[str, Any] = {}
        # By stem, or by stem and suffix. A name that starts with / is not within its layer.
        self.names: dict[str, str] = {}
        self.layer_prefix = "model.layers"

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.metadata, self.origin)

    def error(self, what: str) -> StokerError:
        return StokerError(f"{self.origin}: {what}")

    def size(self, key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
        """A count that something is sized by, which is therefore bounded."""
        if (value := self.settings.count(key, default)) > limit:
            raise self.error(f"{key} is {value}, but at most {limit} is supported")
        return value

    @property
    def num_blocks(self) -> int:
        """Includes the layers of an MTP head."""
        return self.size("block_count", limit=_MAX_LAYERS)

    @property
    def num_layers(self) -> int:
        if (count := self.num_blocks - self.settings.natural("nextn_predict_layers", 0)) < 1:
            raise self.error("nextn_predict_layers leaves no layers")
        return count

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count that the file gives once, or for each layer."""
        if isinstance(self.settings.get(key), Array):
            return self.settings.array(key, int, self.num_blocks)[: self.num_layers]
        return [self.settings.natural(key, default)] * self.num_layers

    def uniform(self, key: str, default: int | None = None) -> int:
        """A count that is the same in all layers, but for those where it is 0."""
        counts = set(self.per_layer(key, default)) - {0}
        if len(counts) != 1 or not 0 < min(counts) <= _MAX_SIZE:
            raise self.error(f"{key} must be one positive number, not {sorted(counts) or 0}")
        return counts.pop()

    def sliding_layers(self, period: int) -> list[str]:
        """`layer_types`. Unless the file says otherwise, each `period`th has full attention."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.settings.get(key), Array):
            slides = self.settings.array(key, bool, self.num_layers)
        else:
            period = self.settings.count(key, period)
            slides = [(layer + 1) % period != 0 for layer in range(self.num_layers)]
        return [SLIDING if each else FULL for each in slides]

    def find(self, stem: str, suffix: str | None = None) -> list[str]:
        """The names of the tensors with that stem, in any layer."""
        parts = ((name, *_parse(name)[1:]) for name in self.stored if stem in name)
        return [name for name, own, end in parts if own == stem and suffix in (None, end)]

    def has(self, stem: str, suffix: str | None = None) -> bool:
        return bool(self.find(stem, suffix))

    def layers_with(self, stem: str) -> list[bool]:
        found = {_parse(name)[0] for name in self.find(stem)}
        return [layer in found for layer in range(self.num_layers)]

    def shape(self, stem: str, num_axes: int = 2) -> tuple[int, ...]:
        """Of the first weight with that stem."""
        if not (names := self.find(stem, ".weight")):
            raise StokerError(f"{self.origin} lacks the tensor {stem}.weight")
        with self._fitting(names[0]):
            require(len(self.stored[names[0]].shape) == num_axes)
        return self.stored[names[0]].shape

    def change(
        self, stem: str, function: Callable[[View], View], suffix: str | None = None
    ) -> None:
        for name in self.find(stem, suffix):
            with self._fitting(name):
                self.stored[name] = function(self.stored[name])

    def split(self, stem: str, sizes: Mapping[str, int], axis: int = 0) -> None:
        """Parts a fused tensor. `sizes` is by the stems of the parts."""
        for name in self.find(stem):
            with self._fitting(name):
                parts = split_rows(self.stored[name], list(sizes.values()), axis)
            del self.stored[name]
            self.stored |= zip((name.replace(stem, part) for part in sizes), parts, strict=True)

    def join(self, stem: str, *parts: str, how: Callable[[list[View]], View] = joined_rows) -> None:
        for first in self.find(parts[0]):
            names = [first.replace(parts[0], part) for part in parts]
            if missing := [name for name in names if name not in self.stored]:
                raise StokerError(f"{self.origin} lacks the tensor {missing[0]}")
            with self._fitting(first):
                joined = how([self.stored[name] for name in names])
            for name in names:
                del self.stored[name]
            self.stored[first.replace(parts[0], stem)] = joined

    def drop_mtp_head(self) -> None:
        """For a family whose head Stoker does not draft with. It has no part in the answers."""
        count = self.num_layers
        self.stored = {k: view for k, view in self.stored.items() if (_parse(k)[0] or 0) < count}

    def decoder(self, model_type: str, class_name: str) -> None:
        """The settings and the names that most decoders share."""
        settings = self.settings
        if not settings.flag("attention.causal", True):
            raise self.error("decoders with bidirectional attention are not supported")
        vocab_size, _ = self.shape("token_embd")
        num_heads = self.uniform("attention.head_count")
        if not (num_kv_heads := max(self.per_layer("attention.head_count_kv", num_heads))):
            raise self.error(
                "attention.head_count_kv is 0 in every layer; llama.cpp's converter writes that "
                "for a Granite 4 whose layer_types say full_attention in place of attention"
            )
        key = "attention.key_length"
        self.config |= {
            "model_type": model_type,
            "architectures": [f"{class_name}ForCausalLM"],
            "vocab_size": vocab_size,
            "hidden_size": self.size("embedding_length"),
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": num_heads,
            "num_key_value_heads": num_kv_heads,
            "head_dim": self.size(key, self.shape("attn_output")[1] // num_heads),
            "max_position_embeddings": settings.count("context_length"),
            "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": not self.has("output"),
        }
        # Not feed_forward_length, which for Granite 4 is that of the experts that it may lack.
        if widths := [self.stored[name].shape[-1] for name in self.find("ffn_down", ".weight")]:
            self.config["intermediate_size"] = min(widths)
        self.names |= _DECODER_NAMES

    def attention(self, query_parts: int = 1) -> None:
        """Parts the projections, if they were converted with --fuse-qkv."""
        size = self.config["head_dim"]
        query = self.config["num_attention_heads"] * size * query_parts
        other = self.config["num_key_value_heads"] * size
        self.split("attn_qkv", {"attn_q": query, "attn_k": other, "attn_v": other})
        self.config["attention_bias"] = self.has("attn_q", ".bias")

    def unpermute_rope(self) -> None:
        for stem in "attn_q", "attn_k":
            self.change(stem, lambda view: with_rope_halves(view, self.config["head_dim"]))

    def experts(self, count_key: str, width_key: str, top_key: str = "num_experts_per_tok") -> None:
        *_, width = self.shape("ffn_down_exps", 3)
        self.split("ffn_gate_up_exps", {"ffn_gate_exps": width, "ffn_up_exps": width}, axis=1)
        self.config |= {
            count_key: self.size("expert_count", limit=_MAX_EXPERTS),
            top_key: self.uniform("expert_used_count"),
            width_key: width,
        }
        self.names |= _EXPERT_NAMES

    def views(self) -> Views:
        """Under Hugging Face's names. A tensor that has none would change the answers."""
        views: Views = {}
        for name, view in self.stored.items():
            layer, stem, suffix = _parse(name)
            own = self.names.get(stem + suffix)
            if own is None and stem in self.names:
                own = self.names[stem] + suffix
            if own is None or (layer or 0) >= self.num_blocks:
                raise self.error(
                    f"the tensor {name} is not supported in a {self.architecture} model"
                )
            if layer is not None:
                own = own[1:] if own.startswith("/") else f"{self.layer_prefix}.{layer}.{own}"
            if "{}" not in own:
                views[own] = view
                continue
            with self._fitting(name):
                require(len(view.shape) > 1 and view.shape[0] == self.size("expert_count"))
            views |= {own.format(expert): view.member(expert) for expert in range(view.shape[0])}
        return views

    @contextmanager
    def _fitting(self, name: str) -> Iterator[None]:
        try:
            yield
        except MisfitError:
            shape = list(self.stored[name].shape)
            raise self.error(f"{name} has shape {shape}, which does not fit the metadata") from None


def _parse(name: str) -> tuple[int | None, str, str]:
    match = _NAME.fullmatch(name)
    assert match is not None
    return None if match[1] is None else int(match[1]), match[2], match[3]
