"""What a model can do, as its tokenizer and chat template show it."""

from contextlib import suppress

from stoker.multimodal.placement import ImageSupport
from stoker.protocol.errors import RequestError
from stoker.protocol.model_host import ModelDescription
from stoker.protocol.stored import StoredModel
from stoker.text.renderer import Renderer


def describe(stored: StoredModel, renderer: Renderer) -> ModelDescription:
    if stored.task != "generate":
        return ModelDescription(stored, capabilities=("embedding",) * (stored.task == "embed"))
    template, fills = renderer.template, False
    with suppress(RequestError):
        fills = renderer.infill is not None
    abilities = {
        "completion": True,
        "tools": template.shows_tools,
        "insert": fills,
        "vision": isinstance(renderer.images, ImageSupport),
        "thinking": renderer.dialect.reasoning is not None,
    }
    capabilities = tuple(name for name, has_it in abilities.items() if has_it)
    return ModelDescription(stored, template.sources.get("default", ""), capabilities)
