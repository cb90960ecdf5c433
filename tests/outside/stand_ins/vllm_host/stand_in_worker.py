"""A vLLM worker that has no model and stores no KV. The scheduler cannot tell."""

import numpy as np
import torch
from stand_in_text import OTHERS_LOGPROB, Writer
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class NoModel(torch.nn.Module):
    """Never built: vLLM reads from these signatures that the model generates text."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


class StandInWorker(WorkerBase):
    def init_device(self):
        self._contexts = {}

    def load_model(self, **_):
        self._writer = Writer(self.model_config.model)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.float32,
        )
        return {"layer": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 1 << 30  # --num-gpu-blocks-override sets the size

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def probe_forward(self):
        return None

    def execute_model(self, step):
        for request_id in step.finished_req_ids:
            self._contexts.pop(request_id, None)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            self._contexts[request.req_id] = list(request.prefill_token_ids)
            computed[request.req_id] = request.num_computed_tokens
        if not step.num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])
        self._ends = {id_: computed[id_] + n for id_, n in step.num_scheduled_tokens.items()}
        self._writer.spend_step()
        return None

    def sample_tokens(self, grammar_output):
        sampled = []
        for request_id, end in self._ends.items():
            context = self._contexts[request_id]
            if end == len(context):
                context.append(self._writer.next_token(context))
                sampled.append(context[-1:])
            else:
                sampled.append([])
        return ModelRunnerOutput(
            req_ids=list(self._ends), sampled_token_ids=sampled, logprobs=self._logprobs(sampled)
        )

    def _logprobs(self, sampled):
        """A row holds the sampled token, then the likeliest tokens, of which it is the first."""
        count = self.model_config.max_logprobs
        rows = []
        for tokens in sampled:
            token = tokens[0] if tokens else 0
            others = [other for other in self._writer.tokens[:count] if other != token]
            rows.append([token, token, *others[: count - 1]])
        ids = np.array(rows)
        values = np.where(ids == ids[:, :1], 0, OTHERS_LOGPROB).astype(np.float32)
        return LogprobsLists(ids, values, np.ones(len(rows), int))
