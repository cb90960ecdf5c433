import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_context import get_req_to_token_pool
from stand_in_text import OTHERS_LOGPROB, WINDOW, Writer


class LlamaForCausalLM(torch.nn.Module):
    """A KV slot holds just its token, so a wrong hit in the prefix cache can change the text."""

    def __init__(self, config, quant_config=None, prefix=""):
        super().__init__()
        self.config = config
        self._writer = Writer(config.name_or_path)
        self._slots = {}

    def load_weights(self, weights):
        pass

    def forward(self, input_ids, positions, forward_batch):
        batch = forward_batch
        self._slots.update(zip(batch.out_cache_loc.tolist(), input_ids.tolist(), strict=True))
        table = get_req_to_token_pool().req_to_token
        logits = torch.full((len(batch.seq_lens), self.config.vocab_size), OTHERS_LOGPROB)
        for index, end in enumerate(batch.seq_lens.tolist()):
            slots = table[batch.req_pool_indices[index], max(0, end - WINDOW) : end].tolist()
            logits[index, self._writer.next_token([self._slots[slot] for slot in slots])] = 0
        self._writer.spend_step()
        return LogitsProcessorOutput(next_token_logits=logits)


EntryClass = LlamaForCausalLM
