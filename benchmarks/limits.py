"""A contender that does nothing but read and multiply, at the rates that this CPU shows (x86-64).

Each step takes the longer of reading its 8-bit weights and 16-bit cache, and of its multiply-adds.
"""

import subprocess
from pathlib import Path

from stoker.models import describe_model
from stoker.models.decoder import Attention


class HardwareLimit:
    def __init__(self, checkpoint, folder, threads, file_bytes=None):
        """With `file_bytes`, the weights take as many bits each as that file's do."""
        self._command = [folder / "limits", str(threads)]
        source = Path(__file__).with_name("limits.c")
        flags = ["-O2", "-march=native", "-pthread"]
        subprocess.run(["cc", *flags, source, "-o", self._command[0]], check=True)
        model = describe_model(checkpoint.config)
        self._head = model.head.size
        self._body = sum(w.size for w in model.weights if w not in (model.head, model.embedding))
        # For each key that a token sees. A 16-bit multiply-add costs two 8-bit ones.
        self._key_bytes = sum(4 * spec.num_kv_heads * spec.head_size for spec in model.cache_specs)
        attending = [layer for layer in model.layers if isinstance(layer.mixer, Attention)]
        self._key_work = sum(4 * layer.mixer.output.weight.shape[1] for layer in attending)
        self._last_layer = self._body // len(model.layers)
        self._weight_bytes = file_bytes / sum(w.size for w in model.weights) if file_bytes else 1
        self.rates = []

    def measure(self, num_prompts, input_len, output_len):
        output = subprocess.run(self._command, check=True, capture_output=True).stdout
        bytes_per_second, work_per_second = map(float, output.split())
        self.rates.append((bytes_per_second, work_per_second))

        def step(num_tokens, keys_each, keys_read):
            work = self._last_layer + self._head
            work += num_tokens * (self._body - self._last_layer + keys_each * self._key_work)
            read = (self._body + self._head) * self._weight_bytes
            read += num_prompts * keys_read * self._key_bytes
            return max(num_prompts * work / work_per_second, read / bytes_per_second)

        ttft = step(input_len, input_len / 2, 0)
        contexts = range(input_len + 1, input_len + output_len)
        return {"seconds": ttft + sum(step(1, keys, keys) for keys in contexts), "ttft": ttft}
