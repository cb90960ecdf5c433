"""EmbeddingGemma: Gemma 3's layers, with attention that looks both ways."""

from dataclasses import dataclass, replace

from stoker.checkpoint.config import Config
from stoker.models.decoder import Attention, Decoder
from stoker.models.encoder import Encoder
from stoker.models.gemma3 import gemma3
from stoker.models.ops import FullAttention, Ops, Value
from stoker.models.weights_mapper import HEAD


@dataclass(frozen=True)
class _Bidirectional(Attention):
    def attend(self, ops: Ops[Value], q: Value, k: Value, v: Value) -> Value:
        radius = self.cache.window and self.cache.window // 2
        return ops.full_attention(q, k, v, FullAttention(self.cache.head_size, self.scale, radius))


@dataclass(frozen=True, kw_only=True)
class EmbeddingGemma(Encoder):
    body: Decoder

    def __call__(self, ops: Ops[Value]) -> Value:
        return self.body(ops)


def embedding_gemma(config: Config) -> Encoder:
    causal = gemma3(config.with_values(use_bidirectional_attention=False))
    layers = [replace(each, mixer=_Bidirectional(**vars(each.mixer))) for each in causal.layers]
    return EmbeddingGemma(
        body=replace(causal, layers=layers, head=None),
        weights=[each for each in causal.weights if each.name != HEAD],
        weights_mapper=causal.weights_mapper,
        embedding=causal.embedding,
        layers=layers,
        max_len=causal.max_len,
        default_len=causal.default_len,
        overflows_float16=True,
    )
