"""Sampling and scoring where the logits are. Only tokens and their scores cross to the host.

Every operation spans all rows, padding included, so its shape is that of the rows' bucket.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.backends.logits import LogitsProcessors, LogprobsQuery, RowLogprobs, SampleTokens
from stoker.backends.sampling import NO_TOKEN, SamplingInput
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.sampling_params import MAX_LOGPROBS

_EDITS_AT_ONCE = 8192
_LOWEST_MIN_P = 1e-13


class DeviceLogits:
    def __init__(
        self, values: Tensor, num_rows: int, host_sampler: SampleTokens | None = None
    ) -> None:
        """`values` is float32, with padding after the first `num_rows`.

        Random draws hash 64-bit integers. A device that has none leaves them to `host_sampler`.
        """
        self._values = values
        self._num_rows = num_rows
        self._host_sampler = host_sampler

    @torch.inference_mode()
    def sample(
        self, inputs: Sequence[SamplingInput], processors: Sequence[LogitsProcessors] = ()
    ) -> list[int]:
        if not inputs:
            return []
        logits = self._processed(processors) if processors else self._values
        sampled = [each for each in inputs if each.temperature]
        if sampled and self._host_sampler:
            return self._host_sampler(logits.cpu().contiguous().numpy(), inputs)
        top, tokens = logits.max(1)
        if sampled:
            tokens = self._sampled(logits, top[:, None], tokens, sampled)
        found = torch.where(top.isfinite(), tokens, NO_TOKEN).tolist()
        return [found[each.row] for each in inputs]

    @torch.inference_mode()
    def logprobs(self, queries: Sequence[LogprobsQuery]) -> list[RowLogprobs]:
        logits = self._values
        tokens = self._by_row({query.row: query.token_id for query in queries}, 0, np.int64)
        own, log_total = logits.gather(1, tokens), logits.logsumexp(1, keepdim=True)
        ranks = (logits > own).sum(1).tolist()
        top_logits, top_tokens = logits.topk(min(MAX_LOGPROBS, logits.shape[1]))
        logprobs, listed = (
            (torch.cat([own, top_logits], 1) - log_total).tolist(),
            top_tokens.tolist(),
        )
        scores = []
        for row, token_id, num_top in queries:
            pairs = zip(listed[row], logprobs[row][1:], strict=True)
            top = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:num_top]
            scores.append(RowLogprobs(token_id, logprobs[row][0], ranks[row] + 1, top))
        return scores

    def to_array(self) -> Floats:
        return self._values.cpu().numpy()[: self._num_rows]

    def exercise(self) -> None:
        """Takes every path once, for a device that compiles each operation."""
        listed = np.zeros(1, np.int32), np.zeros(1, np.float32)
        allowed = np.full(-(-self._values.shape[1] // 32), -1, np.int32)
        self.sample(
            [SamplingInput(0, 1, 2, 0.5, 0, 0)],
            [LogitsProcessors(0, listed, (listed[0], 2), listed, allowed)],
        )
        self.sample([SamplingInput(0, 1, 0, 1, 0, 0)])
        self.sample([SamplingInput(0, 0, 0, 1, 0, 0)])
        self.logprobs([LogprobsQuery(0, 0, 1)])

    def _sampled(
        self, logits: Tensor, top: Tensor, greedy: Tensor, inputs: list[SamplingInput]
    ) -> Tensor:
        def column(values: Any, default: float, dtype: Any = np.float32) -> Tensor:
            return self._by_row(
                dict(zip((d.row for d in inputs), values, strict=True)), default, dtype
            )

        vocab_size = logits.shape[1]
        temperature = column((each.temperature for each in inputs), 0)
        min_p = column((max(each.min_p, _LOWEST_MIN_P) for each in inputs), 1)
        floor = top + temperature * min_p.log()
        divisor = torch.where(temperature > 0, temperature, 1)
        if any(each.top_k or each.top_p < 1 for each in inputs):
            descending = logits.sort(1, descending=True).values
            last = (min(each.top_k or vocab_size, vocab_size) - 1 for each in inputs)
            floor = torch.maximum(floor, descending.gather(1, column(last, 0, np.int64)))
            mass = torch.where(descending >= floor, ((descending - top) / divisor).exp(), 0).cumsum(
                1
            )
            top_p = column((each.top_p for each in inputs), 1)
            nucleus = descending.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True))
            floor = torch.where(top_p < 1, torch.maximum(floor, nucleus), floor)
        keys = column((_signed(each.key) for each in inputs), 0, np.int64)
        finish = _race_times(keys, vocab_size) / ((logits - top) / divisor).exp()
        winners = torch.where(logits >= floor, finish, torch.inf).argmin(1)
        return torch.where(temperature[:, 0] > 0, winners, greedy)

    def _processed(self, processors: Sequence[LogitsProcessors]) -> Tensor:
        # With one element more, for padding to write to.
        flat = torch.cat([self._values.flatten(), self._values.new_zeros(1)])
        for places, amounts in self._pieces([(e.row, *e.bias) for e in processors if e.bias]):
            flat[places] += amounts
        repeated = [(each.row, *each.repetition) for each in processors if each.repetition]
        for places, penalties in self._pieces(repeated):
            seen = flat[places]
            flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties)
        for places, amounts in self._pieces([(e.row, *e.penalty) for e in processors if e.penalty]):
            flat[places] += amounts
        logits = flat[:-1].view_as(self._values)
        if masks := {each.row: each.allowed for each in processors if each.allowed is not None}:
            words = np.full((len(logits), -(-logits.shape[1] // 32)), -1, np.int32)
            for row, mask in masks.items():
                words[row] = np.pad(mask, (0, words.shape[1]))[: words.shape[1]]
            shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
            bits = (self._upload(words)[:, :, None] >> shifts & 1).flatten(1)
            logits = torch.where(bits[:, : logits.shape[1]] > 0, logits, -torch.inf)
        return logits

    def _pieces(self, parts: list[tuple[int, Ints, Any]]) -> list[tuple[Tensor, Tensor]]:
        """From (row, tokens, amounts) to places in the flat logits with their amounts."""
        if not parts:
            return []
        width = self._values.shape[1]
        places = np.concatenate([tokens.astype(np.int64) + row * width for row, tokens, _ in parts])
        amounts = np.concatenate([np.broadcast_to(each, len(tokens)) for _, tokens, each in parts])
        padding = 0, -len(places) % _EDITS_AT_ONCE
        places = np.pad(places, padding, constant_values=self._values.numel())
        amounts = np.pad(amounts.astype(np.float32), padding, constant_values=1)
        pairs = zip(*(each.reshape(-1, _EDITS_AT_ONCE) for each in (places, amounts)), strict=True)
        return [(self._upload(where), self._upload(how_much)) for where, how_much in pairs]

    def _by_row(self, values: dict[int, Any], default: float, dtype: Any) -> Tensor:
        column = np.full((len(self._values), 1), default, dtype)
        column[list(values), 0] = list(values.values())
        return self._upload(column)

    def _upload(self, array: Any) -> Tensor:
        # Without waiting, the sampler's operations are queued while the model still runs. CUDA
        # has taken its own copy of the array by the time that this returns.
        return torch.from_numpy(array).to(self._values.device, non_blocking=self._values.is_cuda)


def _race_times(keys: Tensor, vocab_size: int) -> Tensor:
    """As in backends/sampling.py, in signed integers that wrap around."""

    def shifted(bits: Tensor, count: int) -> Tensor:
        return bits >> count & (1 << 64 - count) - 1

    bits = torch.arange(vocab_size, device=keys.device) * _signed(0x9E3779B97F4A7C15) + keys
    bits = (bits ^ shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    uniform = (shifted(bits, 32).float() + 0.5) * 2.0**-32
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))  # float32 would round the largest to 1


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits
