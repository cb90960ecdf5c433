"""From a pooling request's texts or token ids to the sequences that a model reads."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from stoker.checkpoint.sentence_files import Recipe
from stoker.protocol.arrays import Ints
from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import PoolingRequest
from stoker.runtime.pooling.scorer import Scorer
from stoker.runtime.pooling.spans import Span, find_spans
from stoker.text.long_text import PIECE_LENGTH, count_past, kept_end
from stoker.text.renderer import Renderer
from stoker.text.score_template import ScoreTemplate
from stoker.text.tokenizer import Encoding

logger = logging.getLogger(__name__)

# Of texts that are tokenised at once, so that an over-long one is refused before the rest are read.
_BATCH_TEXTS, _BATCH_CHARACTERS = 64, 2**17
_ADVICE = "LangChain's OpenAIEmbeddings sends OpenAI's ids unless check_embedding_ctx_length=False"

_Item = tuple[str, ...]  # a text, or a query and a document


class PoolingInput(NamedTuple):
    token_ids: Ints
    segment_ids: Ints
    first_pooled: int = 0  # earlier tokens are a prompt that pooling leaves out
    spans: list[Span | None] | None = None  # of a text whose tokens are to be classified


class PoolingInputProcessor:
    """Safe to call from several threads."""

    def __init__(
        self,
        renderer: Renderer,
        recipe: Recipe,
        max_len: int,
        has_segments: bool,
        auto_truncate: bool = False,
        scorer: Scorer | None = None,
    ) -> None:
        self.renderer = renderer
        self.max_model_len = max_len
        self._recipe = recipe
        self._has_segments = has_segments
        self._auto_truncate = auto_truncate
        self._template = scorer.template if scorer else None
        self._pad_id = scorer.pad_id if scorer else None
        self._id_checker = _IdChecker(renderer)

    def read_apart(self, request: PoolingRequest) -> list[PoolingInput]:
        """The queries and then the documents, for an embedder to compare."""
        given = [request.query] if isinstance(request.query, str) else request.queries
        alone = partial(replace, request, query=None)
        queries = alone(inputs=given, inputs_name="queries", max_tokens_per_doc=None)
        return self.read(queries) + self.read(alone(inputs_name="documents", prompt_name=None))

    def read(self, request: PoolingRequest, max_tokens: int | None = None) -> list[PoolingInput]:
        """`max_tokens` is for all inputs together."""
        # The entities in what was cut off would be missed with no sign of it.
        may_cut = self._auto_truncate and request.task != "token_classify"
        if may_cut and request.auto_truncate and request.truncate_to is None:
            request = replace(request, truncate_to=-1)
        limit = self.max_model_len if request.truncate_to in (None, -1) else request.truncate_to
        if limit is None or limit > self.max_model_len:
            raise RequestError(
                f"truncate_prompt_tokens is {limit}, but this model reads at most "
                f"{self.max_model_len}",
                "truncate_prompt_tokens",
            )
        texts = [each for each in request.inputs if isinstance(each, str)]
        if request.instruction and not (self._template and self._template.takes_instruction):
            raise RequestError("this model's prompt has no place for an instruction", "instruction")
        if self._template and request.query is not None:
            if not request.add_special_tokens:
                problem = "add_special_tokens does not apply, since a template makes this prompt"
                raise RequestError(problem, "add_special_tokens")
            made = self._of_template(self._template, request, texts, limit)
        else:
            made = self._of_texts(request, texts, limit) if texts else self._of_ids(request, limit)
        inputs: list[PoolingInput] = []
        total = 0
        for each in made:
            name = f"{request.param}[{len(inputs)}]"
            if not (length := len(each.token_ids)):
                raise RequestError(f"{name} has no tokens", request.param)
            if length > limit:
                raise _too_long(request, len(inputs), limit, str(length))
            if max_tokens is not None and (total := total + length) > max_tokens:
                raise RequestError(
                    f"this model labels at most {max_tokens} tokens in a request, which "
                    f"{name} takes it past; send fewer inputs at a time",
                    request.param,
                )
            # A tokenizer may know added tokens for which the model has no row.
            self.renderer.check_token_ids([int(each.token_ids.max())], request.param)
            if each.token_ids[-1] == self._pad_id:
                end = np.flatnonzero(each.token_ids != self._pad_id).max(initial=0) + 1
                each = PoolingInput(each.token_ids[:end], each.segment_ids[:end])
            inputs.append(each)
        return inputs

    def _of_ids(self, request: PoolingRequest, limit: int) -> Iterator[PoolingInput]:
        if request.prompt_name is not None:
            raise RequestError("prompt_name applies to text, not to token ids", "prompt_name")
        if request.aggregation_strategy != "none":
            problem = "aggregation_strategy applies to text, not to token ids"
            raise RequestError(problem, "aggregation_strategy")
        for at, given in enumerate(request.inputs):
            name = f"{request.param}[{at}]"
            self._id_checker.check(given, name, request.param, request.add_special_tokens)
            ids = np.array(given, np.int32)
            if request.truncate_to is not None:
                ids = ids[:limit] if request.truncation_side == "right" else ids[-limit:]
            yield PoolingInput(ids, np.zeros_like(ids))

    def _of_texts(
        self, request: PoolingRequest, texts: list[str], limit: int
    ) -> Iterator[PoolingInput]:
        # With a template, the default prompt is an instruction, which a lone text has no place for.
        is_bare = self._template and request.prompt_name is None
        prompt = "" if is_bare else self._prompt(request.prompt_name)
        num_skipped = self._num_skipped(prompt, request.add_special_tokens)
        given: list[_Item] = [(prompt + text,) for text in texts]
        if request.query is not None:
            given = [(prompt + a, b) for a, b in zip(request.queries, texts, strict=True)]
        has_spans, lengths = request.task == "token_classify", map(len, texts)
        for items in _batches(self._shortened(request, *each, limit) for each in enumerate(given)):
            encodings = self._encode(items, request.add_special_tokens, has_spans)
            for (text, *_), encoding in zip(items, encodings, strict=True):
                spans = None
                if has_spans:
                    # A text that was shortened on the left still ends where the client's does.
                    from_end = next(lengths) - len(text)
                    shift = from_end if request.truncation_side == "left" else -len(prompt)
                    tokenizer, is_lowered = self.renderer.tokenizer, self._recipe.lowercases
                    spans = find_spans(tokenizer, encoding, text, shift, is_lowered)
                ids = np.array(encoding.ids, np.int32)
                has_two = self._has_segments and request.query is not None
                segments = np.array(encoding.type_ids, np.int32) if has_two else np.zeros_like(ids)
                most = min(limit, request.max_tokens_per_doc or limit)
                if request.truncate_to is not None and len(ids) > most:
                    kept = _kept(encoding.sequence_ids, limit, request)
                    ids, segments = ids[kept], segments[kept]
                    spans = spans and [spans[at] for at in kept]
                yield PoolingInput(ids, segments, min(num_skipped, len(ids) - 1), spans)

    def _of_template(
        self, template: ScoreTemplate, request: PoolingRequest, texts: list[str], limit: int
    ) -> Iterator[PoolingInput]:
        if request.instruction and request.prompt_name is not None:
            raise RequestError("give either instruction or prompt_name", "instruction")
        instruction = request.instruction or self._prompt(request.prompt_name)
        if fewest := count_past(limit, instruction, self._piece_tokens):  # it is never cut
            raise RequestError(
                f"this model's maximum context length is {limit} tokens, but the instruction has "
                f"at least {fewest}",
                "instruction",
                "context_length_exceeded",
            )
        for query in set(request.queries):
            template.check_query(query)
        encode = partial(template.encode, instruction=instruction)
        for index, given in enumerate(zip(request.queries, texts, strict=True)):
            pair = self._shortened(request, index, given, limit)
            ids = encode(*pair)
            most = min(limit, request.max_tokens_per_doc or limit)
            if request.truncate_to is not None and len(ids) > most:
                ids = self._cut_to_fit(encode, pair, request, limit)
            yield PoolingInput(np.array(ids, np.int32), np.zeros(len(ids), np.int32))

    def _cut_to_fit(
        self, encode: Callable[..., list[int]], pair: _Item, request: PoolingRequest, limit: int
    ) -> list[int]:
        """Cuts the texts, and not the prompt, whose end asks the question that is scored."""
        tokenizer = self.renderer.tokenizer
        query, document = wholes = list(map(tokenizer.encode_literal, pair))
        room = len(query) + min(len(document), request.max_tokens_per_doc or len(document))
        while room > 0:  # tokens can join or part where a text meets the template
            parts = zip(pair, wholes, _cut_pair(query, document, room, request), strict=True)
            # A cut may fall within a character.
            texts = (
                text if kept == whole else tokenizer.decode(kept).strip("\ufffd")
                for text, whole, kept in parts
            )
            if len(ids := encode(*texts)) <= limit:
                return ids
            room -= len(ids) - limit
        raise RequestError(
            f"{limit} tokens leave no room for the query and a document in this model's prompt",
            "truncate_prompt_tokens",
            "context_length_exceeded",
        )

    def _shortened(self, request: PoolingRequest, index: int, item: _Item, limit: int) -> _Item:
        """Drops most of what truncation will cut off. With no truncation, refuses a long item."""
        if sum(map(len, item)) <= 2 * PIECE_LENGTH:
            return item
        if request.truncate_to is None:
            for text in item:
                if fewest := count_past(limit, text, self._piece_tokens):
                    raise _too_long(request, index, limit, f"at least {fewest}")
            return item
        # Which of a pair is the longer decides where an odd token goes, so it must stay the longer.
        shortest = min(len(item[0]), len(item[-1]), PIECE_LENGTH) * (len(item) > 1)
        side, needed = request.truncation_side, max(limit, shortest)
        return tuple(kept_end(text, needed, side, self._piece_tokens) for text in item)

    def _piece_tokens(self, piece: str) -> list[int]:
        return self._encode([(self.renderer.tokenizer.trim(piece),)], add_special=False)[0].ids

    def _encode(
        self, items: Sequence[_Item], add_special: bool, with_offsets: bool = False
    ) -> list[Encoding]:
        if self._recipe.lowercases:
            items = [tuple(text.lower() for text in item) for item in items]
        return self.renderer.tokenizer.encode_many(items, add_special, with_offsets)

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise RequestError(f"this model has no prompt {name!r}; it has {known}", "prompt_name")
        return self._recipe.default_prompt if name is None else prompts[name]

    def _num_skipped(self, prompt: str, add_special: bool) -> int:
        if not prompt or self._recipe.pools_prompt:
            return 0
        ids = self._encode([(prompt,)], add_special)[0].ids
        return len(ids) - bool(ids and ids[-1] in self.renderer.tokenizer.special_ids)


class _IdChecker:
    """Tells a model's own token ids from another tokenizer's, which would embed as noise."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        (probe,) = renderer.tokenizer.encode_many([("a",)], add_special_tokens=True)
        # One mark is enough, since a client that cuts a long input loses the other.
        added = [at for at in (0, -1) if probe.ids and probe.sequence_ids[at] is None]
        self._mark = (added[0], probe.ids[added[0]]) if added else None
        self._has_warned = False

    def check(self, ids: Sequence[object], name: str, param: str, has_special_tokens: bool) -> None:
        try:
            self._renderer.check_token_ids(ids, param)
        except RequestError as error:
            raise RequestError(f"{error}. Send text: {_ADVICE}", param) from None
        if not ids or not has_special_tokens:
            return
        if self._mark is None:
            # Any ids in range spell some text, and a short one often tokenises back to them.
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "A client sent token ids, which cannot be verified for a model without special "
                    "tokens. %s",
                    _ADVICE,
                )
            return
        at, token = self._mark
        if ids[at] != token:
            raise RequestError(
                f"{name} does not {'end' if at else 'start'} with the token id {token} "
                f"({self._renderer.tokenizer.decode([token]).strip()}), so its ids seem to be "
                f"another tokenizer's. Send text: {_ADVICE}. If they are this model's, tokenise "
                "with its special tokens, or send add_special_tokens: false (in OpenAI's SDK, "
                "inside extra_body) to embed them as they are",
                param,
            )


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += sum(map(len, item))
        if len(batch) == _BATCH_TEXTS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _too_long(request: PoolingRequest, index: int, limit: int, length: str) -> RequestError:
    advice = (
        "shorten it, set truncate_prompt_tokens to -1, or start the worker with --auto-truncate"
    )
    if request.task == "token_classify":
        advice = "split it, or set truncate_prompt_tokens to -1 to label only what fits"
    return RequestError(
        f"this model's maximum context length is {limit} tokens, but {request.param}[{index}] has "
        f"{length}{' with the query' if request.query else ''}; {advice}",
        request.param,
        "context_length_exceeded",
    )


def _kept(owners: list[int | None], limit: int, request: PoolingRequest) -> list[int]:
    """The indices left when the longer text is cut first. Added special tokens have no owner."""
    added, first, second = (
        [at for at, owner in enumerate(owners) if owner == wanted] for wanted in (None, 0, 1)
    )
    if (room := limit - len(added)) < 1:
        raise RequestError(
            f"truncate_prompt_tokens must be more than the {len(added)} special tokens",
            "truncate_prompt_tokens",
        )
    if request.query is None:  # max_tokens_per_doc applies to the second
        first, second = second, first
    return sorted(chain(added, *_cut_pair(first, second, room, request)))


def _cut_pair(
    first: list[int], second: list[int], room: int, request: PoolingRequest
) -> tuple[list[int], list[int]]:
    """What is left of each within `room` in all, when the longer is cut first."""

    def cut(part: list[int], count: int) -> list[int]:
        is_right = request.truncation_side == "right"
        return part[:count] if is_right else part[max(len(part) - count, 0) :]

    second = cut(second, request.max_tokens_per_doc or len(second))
    num_short = min(len(first), len(second), room // 2)
    num_first = num_short if len(first) <= len(second) else room - num_short
    return cut(first, num_first), cut(second, room - num_first)
