"""One choice of one request, as the engine tracks it."""

from dataclasses import dataclass, field

from stoker.core.backend import Kind
from stoker.core.block_hash import chain_hash, root_hash
from stoker.core.guide import Guide
from stoker.core.kv_events import pack_tokens
from stoker.core.logits import Score
from stoker.core.sampling import SamplingParams
from stoker.engine.cache_changes import Content
from stoker.engine.speculation import Lookup


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]  # the prompt, then what was generated
    params: SamplingParams
    max_tokens: int
    stop_token_ids: frozenset[int]  # every token that ends it, EOS included
    noise_seed: int  # 64 bits
    cache_salt: str | None = None
    prompt_scores: list[Score] | None = None  # filled during prefill, if not None
    guide: Guide | None = None
    bad_words: tuple[list[int], ...] = ()  # runs of tokens that the output must not complete

    num_prompt_tokens: int = field(init=False)
    num_computed: int = 0  # tokens whose keys and values are in the cache
    num_cached_tokens: int | None = None  # of the prompt, when it was first admitted
    block_ids: list[int] = field(default_factory=list)
    window_block_ids: list[int] = field(default_factory=list)  # from first_window_block on
    first_window_block: int = 0
    state_id: int = 0
    checkpointed_at: int = 0  # the position of its state's latest copy
    stops: list[int] = field(default_factory=list)  # lengths in blocks, ascending: see cache.py
    admitted_at: float | None = None  # time.monotonic, at first admission
    lookup: Lookup = field(default_factory=Lookup)
    _block_hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_pending(self) -> int:
        """Tokens to compute before the next can be sampled; 1 while decoding."""
        return len(self.token_ids) - self.num_computed

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. The cache cannot stand in for it."""
        if self.prompt_scores is not None and len(self.prompt_scores) < self.num_prompt_tokens - 1:
            return len(self.prompt_scores)
        return len(self.token_ids) - 1

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Of a full block."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * block_size
            parent = hashes[-1] if hashes else root_hash(self.cache_salt)
            hashes.append(chain_hash(parent, self.token_ids[start : start + block_size]))
        return hashes[index]

    def block_content(self, index: int, block_size: int, kind: Kind) -> Content:
        return Content(
            self.block_hash(index, block_size),
            self.block_hash(index - 1, block_size) if index else None,
            pack_tokens(self.token_ids[index * block_size : (index + 1) * block_size]),
            self.cache_salt,
            kind,
        )
