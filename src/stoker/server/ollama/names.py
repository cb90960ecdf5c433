"""The names that models are listed under, and the model that a request's name stands for."""

from collections.abc import Collection

from stoker.protocol.errors import UnknownModelError
from stoker.protocol.generator import Generator, ModelCard
from stoker.protocol.model_names import match_name, with_tag


def listed_name(name: str, served: Collection[str]) -> str:
    """The name with a tag, unless that would be another model's."""
    return name if with_tag(name) in served else with_tag(name)


def find_model(generator: Generator, given: str | None) -> ModelCard:
    try:
        return generator.model(given)
    except UnknownModelError:
        if name := match_name(given or "", (card.name for card in generator.models())):
            return generator.model(name)
        raise
