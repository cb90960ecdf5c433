"""What is known of a model on disk without loading it, and of a download under way."""

from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.protocol.generator import Task


@dataclass(frozen=True)
class StoredModel:
    name: str  # what `locate` opens. One in Ollama's store has its tag, as in llama3.2:latest
    store: Literal["hub", "ollama"] = "hub"
    size: int = 0  # bytes on disk
    modified: float = 0.0  # Unix time
    digest: str = ""  # 64 hex digits that change with the files; Ollama's own for its models
    format: str = "safetensors"  # or gguf, or openvino
    family: str = ""  # config.json's model_type, or a GGUF file's architecture
    num_parameters: int = 0  # 0 if unknown
    quantization: str = ""  # such as BF16, Q4_K_M or AWQ; empty if unknown
    task: Task = "generate"
    context_length: int | None = None  # the most that the model was trained for
    has_vision: bool = False
    # The rest come from an Ollama manifest, and are for showing: a model that is loaded from one
    # applies its system prompt, messages and parameters itself, on every API.
    system: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # by Ollama's names, such as num_ctx
    messages: list[dict[str, Any]] = field(default_factory=list)
    template: str = ""  # in Go's template language
    license: str = ""

    @property
    def parameter_size(self) -> str:
        """As Ollama writes it, such as 134.52M or 3.2B. Empty if unknown."""
        count = self.num_parameters
        for unit, scale, digits in ("B", 1e9, 1), ("M", 1e6, 2), ("K", 1e3, 0):
            if count >= scale:
                return f"{count / scale:.{digits if count % scale else 0}f}{unit}"
        return str(count or "")


@dataclass(frozen=True)
class PullProgress:
    """As Ollama's. A file's events have the last four fields, and the last status is "success"."""

    status: str
    digest: str | None = None
    total: int | None = None  # bytes
    completed: int | None = None
    file: str | None = None  # its name in the repository
