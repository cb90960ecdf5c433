"""From a checkpoint's tensor names to a model's. Each family states its own rules."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from stoker.checkpoint.views import Index, View, Views

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Renames = tuple[tuple[str, str], ...]  # regular expressions and their replacements, applied in turn
# From a stack of all experts' projections, an expert, a part and the number of parts in the stack
# (gate and up, or down alone), to that one projection as `[out, in]`.
Unstack = Callable[[View, int, int, int], View]

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


def consecutive_parts(view: View, expert: int, part: int, num_parts: int) -> View:
    """Unstacks `[experts, out, in]`, where all rows of the gate come before those of up."""
    size = view.shape[1] // num_parts

    def read(index: Index) -> NDArray[Any]:
        rows = slice(part * size + index[0].start, part * size + index[0].stop)
        values: NDArray[Any] = view.read((slice(expert, expert + 1), rows))[0]
        return values

    return View(view.dtype, (size, *view.shape[2:]), read, view.bits)


@dataclass(frozen=True)
class WeightsMapper:
    """Renames tensors, and splits stacked experts into `experts.N.{gate,up,down}_proj`."""

    renames: Renames = ()
    unstack: Unstack = consecutive_parts
    ties_head: bool = False

    def __call__(self, views: Views) -> Views:
        """A tensor that is already stored under the model's name wins."""
        renamed = {self._rename(name): view for name, view in views.items()}
        mapped = dict(self._single_experts(renamed)) | renamed | views
        # Of two tied tensors, safetensors' own `save_model` keeps only the head.
        if self.ties_head and EMBEDDING not in mapped and HEAD in mapped:
            mapped[EMBEDDING] = mapped.pop(HEAD)
        return mapped

    def _rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def _single_experts(self, views: Views) -> Iterator[tuple[str, View]]:
        for name, view in views.items():
            if not (match := _STACKED.fullmatch(name)) or len(view.shape) != (2 if match[3] else 3):
                continue
            parts, suffix = match[2].split("_"), "bias" if match[3] else "weight"
            for expert in range(view.shape[0]):
                for at, part in enumerate(parts):
                    single = self.unstack(view, expert, at, len(parts))
                    yield f"{match[1]}.{expert}.{part}_proj.{suffix}", single
