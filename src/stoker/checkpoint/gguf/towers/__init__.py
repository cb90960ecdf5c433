"""For each of llama.cpp's projector types, a function that undoes what its converter did."""

from collections.abc import Callable

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.towers import gemma4, pixtral, qwen, siglip
from stoker.checkpoint.gguf.towers.tower import Tower
from stoker.checkpoint.gguf.translation import Translation
from stoker.checkpoint.views import Views
from stoker.protocol.errors import StokerError

# With the architectures of the language models that each is made for.
PROJECTORS: dict[str, tuple[Callable[[Tower], None], tuple[str, ...]]] = {
    "gemma3": (siglip.gemma3, ("gemma3",)),
    "gemma4uv": (gemma4.gemma4_unified, ("gemma4",)),
    "gemma4v": (gemma4.gemma4, ("gemma4",)),
    "idefics3": (siglip.idefics3, ("llama",)),
    "pixtral": (pixtral.mistral3, ("llama", "mistral3")),
    "qwen3vl_merger": (qwen.qwen3_vl, tuple(qwen.FAMILIES)),
}
AUDIO_PREFIXES = ("a.", "mm.a.")  # of the tensors of an audio tower in the same file


def projector_type(metadata: Metadata, origin: str) -> str:
    """Refuses a file that is not a supported vision tower."""
    if (architecture := metadata.text("general.architecture")) != "clip":
        raise StokerError(f"{origin} is not an mmproj file: its architecture is {architecture!r}")
    if not metadata.flag("clip.has_vision_encoder"):
        raise StokerError(f"{origin} holds no vision tower")
    # A file with audio has a type for each tower. The earliest LLaVA files name none.
    kind = metadata.text("clip.vision.projector_type", metadata.text("clip.projector_type", "mlp"))
    if kind not in PROJECTORS:
        raise StokerError(
            f"{origin}: the projector type {kind!r} is not supported; "
            f"the supported ones are {', '.join(PROJECTORS)}"
        )
    return kind


def translate_tower(model: Translation, metadata: Metadata, stored: Views, origin: str) -> Tower:
    """Also makes `model` the text part of a vision model, so it is of no use if this fails."""
    kind = projector_type(metadata, origin)
    translate, architectures = PROJECTORS[kind]
    tower = Tower(model, metadata, stored, origin)
    if model.architecture not in architectures:
        raise tower.mismatch(
            f"a {kind} projector is for the architecture {' or '.join(architectures)}, "
            f"not {model.architecture}"
        )
    if model.settings.natural("pooling_type", 0):
        raise tower.error("images are not supported in an embedder or a reranker")
    translate(tower)
    if unused := next(iter(tower.stored), None):
        raise tower.error(f"the tensor {unused} is not supported in a {kind} projector")
    return tower
