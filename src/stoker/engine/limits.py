"""The sizes and settings that the scheduler and the KV cache manager work within."""

from dataclasses import dataclass

from stoker.backends.base import PerGroup


@dataclass(frozen=True)
class SchedulerLimits:
    block_size: int
    num_blocks: PerGroup  # with windows, `window_span + 2` or as many as full; with state, 2
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprob_tokens: int = 1  # prompt tokens whose logits one step may ask for
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True  # else a prompt runs whole, as an encoder's must
    window: int = 0  # the model's longest sliding window, if it has any
    checkpoint_interval: int = 256  # tokens between copies of a recurrent state
    is_priority_strict: bool = False  # a lower priority waits, and is preempted, without limit
    max_draft_tokens: int = 12
    max_drafting_seqs: int | None = None  # a step with more has no drafts
    turn_tokens: int = 256  # generated, after which a sequence may have to make way for a short one
    max_loras: int = 0  # adapters in one step
    adapter_turn_steps: int = 32  # after which an adapter gives its slot to one that waits

    @property
    def window_span(self) -> int:
        """The blocks before a block's first token that its window reaches."""
        return self.blocks_for(max(self.window - 1, 1)) if self.window else 0

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
