"""Models' names as Ollama's clients write them: in any case, and with or without `:latest`."""

from collections.abc import Collection, Iterable

from stoker.protocol.errors import UnknownModelError
from stoker.protocol.generator import Generator, ModelCard

DEFAULT_TAG = ":latest"


def with_tag(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else name + DEFAULT_TAG


def listed_name(name: str, served: Collection[str]) -> str:
    """The name with a tag, unless that would be another model's."""
    return name if with_tag(name) in served else with_tag(name)


def match_name(given: str, served: Iterable[str]) -> str | None:
    """The served name that is meant. One that is spelt exactly so comes first."""
    wanted = with_tag(given)
    alike = [name for name in served if with_tag(name).lower() == wanted.lower()]
    return min(alike, key=lambda name: (name != given, with_tag(name) != wanted), default=None)


def find_model(generator: Generator, given: str | None) -> ModelCard:
    try:
        return generator.model(given)
    except UnknownModelError:
        if name := match_name(given or "", (card.name for card in generator.models())):
            return generator.model(name)
        raise
