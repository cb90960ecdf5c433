"""One choice of a request, or one input of a pooling request, as the engine tracks it."""

from dataclasses import dataclass, field
from typing import Protocol

from stoker.backends.logits import RowLogprobs
from stoker.engine.adapters import Adapter
from stoker.engine.images import PromptImages, Tile, TileKey
from stoker.engine.kv_cache.changes import BlockContent
from stoker.engine.tokens import SharedPrompt, TokenCounts, TokenIds
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.block_hash import chain_hash, root_hash
from stoker.protocol.kv_events.events import CacheGroup, pack_tokens
from stoker.protocol.sampling_params import SamplingParams

_DEFAULT_PARAMS = SamplingParams()  # made once, since making them checks every field


class GrammarMatcher(Protocol):
    """Holds one sequence to a grammar. It never raises: after a failure, it allows nothing."""

    def is_ready(self) -> bool:
        """Starts on the next bitmask. If that is still being computed, ask again in a later step,
        and call nothing else meanwhile.
        """

    def allowed_prefix(self, draft: list[int]) -> list[int]: ...

    def masks(self, draft: list[int]) -> list[Ints]:
        """Bitmasks of the tokens that may come next, and after each drafted token."""

    def advance(self, token: int) -> bool:
        """Returns whether the answer is now complete, with no way to go on."""

    @property
    def failure(self) -> str | None: ...


@dataclass(eq=False, slots=True)
class PoolingState:
    """Makes a sequence end with its prompt, and give hidden states in place of tokens."""

    positions: range  # of the tokens whose hidden states are wanted
    segment_ids: Ints | None = None
    hidden_states: list[Floats] = field(default_factory=list)  # [tokens, hidden] for each chunk


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request. Groups, not sequences, take turns in the scheduler."""

    size: int = 1
    priority: int = 0  # lower is sooner
    # logit_bias as arrays, by whether min_tokens still rules out the stop tokens
    biases: dict[bool, tuple[Ints, Floats]] = field(default_factory=dict)

    # The rest is the scheduler's.
    arrival: int = 0  # its place in the order of arrival, from 1
    # Prompt tokens of its first sequence, on arrival.
    num_cached: int = 0
    num_uncached: int = 0
    is_short: bool = False  # one choice, with little to compute before its first token
    num_running: int = 0
    times_passed: int = 0  # by later arrivals, while it was the oldest


@dataclass(eq=False, slots=True)
class Sequence:
    prompt: SharedPrompt
    params: SamplingParams = field(default_factory=lambda: _DEFAULT_PARAMS)
    max_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # every token that ends it, EOS included
    sampling_seed: int = 0  # 64 bits
    prompt_logprobs: list[RowLogprobs] | None = None  # a list fills in prefill; choices share it
    grammar: GrammarMatcher | None = None
    bad_words: tuple[list[int], ...] = ()  # runs of tokens that the output must not complete
    group: SequenceGroup = field(default_factory=SequenceGroup)
    pooling: PoolingState | None = None

    token_ids: TokenIds = field(init=False)  # the prompt, then what was generated
    num_prompt_tokens: int = field(init=False)
    num_computed: int = 0  # tokens whose keys and values are in the cache
    num_cached_tokens: int | None = None  # of the prompt, when it was first admitted
    max_cached_tokens: int | None = None  # if another worker computed the rest just for it
    num_reused_tokens: int = 0  # of the prompt: those that a router has seen before
    block_ids: list[int] = field(default_factory=list)
    window_block_ids: list[int] = field(default_factory=list)  # from first_window_block on
    first_window_block: int = 0
    state_id: int = 0
    checkpointed_at: int = 0  # the position of its state's latest copy
    resume_points: list[int] = field(default_factory=list)  # in blocks: see kv_cache/manager.py
    is_loading: bool = False  # it holds blocks that a KV connector has yet to fill
    admitted_at: float | None = None  # time.monotonic, at first admission
    admitted_length: int = 0  # its tokens, at the latest admission
    last_step: int = 0  # the number of the latest step that it was in
    counts: TokenCounts | None = None  # made when needed, and dropped with its blocks
    tile_outputs: dict[TileKey, Floats] = field(default_factory=dict)  # see `ImageEncoder`
    _later_hashes: list[bytes] = field(default_factory=list)  # of the blocks past the prompt's

    def __post_init__(self) -> None:
        self.token_ids = TokenIds(self.prompt.token_ids)
        self.num_prompt_tokens = len(self.prompt.token_ids)

    @property
    def cache_salt(self) -> str | None:
        return self.prompt.cache_salt

    @property
    def adapter(self) -> Adapter | None:
        return self.prompt.adapter

    @property
    def images(self) -> PromptImages | None:
        return self.prompt.images

    @property
    def next_tile(self) -> Tile | None:
        """The tile of an image that its next token lies in."""
        if (images := self.prompt.images) is None:
            return None
        return next(iter(images.tiles(self.num_computed, self.num_computed + 1)), None)

    @property
    def is_decoding(self) -> bool:
        return self.num_pending == 1 and self.next_tile is None

    @property
    def adapter_digest(self) -> str:
        return self.adapter.digest if self.adapter else ""

    @property
    def num_generated(self) -> int:
        return len(self.token_ids.output)

    @property
    def num_pending(self) -> int:
        """Tokens to compute before the next can be sampled; 1 while decoding."""
        return self.num_prompt_tokens + len(self.token_ids.output) - self.num_computed

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether some of its prompt's logprobs are yet to be computed."""
        known = self.prompt_logprobs
        return known is not None and len(known) < self.num_prompt_tokens - 1

    @property
    def is_ready(self) -> bool:
        """False while it waits for its blocks, or for its grammar's next bitmask."""
        return not self.is_loading and (self.grammar is None or self.grammar.is_ready())

    @property
    def first_wanted(self) -> int:
        """The first position whose output is still needed. The cache cannot stand in for it."""
        if self.pooling is not None:
            return self.pooling.positions.start
        if self.needs_prompt_logprobs:
            return len(self.prompt_logprobs or ())
        return len(self.token_ids) - 1

    def block_hash(self, index: int, block_size: int) -> bytes:
        """The cache key of a filled block: it covers the salt, the adapter and all before it."""
        shared, own = self.prompt.block_hashes, self._later_hashes
        while (count := len(shared) + len(own)) <= index:
            start, end = count * block_size, (count + 1) * block_size
            parent = (
                (own or shared)[-1] if count else root_hash(self.cache_salt, self.adapter_digest)
            )
            hashes = shared if end <= self.num_prompt_tokens else own
            extra = self.prompt.block_extra(count, block_size)
            hashes.append(chain_hash(parent, self.token_ids[start:end], extra))
        return shared[index] if index < len(shared) else own[index - len(shared)]

    def block_content(self, index: int, block_size: int, group: CacheGroup) -> BlockContent:
        return BlockContent(
            self.block_hash(index, block_size),
            self.block_hash(index - 1, block_size) if index else None,
            pack_tokens(self.token_ids[index * block_size : (index + 1) * block_size])
            + self.prompt.block_extra(index, block_size),
            self.cache_salt,
            group,
            self.adapter_digest,
            self.adapter.name if self.adapter else None,
        )
