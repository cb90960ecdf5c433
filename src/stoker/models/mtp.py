"""A multi-token prediction (MTP) head: one more layer, which drafts for its own model."""

from dataclasses import dataclass
from typing import cast

from stoker.models.decoder import Decoder
from stoker.models.ops import HiddenStateOps, Linear, Norm, Ops, Value


@dataclass(frozen=True, kw_only=True)
class MtpHead(Decoder):
    """From a token and the hidden state that predicted it, to the next token and a hidden state.

    Its embedding and its LM head are the model's.
    """

    token_norm: Norm
    token_projection: Linear
    hidden_norm: Norm
    hidden_projection: Linear

    def __call__(self, ops: Ops[Value]) -> Value:
        assert self.head is not None
        states = cast(HiddenStateOps[Value], ops)
        token = ops.rms_norm(ops.embed(self.embedding, self.embedding_scale), self.token_norm)
        hidden = ops.rms_norm(states.input_hidden(self.embedding.shape[1]), self.hidden_norm)
        x = ops.add(
            ops.linear(token, self.token_projection), ops.linear(hidden, self.hidden_projection), 1
        )
        x = ops.rms_norm(self.run_layers(ops, x, keeps_all_rows=False), self.final_norm)
        states.output_hidden(x)
        return ops.logits(x, self.head, self.logit_scale, self.logit_cap)
