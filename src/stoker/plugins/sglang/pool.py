"""SGLang hands out the pages of the KV cache, but the bytes are the back end's."""

from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool


class EmptyPool(MHATokenToKVPool):
    def _kv_buffer_shapes(self) -> tuple[tuple[int, ...], ...]:
        slots = self.size + self.page_size
        return (slots, 0, self.head_dim), (slots, 0, self.v_head_dim)  # with no heads
