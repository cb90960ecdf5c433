"""Finds what a `$ref` points to, within one schema. Nothing is ever fetched."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from stoker.text.structured_outputs.json_schema.limits import UnenforceableError


class References:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._bases: dict[int, str] = {}  # by the id() of a schema that has a `$ref`

    def target(self, schema: Mapping[str, Any]) -> Any:
        try:
            named = self._named
            address, fragment = urldefrag(_join(self._bases[id(schema)], schema["$ref"]))
            if fragment and not fragment.startswith("/"):
                return named[f"{address}#{fragment}"]
            target = named[address]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise UnenforceableError(f"it refers to {schema['$ref']!r}, which it lacks") from None
        return target

    @cached_property
    def _named(self) -> dict[str, Any]:
        """The schemas that have an address or an anchor."""
        id_key = "id" if "draft-04" in str(self._root.get("$schema")) else "$id"
        named, pending = {"": self._root}, [(self._root, "")]
        while pending:
            value, base = pending.pop()
            if isinstance(value, dict):
                if isinstance(own := value.get(id_key), str):
                    named.setdefault((address := _join(base, own)).removesuffix("#"), value)
                    if not own.startswith("#"):
                        named.setdefault(base := urldefrag(address).url, value)
                if isinstance(anchor := value.get("$anchor"), str):
                    named.setdefault(f"{base}#{anchor}", value)
                if "$ref" in value:
                    self._bases[id(value)] = base
                value = list(value.values())
            pending += ((each, base) for each in value if isinstance(each, dict | list))
        return named


def _join(base: str, reference: str) -> str:
    """urljoin alone would drop a base whose scheme it does not know, such as `urn:`."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)
