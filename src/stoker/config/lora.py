"""The LoRA adapters that a server is told to serve."""

from dataclasses import dataclass

from stoker.protocol.errors import RequestError

_MAX_NAME_LENGTH, _MAX_PATH_LENGTH = 256, 4096


@dataclass(frozen=True)
class LoRAModule:
    """An entry of `--lora-modules`, with vLLM's keys."""

    name: str
    path: str  # a folder or a hub name
    base_model_name: str | None = None  # needed only to choose among several models

    def __post_init__(self) -> None:
        # Gateways read the names from one metric's label, with commas between them.
        if not _is_line(self.name, _MAX_NAME_LENGTH) or "," in self.name:
            raise RequestError(
                f"an adapter's name must have 1 to {_MAX_NAME_LENGTH} printable characters, and "
                "no comma",
                "lora_name",
            )
        if not _is_line(self.path, _MAX_PATH_LENGTH):
            raise RequestError(
                f"an adapter's path must have 1 to {_MAX_PATH_LENGTH} printable characters",
                "lora_path",
            )


def _is_line(text: object, max_length: int) -> bool:
    return isinstance(text, str) and 0 < len(text) <= max_length and text.isprintable()
