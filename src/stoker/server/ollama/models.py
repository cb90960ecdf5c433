"""Models as /api/tags, /api/ps and /api/show describe them, and the progress of /api/pull."""

import json
import time
from collections.abc import Collection
from hashlib import sha256
from typing import ClassVar

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.generator import ModelCard
from stoker.protocol.model_host import LoadedModel, ModelDescription
from stoker.protocol.stored import PullProgress, StoredModel
from stoker.server.ollama.names import listed_name
from stoker.server.ollama.response import timestamp
from stoker.server.validation import Body

_FOREVER_SECONDS = 2**63 / 1e9  # the longest duration that Ollama has, about 292 years


class _NamingBody(Body):
    model: str = ""
    name: str = ""  # the older spelling. Go's client sends both, one of them blank.

    @property
    def given_name(self) -> str:
        if not (self.model or self.name):
            raise RequestError("model is required", "model")
        return self.model or self.name


class OllamaShowBody(_NamingBody):
    # Nothing is run, so these change nothing that the caller does not know.
    ignored: ClassVar = Body.ignored | {"verbose", "system", "template", "options"}


class OllamaPullBody(_NamingBody):
    ignored: ClassVar = Body.ignored | {"insecure", "username", "password"}

    stream: bool = True


def tag_entry(model: StoredModel, served: Collection[str]) -> Json:
    name = listed_name(model.name, served)
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(model.modified),
        "size": model.size,
        # Ollama's CLI fails without one. A server behind a router may tell only a model's name.
        "digest": model.digest or sha256(model.name.encode()).hexdigest(),
        "details": _details(model),
    }


def process_entry(model: LoadedModel, served: Collection[str]) -> Json:
    entry = tag_entry(model.stored, served)
    del entry["modified_at"]
    never = time.time() + _FOREVER_SECONDS  # as Ollama has it, whose CLI then says "Forever"
    return entry | {
        "size": model.memory_bytes,
        "size_vram": model.accelerator_bytes,
        "expires_at": timestamp(min(model.expires_at or never, never)),
        "context_length": model.context_length or 0,
    }


def show_response(description: ModelDescription, card: ModelCard) -> Json:
    """Clients fit their prompts to the context length, so it is the one that is served."""
    model = description.stored
    family = model.family or "unknown"
    info = {
        "general.architecture": family,
        "general.basename": card.name.rpartition("/")[2],
        "general.parameter_count": model.num_parameters,
        f"{family}.context_length": card.max_model_len or model.context_length,
    }
    parameters = [
        (name, json.dumps(each, ensure_ascii=False))
        for name, value in model.parameters.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    modelfile = [f"FROM {card.name}", *(f"PARAMETER {name} {value}" for name, value in parameters)]
    modelfile += [f'SYSTEM """{model.system}"""'] * bool(model.system)
    optional = {
        "parameters": "\n".join(f"{name:30} {value}" for name, value in parameters),
        "system": model.system,
        "messages": model.messages,
        "license": model.license,
    }
    return {name: value for name, value in optional.items() if value} | {
        "modelfile": "\n".join(modelfile) + "\n",
        # Clients that know no capabilities look for .Tools and .Suffix in Ollama's own template.
        "template": model.template or description.template,
        "details": _details(model),
        "model_info": {name: value for name, value in info.items() if value},
        "capabilities": description.capabilities,
        "modified_at": timestamp(model.modified),
    }


def progress_entry(progress: PullProgress) -> Json:
    fields = {name: getattr(progress, name) for name in ("status", "digest", "total", "completed")}
    return {name: value for name, value in fields.items() if value is not None}


def _details(model: StoredModel) -> Json:
    return {
        "parent_model": "",
        "format": model.format,
        "family": model.family,
        "families": [model.family] if model.family else [],
        "parameter_size": model.parameter_size,
        "quantization_level": model.quantization,
    }
