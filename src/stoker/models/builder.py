"""Describes a Decoder from the config keys and tensor names that most checkpoints share."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stoker.checkpoint.computed import constant, mapped
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role, Weight
from stoker.models.cache_specs import CacheSpec
from stoker.models.decoder import Attention, Decoder, Layer, Mixer, Mlp
from stoker.models.image_inputs import ImageInputs, takes_images
from stoker.models.ops import GELU_TANH, SILU, Experts, GatedMlp, Linear, Norm, SigmoidChoice
from stoker.models.rope import Rope, interleaved_axes, read_rope
from stoker.models.weights_mapper import (
    EMBEDDING,
    HEAD,
    Renames,
    Unstack,
    WeightsMapper,
    consecutive_parts,
)
from stoker.protocol.errors import StokerError

_MAX_LAYERS = 1024
_MAX_EXPERTS = 1024
_GATINGS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}
# A model saved with a head, or beside a vision model, has a prefix that the bare one lacks.
_PREFIXES = (
    (r"^(model\.)?text_model\.", ""),
    (r"^(model\.)?(language_model\.)+(model\.)?", ""),
    (r"^(?=(embed_tokens|layers\.|norm\.))", "model."),
)

GATE_IS_ROUTER = (r"\.mlp\.gate\.", ".mlp.router.")  # a rename that most families with experts need
NUMBERED_PROJECTIONS = (
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)
FULL, SLIDING = "full_attention", "sliding_attention"


class DecoderBuilder:
    def __init__(
        self,
        config: Config,
        rope_aliases: dict[str, str] | None = None,
        norms_add_one: bool = False,  # the checkpoint stores each norm's weight less one
        renames: Renames = (),  # from the checkpoint's tensor names to those used here
        unstack: Unstack = consecutive_parts,
    ) -> None:
        self.config = config
        self.num_layers = config.count("num_hidden_layers")
        self.hidden_size = config.count("hidden_size")
        self.num_heads = config.count("num_attention_heads")
        self.num_kv_heads = config.count("num_key_value_heads", self.num_heads)
        self.head_size = config.count("head_dim", self.hidden_size // self.num_heads)
        self.query_size = self.num_heads * self.head_size
        self.kv_size = self.num_kv_heads * self.head_size
        self.rope = read_rope(config, self.head_size, rope_aliases)
        self._ropes = {self.head_size: self.rope}  # shared, so that a step rotates by each once
        self.eps = config.number("rms_norm_eps", 1e-6)
        self._norms_add_one = norms_add_one
        self.mapper = WeightsMapper((*_PREFIXES, *renames), unstack)
        self.weights: list[Weight] = []
        if self.num_layers > _MAX_LAYERS:
            raise StokerError(f"config.json: more than {_MAX_LAYERS} layers are not supported")
        if self.num_heads % self.num_kv_heads:
            raise StokerError("config.json: num_key_value_heads must divide num_attention_heads")
        activation = str(config.get("hidden_activation", config.get("hidden_act", "silu")))
        if activation not in _GATINGS:
            raise StokerError(f"the activation {activation!r} is not supported")
        self.gating = _GATINGS[activation]

    def variant(self, config: Config) -> "DecoderBuilder":
        """For the layers of the same model that have other settings."""
        other = DecoderBuilder(config, norms_add_one=self._norms_add_one)
        other.weights = self.weights
        return other

    def rope_over_images(self, sections: list[int]) -> None:
        """Before any layer is described. `sections` is the default `mrope_section`."""
        if takes_images(self.config):
            self.rope = interleaved_axes(self.rope, self.config, sections)

    def rope_of(self, head_size: int) -> Rope:
        """The same rotation of a head's first elements, for heads of another size."""
        return self._ropes.setdefault(head_size, replace(self.rope, head_size=head_size))

    def weight(self, name: str, *shape: int, role: Role = Role.OTHER) -> Weight:
        self.weights.append(Weight(name, shape, role=role))
        return self.weights[-1]

    def linear(
        self,
        layer: int,
        name: str,
        role: Role,
        outputs: int,
        inputs: int | None = None,
        bias: bool = False,
        is_expert: bool = False,
    ) -> Linear:
        """`name` is within the layer. `inputs` is the hidden size by default."""
        name, shape = f"model.layers.{layer}.{name}", (outputs, inputs or self.hidden_size)
        matrix = Weight(f"{name}.weight", shape, role=role, layer=layer, is_expert=is_expert)
        self.weights.append(matrix)
        return Linear(matrix, self.weight(f"{name}.bias", outputs) if bias else None)

    def fused_linears(self, layer: int, name: str, role: Role, *outputs: int) -> list[Linear]:
        """Projections of the hidden state that the checkpoint stacks in one matrix."""
        stacked = self.linear(layer, name, role, sum(outputs)).weight
        return [Linear(part) for part in stacked.split(*outputs)]

    def norm(self, name: str, size: int | None = None) -> Norm:
        weight = self.weight(f"{name}.weight", size or self.hidden_size)
        if self._norms_add_one:
            weight = mapped(weight, "plus one", lambda values: values + 1)
        return Norm(weight, self.eps)

    def layer_types(self, default: Callable[[int], str], other: str = SLIDING) -> list[str]:
        """Each is `FULL` or `other`: as the config says, or else as `default` does."""
        if self.config.get("layer_types") is None:
            return [default(layer) for layer in range(self.num_layers)]
        kinds = self.config.items("layer_types", self.num_layers, (str,))
        if unknown := set(kinds) - {FULL, other}:
            raise StokerError(f"layers of type {min(unknown)} are not supported")
        return kinds

    def windows(self, window: int | None, first_layer: int = 0) -> list[int | None]:
        """Each layer's window: as `layer_types` says, or else from `first_layer` on."""
        kinds = self.layer_types(lambda layer: SLIDING if layer >= first_layer else FULL)
        return [window if kind == SLIDING else None for kind in kinds]

    def projection(self, layer: int, part: str, bias: bool = False) -> Linear:
        """`part` is q, k or v."""
        size = self.query_size if part == "q" else self.kv_size
        return self.linear(layer, f"self_attn.{part}_proj", Role.QKV, size, bias=bias)

    def attention(
        self,
        layer: int,
        *,
        qkv: Sequence[Linear] | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        window: int | None = None,
        head_norms: bool = False,
        looks_ahead: bool = False,
    ) -> Attention:
        name = f"model.layers.{layer}.self_attn"
        projections = tuple(qkv or (self.projection(layer, part, qkv_bias) for part in "qkv"))
        output = self.linear(
            layer, "self_attn.o_proj", Role.OUTPUT, self.hidden_size, self.query_size, output_bias
        )
        cache = CacheSpec(self.num_kv_heads, self.head_size, window, looks_ahead=looks_ahead)
        attention = Attention(projections, output, cache, self.head_size**-0.5, self.rope)
        if head_norms:
            attention = replace(attention, query_norm=self.norm(f"{name}.q_norm", self.head_size))
        if head_norms and len(projections) > 1:
            attention = replace(attention, key_norm=self.norm(f"{name}.k_norm", self.head_size))
        return attention

    def mlp(self, layer: int, bias: bool = False) -> GatedMlp:
        return self.named_mlp(layer, "mlp", self.config.count("intermediate_size"), bias)

    def named_mlp(
        self, layer: int, name: str, width: int, bias: bool = False, is_expert: bool = False
    ) -> GatedMlp:
        size = self.hidden_size
        return GatedMlp(
            self.linear(layer, f"{name}.gate_proj", Role.GATE_UP, width, size, bias, is_expert),
            self.linear(layer, f"{name}.up_proj", Role.GATE_UP, width, size, bias, is_expert),
            self.linear(layer, f"{name}.down_proj", Role.DOWN, size, width, bias, is_expert),
            self.gating,
        )

    def fused_mlp(self, layer: int, gate_up_name: str, down_name: str, width: int) -> GatedMlp:
        gate, up = self.fused_linears(layer, gate_up_name, Role.GATE_UP, width, width)
        down = self.linear(layer, down_name, Role.DOWN, self.hidden_size, width)
        return GatedMlp(gate, up, down, self.gating)

    def experts(self, layer: int, width_key: str, bias: bool = False) -> Experts:
        """The family's `renames` must lead to `mlp.experts.N` and `mlp.router`."""
        config = self.config
        keys = "n_routed_experts", "num_local_experts"
        count = config.count(next(filter(config.get, keys), "num_experts"))
        top_k = config.count(
            "top_k_experts" if config.get("top_k_experts") else "num_experts_per_tok"
        )
        if not top_k <= count <= _MAX_EXPERTS:
            raise StokerError(
                f"config.json: choosing {top_k} of {count} experts is not supported; "
                f"there may be at most {_MAX_EXPERTS}"
            )
        width = config.count(width_key)
        mlps = (
            self.named_mlp(layer, f"mlp.experts.{n}", width, bias, is_expert=True)
            for n in range(count)
        )
        router = self.linear(layer, "mlp.router", Role.OTHER, count, bias=bias)
        return Experts(router, tuple(mlps), top_k)

    def sigmoid_experts(self, layer: int, bias_name: str | None, eps: float) -> Experts:
        """`bias_name` is within the layer."""
        config, experts = self.config, self.experts(layer, "moe_intermediate_size")
        count, groups, top = (
            len(experts.mlps),
            *(config.count(k, 1) for k in ("n_group", "topk_group")),
        )
        size = count // groups
        if (
            count % groups
            or top > groups
            or top * size < experts.top_k
            or (groups > 1 and size < 2)
        ):
            raise StokerError(
                f"config.json: cannot choose {experts.top_k} of {count} experts from {top} of "
                f"{groups} groups"
            )
        name = f"model.layers.{layer}.{bias_name}"
        bias = self.weight(name, count) if bias_name else constant(count, 0)
        return replace(
            experts,
            normalizes=config.flag("norm_topk_prob", True),
            scales=constant(count, config.number("routed_scaling_factor", 1)),
            choice=SigmoidChoice(bias, eps, groups, top),
        )

    def layer(self, layer: int, mixer: Mixer, mlp: Mlp) -> Layer:
        name = f"model.layers.{layer}"
        mlp_norm = self.norm(f"{name}.post_attention_layernorm")
        return Layer(self.norm(f"{name}.input_layernorm"), mixer, mlp_norm, mlp)

    def decoder(self, attention: Callable[[int], Mixer], mlp: Callable[[int], Mlp]) -> Decoder:
        return self.stack(lambda layer: self.layer(layer, attention(layer), mlp(layer)))

    def stack(self, layer: Callable[[int], Layer], final_norm: Norm | None = None) -> Decoder:
        table_shape = (self.config.count("vocab_size"), self.hidden_size)
        embedding = self.weight(EMBEDDING, *table_shape, role=Role.EMBEDDING)
        tied = self.config.flag("tie_word_embeddings")
        images = ImageInputs(self.hidden_size, has_axes=self.rope.axes is not None)
        return Decoder(
            embedding=embedding,
            layers=[layer(number) for number in range(self.num_layers)],
            final_norm=final_norm or self.norm("model.norm"),
            head=embedding if tied else self.weight(HEAD, *table_shape, role=Role.EMBEDDING),
            weights=self.weights,
            weights_mapper=replace(self.mapper, ties_head=tied),
            images=images if takes_images(self.config) else None,
            max_len=self.rope.max_len,
            default_len=min(self.rope.short_len or self.rope.max_len, self.rope.max_len),
        )
