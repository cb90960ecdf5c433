"""Models' names as Ollama writes them: in any case, with or without `hf.co/` and `:latest`."""

from collections.abc import Iterable

DEFAULT_TAG = ":latest"


def with_tag(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else name + DEFAULT_TAG


def match_name(given: str, served: Iterable[str]) -> str | None:
    """The served name that is meant. One that is spelt exactly so comes first."""
    wanted, tagged = _plain(given), with_tag(given)
    alike = [name for name in served if _plain(name) == wanted]
    return min(alike, key=lambda name: (name != given, with_tag(name) != tagged), default=None)


def _plain(name: str) -> str:
    return name.lower().removeprefix("hf.co/").removesuffix(DEFAULT_TAG)
