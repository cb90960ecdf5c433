"""A set of buckets, which covers every step that its limits allow."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from stoker.backends.bucketing.ranges import powers


class Bucket(NamedTuple):
    """The shape of one attention call.

    For prompts, `blocks` is the full blocks that each has cached. For decoding, `query` is 1 and
    `blocks` is those of the whole batch.
    """

    batch: int
    query: int
    blocks: int

    def holds(self, shape: "Bucket") -> bool:
        return all(own >= size for own, size in zip(self, shape, strict=True))

    def prompt_cost(self, block_size: int) -> int:
        """Pairs of a query and a key."""
        return self.batch * self.query * (self.blocks * block_size + self.query)


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    block_size: int
    num_blocks: int  # in the cache

    @property
    def max_batch(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def max_query(self) -> int:
        return min(self.max_num_batched_tokens, self.max_model_len)

    @property
    def max_context(self) -> int:
        """Full blocks before a chunk of two tokens."""
        return max(self.max_model_len - 2, 0) // self.block_size

    @property
    def sequence_blocks(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def max_decode_blocks(self) -> int:
        """Sequences that share a prefix can list more, and are then split over several calls."""
        return min(
            self.max_batch * self.sequence_blocks, max(self.num_blocks, self.sequence_blocks)
        )


@dataclass(frozen=True)
class Buckets:
    """Made whole by `covering`, so there is no state in which only some of them exist."""

    block_size: int
    prompt: tuple[Bucket, ...]  # the cheapest first, like the others
    decode: tuple[Bucket, ...]
    tokens: tuple[int, ...]  # for the dense layers, which see all of a step's tokens as one batch
    rows: tuple[int, ...]  # of logits

    @classmethod
    def covering(cls, prompt: Iterable[Bucket], decode: Iterable[Bucket], limits: Limits) -> Self:
        """Drops the buckets that no step can need, and adds the largest if they are missing."""
        budget, per_sequence = limits.max_num_batched_tokens, limits.sequence_blocks
        prompts = {
            each
            for each in prompt
            if each.batch * each.query <= budget
            and 1 < each.query <= limits.max_model_len
            and each.blocks <= -(-(limits.max_model_len - 1) // limits.block_size)
        }
        decodes = {
            Bucket(each.batch, 1, min(each.blocks, each.batch * per_sequence))
            for each in decode
            if each.batch <= each.blocks
        }
        needed = [(decodes, Bucket(limits.max_batch, 1, limits.max_decode_blocks))]
        if limits.max_query > 1:  # a chunk of one token is decoded
            needed.append((prompts, Bucket(1, limits.max_query, limits.max_context)))
        for found, largest in needed:
            if not any(each.holds(largest) for each in found):
                found.add(largest)

        batches = {each.batch for each in decodes if each.batch <= budget}
        most_tokens = min(budget, limits.max_num_seqs * limits.max_model_len)
        tokens = {*batches, *(each.batch * each.query for each in prompts), most_tokens}
        # Steps that mix prompts and decoding fall between those, so no gap may be too wide.
        for size in (16, *powers(64, 2, most_tokens)):
            if size < most_tokens and not any(size <= each < 2 * size for each in tokens):
                tokens.add(size)
        # Drafts and prompt logprobs want more rows than there are sequences.
        rows = batches.union(powers(max(batches, default=1), 4, most_tokens))
        return cls(
            limits.block_size,
            tuple(sorted(prompts, key=lambda each: (each.prompt_cost(limits.block_size), each))),
            tuple(sorted(decodes, key=lambda each: (each.blocks, each.batch))),
            tuple(sorted(tokens)),
            tuple(sorted(rows)),
        )

    def fit_prompt(self, shape: Bucket) -> Bucket | None:
        """The cheapest that holds it. There is always one for a single prompt."""
        return next((each for each in self.prompt if each.holds(shape)), None)

    def fit_decode(self, shape: Bucket) -> Bucket | None:
        return next((each for each in self.decode if each.holds(shape)), None)

    def fit_tokens(self, count: int) -> int:
        return fit_size(self.tokens, count)

    def fit_rows(self, count: int) -> int:
        return fit_size(self.rows, count)


@dataclass(frozen=True)
class ExactShapes:
    """In place of Buckets, where nothing is compiled."""

    block_size: int
    max_decode_blocks: int  # bounds the memory that a call gathers

    def fit_prompt(self, shape: Bucket) -> Bucket | None:
        is_small = shape.batch == 1 or shape.batch * shape.blocks <= self.max_decode_blocks
        return shape if is_small else None

    def fit_decode(self, shape: Bucket) -> Bucket | None:
        return shape if shape.blocks <= self.max_decode_blocks else None

    def fit_tokens(self, count: int) -> int:
        return count

    def fit_rows(self, count: int) -> int:
        return count


def fit_size(sizes: Sequence[int], count: int) -> int:
    """The smallest of ascending sizes that is large enough."""
    if count > sizes[-1]:
        raise ValueError(f"{count} is beyond the largest bucket, {sizes[-1]}")
    return sizes[bisect_left(sizes, count)]
