"""One choice of one request, as the engine tracks it."""

from dataclasses import dataclass, field

from stoker.backends.logits import RowLogprobs
from stoker.engine.grammar import GrammarMatcher
from stoker.engine.kv_cache.changes import Content
from stoker.engine.penalties import TokenCounts
from stoker.engine.speculation.ngram import Lookup
from stoker.engine.tokens import SharedPrompt, TokenIds
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.block_hash import chain_hash, root_hash
from stoker.protocol.kv_events.events import CacheGroup, pack_tokens
from stoker.protocol.sampling_params import SamplingParams


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request. Groups, not sequences, take turns in the scheduler."""

    size: int = 1
    priority: int = 0  # lower is sooner
    # logit_bias as arrays, by whether min_tokens still rules out the stop tokens
    biases: dict[bool, tuple[Ints, Floats]] = field(default_factory=dict)

    # The rest is the scheduler's.
    arrival: int = 0  # its place in the order of arrival, from 1
    # Of its first sequence, on arrival.
    num_cached: int = 0
    num_uncached: int = 0
    is_short: bool = False  # one choice, with little to compute before its first token
    num_running: int = 0
    times_passed: int = 0  # by later arrivals, while it was the oldest


@dataclass(eq=False, slots=True)
class Sequence:
    prompt: SharedPrompt
    params: SamplingParams
    max_tokens: int
    stop_token_ids: frozenset[int]  # every token that ends it, EOS included
    noise_seed: int  # 64 bits
    prompt_scores: list[RowLogprobs] | None = (
        None  # filled in prefill, if not None; choices share it
    )
    guide: GrammarMatcher | None = None
    bad_words: tuple[list[int], ...] = ()  # runs of tokens that the output must not complete
    group: SequenceGroup = field(default_factory=SequenceGroup)

    token_ids: TokenIds = field(init=False)  # the prompt, then what was generated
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
    admitted_length: int = 0  # its tokens, at the latest admission
    last_step: int = 0  # the number of the latest that it was in
    lookup: Lookup | None = None  # this and the next are made when needed, and dropped at the end
    counts: TokenCounts | None = None
    _later_hashes: list[bytes] = field(default_factory=list)  # of the blocks past the prompt's

    def __post_init__(self) -> None:
        self.token_ids = TokenIds(self.prompt.token_ids)
        self.num_prompt_tokens = len(self.prompt.token_ids)

    @property
    def cache_salt(self) -> str | None:
        return self.prompt.cache_salt

    @property
    def num_generated(self) -> int:
        return len(self.token_ids.output)

    @property
    def num_pending(self) -> int:
        """Tokens to compute before the next can be sampled; 1 while decoding."""
        return self.num_prompt_tokens + len(self.token_ids.output) - self.num_computed

    @property
    def is_scoring(self) -> bool:
        """Whether some of its prompt's logprobs are yet to be computed."""
        scores = self.prompt_scores
        return scores is not None and len(scores) < self.num_prompt_tokens - 1

    @property
    def is_ready(self) -> bool:
        """False while its grammar is working out, on another thread, which tokens may follow."""
        return self.guide is None or self.guide.is_ready()

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. The cache cannot stand in for it."""
        return len(self.prompt_scores or ()) if self.is_scoring else len(self.token_ids) - 1

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Of a full block."""
        shared, own = self.prompt.block_hashes, self._later_hashes
        while (count := len(shared) + len(own)) <= index:
            start, end = count * block_size, (count + 1) * block_size
            parent = (own or shared)[-1] if count else root_hash(self.cache_salt)
            hashes = shared if end <= self.num_prompt_tokens else own
            hashes.append(chain_hash(parent, self.token_ids[start:end]))
        return shared[index] if index < len(shared) else own[index - len(shared)]

    def block_content(self, index: int, block_size: int, kind: CacheGroup) -> Content:
        return Content(
            self.block_hash(index, block_size),
            self.block_hash(index - 1, block_size) if index else None,
            pack_tokens(self.token_ids[index * block_size : (index + 1) * block_size]),
            self.cache_salt,
            kind,
        )
