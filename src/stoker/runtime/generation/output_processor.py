"""Turns one sequence's tokens into deltas of text."""

from dataclasses import replace

from stoker.backends.logits import RowLogprobs
from stoker.engine.engine import Update
from stoker.engine.sequence import Sequence
from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import Delta, Logprob, PromptReport, TokenLogprobs
from stoker.protocol.request import Progress
from stoker.runtime.generation.output_format import OutputFormat
from stoker.text.calls import parser_for
from stoker.text.detokenizer import Detokenizer
from stoker.text.stop_strings import StopStrings
from stoker.text.tokenizer import Tokenizer


class PromptView:
    """What answers show of a prompt. Its choices share it."""

    def __init__(self, tokenizer: Tokenizer, echo: str) -> None:
        self.echo = echo
        self._tokenizer = tokenizer
        self._logprobs: list[TokenLogprobs] = []

    def catch_up(self, scores: list[RowLogprobs]) -> list[TokenLogprobs]:
        """Called as the scores come, since spelling a long prompt's at once would stall a step."""
        new = scores[len(self._logprobs) :]
        self._logprobs += (_spelled(score, self._tokenizer) for score in new)
        return self._logprobs

    def report(self, sequence: Sequence) -> PromptReport:
        scores = sequence.prompt_scores
        return PromptReport(
            token_ids=sequence.prompt.token_ids,
            num_cached_tokens=sequence.num_cached_tokens or 0,
            logprobs=None if scores is None else self.catch_up(scores),
            first_token=self._tokenizer.token_bytes(sequence.token_ids[0]),
        )


class OutputProcessor:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        arrived_at: float,
        prompt: PromptView,
        starts_text: bool,
        shape: OutputFormat,
    ) -> None:
        self.index = index
        self.sequence = sequence
        self.prompt = prompt
        self.num_output_tokens = 0
        self.is_finished = False  # set by `resume` alone
        self.last_delta: Delta | None = None  # what such a choice has yet to deliver
        # time.monotonic
        self.arrived_at = arrived_at
        self.first_token_at: float | None = None
        self.last_token_at = arrived_at

        params = sequence.params
        self._tokenizer = tokenizer
        self._is_first_delta = True
        # Where another worker's text had come, against ours: it lacks the one, and has the other.
        self._owed_text = ""
        self._num_to_skip = 0
        self._stops = StopStrings(params.stop, keep_stop=params.include_stop_str_in_output)
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            starts_text=starts_text,
            kept_ids=shape.kept_ids,
        )
        self._parser = parser_for(shape.form)

    def resume(self, progress: Progress) -> None:
        """Goes over what was generated elsewhere, so that all state is as it was there."""
        self.is_finished = progress.is_finished
        if self.is_finished:
            return
        sequence, tokens = self.sequence, progress.token_ids
        sequence.token_ids += tokens
        sequence.prompt_scores = None  # they went with the first delta
        update = Update(sequence, tokens, [])
        if progress.is_unparsed:
            self._parser = None
        if not sequence.stop_token_ids.isdisjoint(tokens) or self._completes_grammar(tokens):
            update.finish_reason = "stop"
        elif len(tokens) == sequence.max_tokens:
            update.finish_reason = "length"
        self._num_to_skip = progress.num_characters
        delta = self.absorb(update)
        self._owed_text = delta.text
        # Other servers send the reason after the last token, and may die between the two.
        if delta.finish_reason:
            self.is_finished = True
            self.last_delta = replace(delta, token_ids=[], prompt=None, reasoning="", tool_calls=[])

    def absorb(self, update: Update) -> Delta:
        """A stop string can finish the choice before the engine does."""
        params = self.sequence.params
        delta = Delta(self.index, "", [], finish_reason=update.finish_reason)
        for token in update.token_ids:
            delta.token_ids.append(token)
            self.num_output_tokens += 1
            if token in self.sequence.stop_token_ids:
                delta.stop_reason = token if token in params.stop_token_ids else None
                if not params.include_stop_str_in_output:
                    break
            may_stop = self.num_output_tokens >= params.min_tokens
            delta.text += self._stops.push(self._detokenizer.push(token), may_stop=may_stop)
            if self._stops.matched is not None:
                delta.finish_reason, delta.stop_reason = "stop", self._stops.matched
                break
        if delta.finish_reason and self._stops.matched is None:
            delta.text += self._stops.flush() + self._detokenizer.flush()
        if self._parser is not None:
            parts = self._parser.push(delta.text, is_last=delta.finish_reason is not None)
            delta.reasoning, delta.text, delta.tool_calls = parts.reasoning, parts.text, parts.calls
            if delta.finish_reason == "stop" and self._parser.has_whole_calls:
                delta.finish_reason = "tool_calls"
        if params.logprobs is not None:
            delta.logprobs = [
                _spelled(score, self._tokenizer) for score in update.scores[: len(delta.token_ids)]
            ]
        if self._is_first_delta:
            self._is_first_delta = False
            delta.text = self.prompt.echo + delta.text
            delta.prompt = self.prompt.report(self.sequence)
        if self._owed_text or self._num_to_skip:
            text = self._owed_text + delta.text
            delta.text, self._owed_text = text[self._num_to_skip :], ""
            self._num_to_skip = max(self._num_to_skip - len(text), 0)
        return delta

    def _completes_grammar(self, tokens: list[int]) -> bool:
        if (guide := self.sequence.guide) is None:
            return False
        is_complete = any(guide.advance(token) for token in tokens)
        if guide.failure:
            raise RequestError("the answer so far does not follow the grammar", "progress")
        return is_complete


def _spelled(score: RowLogprobs, tokenizer: Tokenizer) -> TokenLogprobs:
    spell = tokenizer.token_bytes
    return TokenLogprobs(
        Logprob(score.token_id, score.logprob, score.rank, spell(score.token_id)),
        [
            Logprob(token, logprob, rank, spell(token))
            for rank, (token, logprob) in enumerate(score.top, 1)
        ],
    )
