"""The output processor: turns one choice's tokens into deltas of text, reasoning and tool calls."""

from dataclasses import replace

from stoker.backends.logits import RowLogprobs
from stoker.engine.sampler import EngineOutput
from stoker.engine.sequence import Sequence
from stoker.protocol.errors import RequestError
from stoker.protocol.outputs import Delta, Logprob, PromptReport, TokenLogprobs
from stoker.protocol.request import Progress
from stoker.runtime.generation.output_format import OutputFormat
from stoker.text.detokenizer import Detokenizer
from stoker.text.stop_strings import StopStrings
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers import parser_for


class PromptView:
    """What answers show of a prompt. Its choices share it."""

    def __init__(self, tokenizer: Tokenizer, token_ids: list[int], echo: str) -> None:
        self._token_ids = token_ids
        self.echo = echo
        self._tokenizer = tokenizer
        self._logprobs: list[TokenLogprobs] = []

    def catch_up(self, rows: list[RowLogprobs]) -> list[TokenLogprobs]:
        """Called after each chunk, since converting a long prompt's at once would stall a step."""
        new = rows[len(self._logprobs) :]
        self._logprobs += (_with_bytes(row, self._tokenizer) for row in new)
        return self._logprobs

    def report(self, sequence: Sequence) -> PromptReport:
        rows = sequence.prompt_logprobs
        return PromptReport(
            token_ids=self._token_ids,
            num_cached_tokens=sequence.num_cached_tokens or 0,
            logprobs=None if rows is None else self.catch_up(rows),
            first_token=self._tokenizer.token_bytes(sequence.token_ids[0]),
            adapter_digest=sequence.adapter_digest,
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
        output_format: OutputFormat,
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
        # After `resume`: text that the other worker never sent, and characters that it sent early.
        self._owed_text = ""
        self._num_to_skip = 0
        self._stops = StopStrings(params.stop, keep_stop=params.include_stop_str_in_output)
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            starts_text=starts_text,
            kept_ids=output_format.kept_ids,
        )
        self._parser = parser_for(output_format.spec)

    def resume(self, progress: Progress) -> None:
        """Goes over what was generated elsewhere, so that all state is as it was there."""
        self.is_finished = progress.is_finished
        if self.is_finished:
            return
        sequence, tokens = self.sequence, progress.token_ids
        sequence.token_ids += tokens
        sequence.prompt_logprobs = None  # they went with the first delta
        output = EngineOutput(sequence, tokens, [])
        if progress.is_unparsed:
            self._parser = None
        if not sequence.stop_token_ids.isdisjoint(tokens) or self._completes_grammar(tokens):
            output.finish_reason = "stop"
        elif len(tokens) == sequence.max_tokens:
            output.finish_reason = "length"
        self._num_to_skip = progress.num_characters
        delta = self.process(output)
        self._owed_text = delta.text
        # Other servers send the reason after the last token, and may die between the two.
        if delta.finish_reason:
            self.is_finished = True
            self.last_delta = replace(delta, token_ids=[], prompt=None, reasoning="", tool_calls=[])

    def process(self, output: EngineOutput) -> Delta:
        """The delta may finish the choice at a stop string, of which the engine knows nothing."""
        params = self.sequence.params
        delta = Delta(self.index, "", [], finish_reason=output.finish_reason)
        for token in output.token_ids:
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
                _with_bytes(row, self._tokenizer) for row in output.logprobs[: len(delta.token_ids)]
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
        if (grammar := self.sequence.grammar) is None:
            return False
        is_complete = any(grammar.advance(token) for token in tokens)
        if grammar.failure:
            raise RequestError("the answer so far does not follow the grammar", "progress")
        return is_complete


def _with_bytes(row: RowLogprobs, tokenizer: Tokenizer) -> TokenLogprobs:
    to_bytes = tokenizer.token_bytes
    return TokenLogprobs(
        Logprob(row.token_id, row.logprob, row.rank, to_bytes(row.token_id)),
        [
            Logprob(token, logprob, rank, to_bytes(token))
            for rank, (token, logprob) in enumerate(row.top, 1)
        ],
    )
