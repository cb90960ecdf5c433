"""Finds a model in Ollama's store by its name there, and reads its layers."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from stoker.protocol.errors import StokerError

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of the service that Linux installs get

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"  # what a name may leave out
_NAME = re.compile(
    r"(?:(?:(?:\w+://)?(\w[\w.:-]{0,349})/)?(\w[\w-]{0,79})/)?(\w[\w.-]{0,79})(?::(\w[\w.-]{0,79}))?",
    re.ASCII,
)
_MEDIA_TYPE = "application/vnd.ollama.image."
_MAX_TEXT_BYTES = 2**24

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Modelfile:
    """What a manifest says beside the weights."""

    system: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    template: str = ""  # in Go's template language
    has_own_template: bool = False  # it is known to replace that of the model it was made from


class OllamaModel(NamedTuple):
    weights: Path
    projector: Path | None
    adapters: list[Path]
    modelfile: Modelfile
    license: str
    size: int
    digest: str


class _Layer(msgspec.Struct, rename={"kind": "mediaType", "parent": "from"}):
    kind: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256[:-][0-9a-fA-F]{64}$")]
    size: int
    parent: str = ""  # the model that it was inherited from, or the blob that it was read from


class _Layers(msgspec.Struct):
    config: _Layer
    layers: list[_Layer] | None = None


class Manifest(NamedTuple):
    name: str  # as `ollama list` shows it
    path: Path

    def read(self) -> OllamaModel:
        """Raises StokerError for one that is damaged, incomplete, or has no GGUF weights."""
        text = self._bytes(self.path)
        manifest = self._decode(text, _Layers, "manifest")
        layers: dict[str, list[_Layer]] = {}
        for layer in manifest.layers or ():
            layers.setdefault(layer.kind.removeprefix(_MEDIA_TYPE), []).append(layer)
        if "model" not in layers:
            what = "in its format for MLX" if "tensor" in layers else "in its cloud, or absent"
            raise StokerError(f"{self.name} has no GGUF weights: Ollama has them {what}")

        def texts(*kinds: str) -> list[str]:
            own = (layer for kind in kinds for layer in layers.get(kind, ()))
            return [self._bytes(self._blob(each)).decode(errors="replace") for each in own]

        def last(*kinds: str) -> str:
            return ["", *texts(*kinds)][-1]

        weights = layers["model"][-1]
        is_derived = bool(weights.parent) and "sha256" not in weights.parent
        modelfile = Modelfile(
            last("system"),
            self._decode(last("messages") or "[]", list[dict[str, Any]], "messages"),
            self._decode(last("params") or "{}", dict[str, Any], "parameters"),
            last("prompt", "template"),
            is_derived and any(not each.parent for each in layers.get("template", ())),
        )
        return OllamaModel(
            self._blob(weights),
            next(map(self._blob, layers.get("projector", ())), None),
            list(map(self._blob, layers.get("adapter", ()))),
            modelfile,
            "\n".join(texts("license")),
            sum(layer.size for layer in (manifest.config, *(manifest.layers or ()))),
            sha256(text).hexdigest(),
        )

    def _blob(self, layer: _Layer) -> Path:
        path = self.path.parents[4] / "blobs" / layer.digest.replace(":", "-")
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            size = -1
        except OSError as error:
            raise StokerError(f"{self.name}: cannot read {path}: {error.strerror}") from None
        if size < layer.size:
            raise StokerError(f"{self.name} is incomplete: {path} is missing or cut off")
        return path

    def _bytes(self, path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_TEXT_BYTES + 1)
        except OSError as error:
            raise StokerError(f"{self.name}: cannot read {path}: {error.strerror}") from None
        if len(data) > _MAX_TEXT_BYTES:
            raise StokerError(f"{self.name}: {path} is larger than {_MAX_TEXT_BYTES} bytes")
        return data

    def _decode(self, text: bytes | str, kind: type[_Value], what: str) -> _Value:
        try:
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise StokerError(
                f"{self.name} has damaged {what} in Ollama's store: {error}"
            ) from None


def store_folders() -> list[Path]:
    # os.path, because Path's method raises where there is no home folder.
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(given)).absolute()]  # noqa: PTH111
    return [Path(os.path.expanduser("~/.ollama/models")).absolute(), SERVICE_STORE]  # noqa: PTH111


def locked_folders() -> list[Path]:
    """The stores that this user may not read."""
    locked = []
    for folder in store_folders():
        try:
            os.scandir(folder / "manifests").close()
        except OSError as error:
            locked += [folder] * isinstance(error, PermissionError)
    return locked


def manifests() -> list[Manifest]:
    """Of two that differ only in case or in their store, the first."""
    found: dict[str, Manifest] = {}
    for manifest in _all_manifests():
        found.setdefault(manifest.name.lower(), manifest)
    return list(found.values())


def find_manifest(name: str) -> Manifest | None:
    """As in Ollama, case is ignored, and the tag is `latest` unless it is given."""
    if (match := _NAME.fullmatch(name)) is None:
        return None
    host, namespace, model, tag = match.groups()
    wanted = _shortest(host or _HOST, namespace or _NAMESPACE, model, tag or _TAG)
    own = [each for each in _all_manifests() if each.name.lower() == wanted.lower()]
    return min(own, key=lambda each: each.name != wanted, default=None)


def ollama_hint(name: str) -> str:
    """To add to the error for a name that is nowhere, and may have been meant as Ollama's."""
    start = name.partition(":")[0].lower() + ":"
    if others := [each.name for each in manifests() if each.name.lower().startswith(start)]:
        return f"; Ollama's store has {', '.join(others)}"
    if locked := locked_folders():
        return f"; this user may not read Ollama's store in {locked[0]}"
    return ""


def _all_manifests() -> Iterator[Manifest]:
    for folder in store_folders():
        with suppress(OSError):
            for path in sorted(folder.glob("manifests/*/*/*/*")):
                name = _shortest(*path.parts[-4:])
                if _NAME.fullmatch(name) and path.is_file():
                    yield Manifest(name, path)


def _shortest(host: str, namespace: str, model: str, tag: str) -> str:
    if host.lower() != _HOST:
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{namespace}/" * (namespace.lower() != _NAMESPACE) + f"{model}:{tag}"
