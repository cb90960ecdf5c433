"""Runs the steps that vLLM's scheduler decides on."""

import logging
from random import Random
from typing import Any

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from stoker.backends.logits import Logits, RowLogprobs, max_logprob_rows
from stoker.backends.sampling import NO_TOKEN
from stoker.engine.sampler import sampling_input
from stoker.plugins.runner import Runner
from stoker.plugins.startup import refuse
from stoker.plugins.states import Progress
from stoker.plugins.vllm.lora import LoadedAdapters
from stoker.plugins.vllm.options import translate
from stoker.plugins.vllm.prefix_cache import scheduler_for
from stoker.plugins.vllm.requests import Request

logger = logging.getLogger(__name__)


class StokerWorker(WorkerBase):
    def init_device(self) -> None:
        self._requests: dict[str, Request] = {}
        self._starts: dict[str, Progress] = {}
        self._random = Random(self.model_config.seed or None)  # or every replica would draw alike

    def load_model(self, **_: object) -> None:
        config, cache_bytes = translate(self.vllm_config)
        self._runner = Runner(config, self.cache_config.block_size, cache_bytes)
        self._free_states = list(range(self._runner.num_states))
        if count := self._runner.num_states:
            # The scheduler is made later, in this process.
            limits = self.scheduler_config
            limits.max_num_active_seqs = min(limits.max_num_active_seqs or count, count)
        if self._runner.states and config.enable_prefix_caching:
            self.scheduler_config.scheduler_cls = scheduler_for(self._runner.states, self._starts)
        if self.lora_config:
            self.loras = LoadedAdapters(self._runner.adapters, self.lora_config.max_cpu_loras)
        # vLLM only counts blocks, so one made-up layer stands for all, with a block's true size.
        size = self._runner.page_size
        head_size = -(-self._runner.page_bytes // (2 * size))
        self._spec = AttentionSpec(
            block_size=size, num_kv_heads=1, head_size=head_size, dtype=torch.uint8
        )

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {"stoker": FullAttentionManager.layer_config(self._spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        # vLLM keeps one block back.
        num_pages = self._runner.affordable_pages() + 1
        return num_pages * 2 * int(self._spec.block_size * self._spec.head_size)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._runner.allocate(kv_cache_config.num_blocks)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def probe_forward(self) -> None:
        """Allocation has run the model already."""

    def reset_encoder_cache(self) -> None:
        """There is none, but vLLM asks when it is paused."""

    def add_lora(self, lora_request: Any) -> bool:
        refuse({"adapters without --enable-lora": not self.lora_config})
        self.loras.load(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self.loras.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self.loras.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self.loras.ids() if self.lora_config else set()

    def execute_model(self, step: Any) -> Any:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            if (request := self._requests.pop(request_id, None)) and self._runner.num_states:
                self._free_states.append(request.sequence.state_id)
        for data in step.scheduled_new_reqs:
            self._add(data)
        cached = step.scheduled_cached_reqs
        for request_id, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self._requests[request_id].sequence.block_ids += blocks[0] if blocks else ()
        if not step.num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])
        self._run(step.num_scheduled_tokens)
        return None  # vLLM makes the grammar masks, and then calls sample_tokens

    def _add(self, data: Any) -> None:
        reasoning = self.vllm_config.reasoning_config
        request = Request(data, self._runner.vocab_size, reasoning, self._random)
        if earlier := self._requests.get(data.req_id):  # more of its streamed input has come
            request.sequence.state_id = earlier.sequence.state_id
        elif states := self._runner.states:
            request.sequence.state_id = self._free_states.pop()
            states.begin(request.sequence.state_id, self._starts.get(data.req_id, Progress()))
        self._requests[data.req_id] = request

    def _run(self, scheduled: dict[str, int]) -> None:
        most_rows = max_logprob_rows(self._runner.vocab_size)
        requests = [self._requests[request_id] for request_id in scheduled]
        slots = self._runner.adapters.slots([request.adapter for request in requests])
        chunks = []
        for request, num_tokens, slot in zip(requests, scheduled.values(), slots, strict=True):
            request.adapter_slot = slot
            # A scored prompt reads no other request's blocks, so it can run ahead in slices.
            while (chunk := request.chunk(num_tokens)).num_wanted > most_rows:
                part = request.chunk(num_tokens - chunk.num_wanted + most_rows)
                request.advance(part, self._runner.forward([part]), 0)
                num_tokens -= len(part.token_ids)
            chunks.append(chunk)
        self._logits: Logits = self._runner.forward(chunks)
        self._scheduled = list(scheduled)
        self._ready: dict[str, int] = {}  # the row of each request that is due a token
        row = 0
        for request_id, chunk in zip(scheduled, chunks, strict=True):
            request = self._requests[request_id]
            request.advance(chunk, self._logits, row)
            row += chunk.num_wanted
            if not request.sequence.num_pending:
                self._ready[request_id] = row - 1

    def sample_tokens(self, grammars: Any) -> Any:
        masks = {}
        if grammars is not None:
            ids = grammars.structured_output_request_ids
            masks = dict(zip(ids, grammars.grammar_bitmask, strict=False))
        ready = [(id_, self._requests[id_], row) for id_, row in self._ready.items()]
        inputs = [sampling_input(request.sequence, row) for _, request, row in ready]
        processors = [each.logits_processors(row, masks.get(id_)) for id_, each, row in ready]
        tokens = self._logits.sample(inputs, list(filter(None, processors)))

        output = ModelRunnerOutput(req_ids=self._scheduled)
        sampled, scores = {}, {}
        for (id_, request, row), token in zip(ready, tokens, strict=True):
            if (forced := request.forced_token()) is not None:
                token = forced
            elif token == NO_TOKEN:
                # A worker has no way to fail one request.
                logger.warning("Request %s has no token left to draw, and is given a stop", id_)
                token = min(request.sequence.stop_token_ids, default=0)
            request.sequence.token_ids.append(token)
            sampled[id_] = [token]
            if score := request.score(self._logits, row, token):
                scores[id_] = score
            if request.sequence.num_generated == 1:
                _add_prompt_logprobs(output, id_, request)
        output.sampled_token_ids = [sampled.get(id_, []) for id_ in self._scheduled]
        if scores:
            output.logprobs = LogprobsLists(*_table([scores.get(id_) for id_ in self._scheduled]))
        return output


def _add_prompt_logprobs(output: Any, request_id: str, request: Request) -> None:
    if request.prompt_logprobs:
        table = map(torch.from_numpy, _table(list(request.prompt_logprobs)))
        output.prompt_logprobs_dict[request_id] = LogprobsTensors(*table)
    if request.listed_logprobs:
        output.prompt_token_id_logprobs_dict[request_id] = torch.tensor(request.listed_logprobs)


def _table(scores: list[RowLogprobs | None]) -> tuple[Any, Any, Any]:
    """Token ids, logprobs and ranks. A row has the scored token first, and then the likeliest."""
    shape = len(scores), 1 + max(len(score.top) for score in scores if score)
    ids, logprobs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    ranks = np.zeros(len(scores), np.int32)
    for row, score in enumerate(scores):
        if score:
            pairs = [(score.token_id, score.logprob), *score.top]
            ids[row, : len(pairs)], logprobs[row, : len(pairs)] = zip(*pairs, strict=True)
            ranks[row] = score.rank
    return ids, logprobs, ranks
