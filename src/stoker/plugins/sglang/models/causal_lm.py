"""Every supported architecture, as one model without parameters."""

from typing import Any

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessor
from sglang.srt.model_executor.forward_context import get_req_to_token_pool
from sglang.srt.runtime_context import get_server_args

from stoker.backends.base import Chunk
from stoker.engine.adapters import Adapter
from stoker.plugins.runner import Runner
from stoker.plugins.sglang.options import translate
from stoker.plugins.sglang.prefix_cache import resume_from, state_id
from stoker.protocol.errors import StokerError


class _Lookup(LogitsProcessor):
    """Given row numbers as its hidden states, and the step's logits as its head."""

    def _get_logits(self, rows: torch.Tensor, logits: torch.Tensor, *_: Any, **__: Any) -> Any:
        if rows[:, 0].tolist() == list(range(len(logits))):
            return logits  # as in every decoding step, where a copy would cost 2%
        return logits.index_select(0, rows[:, 0])


class StokerForCausalLM(torch.nn.Module):
    def __init__(self, config: Any, quant_config: None = None, prefix: str = "") -> None:
        super().__init__()
        self.config = config
        # Torch's idle threads spin, on the cores that the back end needs. The PyTorch back end
        # sets its own count.
        torch.set_num_threads(1)
        args = resolving_view(get_server_args())
        self.stoker_runner = Runner(translate(args), args.page_size)
        if self.stoker_runner.states and not args.disable_radix_cache:
            resume_from(self.stoker_runner.states)
        self.loaded_adapters: dict[str, Adapter] = {}
        self.logits_processor = _Lookup(config)

    def load_weights(self, weights: object) -> None:
        raise StokerError("Stoker's plugin does not support updating the weights")

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any) -> Any:
        chunks = self._chunks(input_ids.tolist(), forward_batch)
        logits = torch.from_numpy(self.stoker_runner.forward(chunks).to_array())
        rows: list[int] = []
        end = 0
        for chunk in chunks:
            start, end = end, end + chunk.num_wanted
            rows += [-1] * (len(chunk.token_ids) - chunk.num_wanted) + list(range(start, end))
        return self.logits_processor(input_ids, torch.tensor(rows)[:, None], logits, forward_batch)

    def _chunks(self, tokens: list[int], batch: Any) -> list[Chunk]:
        lengths = batch.seq_lens.tolist()
        counts = wanted = [1] * len(lengths)
        if batch.forward_mode.is_extend():
            counts = batch.extend_seq_lens_cpu
            if batch.token_indices_to_pool is not None:
                wanted = counts
            elif (metadata := LogitsMetadata.from_forward_batch(batch)).extend_return_logprob:
                wanted = [max(count, 1) for count in metadata.extend_logprob_pruned_lens_cpu]
        size = self.stoker_runner.page_size
        slots = get_req_to_token_pool().req_to_token[:, : max(lengths) : size]
        tables = (slots[batch.req_pool_indices] // size).tolist()
        states = map(state_id, batch.req_pool_indices.tolist())
        adapters = self.stoker_runner.adapters.slots(
            [None if id_ is None else self.loaded_adapters[id_] for id_ in batch.lora_ids]
        )
        chunks, end = [], 0
        for length, count, pages, num_wanted, state, adapter in zip(
            lengths, counts, tables, wanted, states, adapters, strict=True
        ):
            start, end = end, end + count
            chunk = Chunk(tokens[start:end], length - count, pages, num_wanted)
            chunks.append(chunk._replace(state_id=state, adapter_slot=adapter))
        return chunks


EntryClass = StokerForCausalLM
