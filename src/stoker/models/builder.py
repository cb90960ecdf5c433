"""Describes a Decoder from the config keys and tensor names that most checkpoints share."""

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.checkpoint.tensors import Weight
from stoker.core.backend import CacheSpec
from stoker.core.errors import StokerError
from stoker.models.decoder import Attention, Decoder, GatedMlp, Layer
from stoker.models.ops import Linear, Norm
from stoker.models.rope import read_rope

_MAX_LAYERS = 1024


class DecoderBuilder:
    def __init__(self, config: Config, rope_aliases: dict[str, str] | None = None) -> None:
        self.config = config
        self.num_layers = config.count("num_hidden_layers")
        self.hidden_size = config.count("hidden_size")
        num_heads = config.count("num_attention_heads")
        self.num_kv_heads = config.count("num_key_value_heads", num_heads)
        self.head_size = config.count("head_dim", self.hidden_size // num_heads)
        self.query_size = num_heads * self.head_size
        self.kv_size = self.num_kv_heads * self.head_size
        self.rope = read_rope(config, self.head_size, rope_aliases)
        self._weights: list[Weight] = []
        if self.num_layers > _MAX_LAYERS:
            raise StokerError(f"config.json: more than {_MAX_LAYERS} layers are not supported")
        if num_heads % self.num_kv_heads:
            raise StokerError("config.json: num_key_value_heads must divide num_attention_heads")
        if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise StokerError(f"the activation {activation!r} is not supported")

    def weight(self, name: str, *shape: int) -> Weight:
        self._weights.append(Weight(name, shape))
        return self._weights[-1]

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self.weight(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.weight(f"{name}.bias", outputs) if bias else None)

    def fused_linears(self, name: str, *outputs: int) -> list[Linear]:
        """Projections of the hidden state that the checkpoint stacks in one matrix."""
        stacked = self.weight(f"{name}.weight", sum(outputs), self.hidden_size)
        return [Linear(part) for part in stacked.split(*outputs)]

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.weight(f"{name}.weight", size), self.config.number("rms_norm_eps", 1e-6))

    def windows(self, window: int | None, first_layer: int = 0) -> list[int | None]:
        """Each layer's window: as `layer_types` says, or else from `first_layer` on."""
        if self.config.get("layer_types") is None:
            return [window if layer >= first_layer else None for layer in range(self.num_layers)]
        kinds = self.config.items("layer_types", self.num_layers, (str,))
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise StokerError(f"layers of type {min(unknown)} are not supported")
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def attention(
        self,
        layer: int,
        *,
        qkv: list[Linear] | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        window: int | None = None,
    ) -> Attention:
        name = f"model.layers.{layer}.self_attn"
        query, key, value = qkv or (
            self.linear(f"{name}.{part}_proj", size, self.hidden_size, qkv_bias)
            for part, size in (("q", self.query_size), ("k", self.kv_size), ("v", self.kv_size))
        )
        output = self.linear(f"{name}.o_proj", self.hidden_size, self.query_size, output_bias)
        cache = CacheSpec(self.num_kv_heads, self.head_size, window)
        return Attention(query, key, value, output, cache, self.head_size**-0.5, self.rope)

    def mlp(self, layer: int, bias: bool = False) -> GatedMlp:
        name = f"model.layers.{layer}.mlp"
        width = self.config.count("intermediate_size")
        return GatedMlp(
            self.linear(f"{name}.gate_proj", width, self.hidden_size, bias),
            self.linear(f"{name}.up_proj", width, self.hidden_size, bias),
            self.linear(f"{name}.down_proj", self.hidden_size, width, bias),
        )

    def fused_mlp(self, gate_up_name: str, down_name: str, width: int) -> GatedMlp:
        gate, up = self.fused_linears(gate_up_name, width, width)
        return GatedMlp(gate, up, self.linear(down_name, self.hidden_size, width))

    def decoder(
        self, attention: Callable[[int], Attention], mlp: Callable[[int], GatedMlp]
    ) -> Decoder:
        table_shape = (self.config.count("vocab_size"), self.hidden_size)
        embedding = self.weight("model.embed_tokens.weight", *table_shape)
        layers = [
            Layer(
                self.norm(f"model.layers.{layer}.input_layernorm", self.hidden_size),
                attention(layer),
                self.norm(f"model.layers.{layer}.post_attention_layernorm", self.hidden_size),
                mlp(layer),
            )
            for layer in range(self.num_layers)
        ]
        tied = self.config.flag("tie_word_embeddings")
        return Decoder(
            embedding=embedding,
            layers=layers,
            final_norm=self.norm("model.norm", self.hidden_size),
            head=embedding if tied else self.weight("lm_head.weight", *table_shape),
            weights=self._weights,
            max_len=self.rope.max_len,
            default_len=min(self.rope.short_len or self.rope.max_len, self.rope.max_len),
        )
