"""What a back end that was written for release 0.1 imports, under the names that it had then.

Nothing in Stoker uses these names. The old modules exist only as aliases, made on first import.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol

# Each old module, and those that now hold its contents. "" is a package with no contents.
_MODULES = {
    "core": "",
    "core.arrays": "protocol.arrays",
    "core.backend": "backends.base models.cache_specs",
    "core.config": "config.engine",
    "core.draw": "backends.sampling",
    "core.errors": "protocol.errors",
    "core.logits": "backends.logits",
    "backends.dynamic": "backends.base",
    "backends.host_logits": "backends.logits",
    "checkpoint.source": "checkpoint.loader",
    "checkpoint.tensors": "checkpoint.weights models.weights_mapper",
    "host": "utils.host",
}
_NAMES = {
    "Checkpoint": "SafetensorsCheckpoint",
    "Draw": "SamplingInput",
    "Edit": "LogitsProcessors",
    "Kind": "CacheGroup",
    "PerKind": "PerGroup",
    "Score": "RowLogprobs",
    "ScoreQuery": "LogprobsQuery",
    "apply_edit": "apply_processors",
    "draw_tokens": "sample_tokens",
    "fastest_draw": "fastest_sampler",
}


class _Aliases:
    """An import finder and loader. It is asked last, so it never hides a real module."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "stoker" or old not in _MODULES:
            return None
        return ModuleSpec(name, self, is_package=not _MODULES[old])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for home in _MODULES[module.__name__.removeprefix("stoker.")].split():
            found = vars(_module(home))
            names |= {name: value for name, value in found.items() if not name.startswith("_")}
        names |= {old: names[new] for old, new in _NAMES.items() if new in names}
        if "HostLogits" in names:
            names["Logits"], names["HostLogits"] = _released_logits(names["HostLogits"])
        if "Tensors" in names:
            names["Tensors"] = _released_tensors(names["Tensors"])


def install_aliases() -> None:
    sys.meta_path.append(_Aliases())


def _released_logits(host_logits: Any) -> tuple[type, type]:
    """`Logits` and `HostLogits`, whose `sample` and `logprobs` were `draw` and `score`."""

    class Logits(Protocol):
        def draw(self, draws: Sequence[Any], edits: Sequence[Any] = ()) -> Any: ...
        def score(self, queries: Sequence[Any]) -> Any: ...
        def to_array(self) -> Any: ...

    class HostLogits:
        def __init__(self, values: Any, draw: Any = None) -> None:
            self._logits = host_logits(values) if draw is None else host_logits(values, draw)

        def draw(self, draws: Sequence[Any], edits: Sequence[Any] = ()) -> Any:
            return self._logits.sample(draws, edits)

        def score(self, queries: Sequence[Any]) -> Any:
            return self._logits.logprobs(queries)

        def to_array(self) -> Any:
            return self._logits.to_array()

    return Logits, HostLogits


def _released_tensors(tensors: Any) -> type:
    """`Tensors`, which took a folder and knew every family's names."""

    class Tensors(tensors):  # type: ignore[misc]
        def __init__(self, folder: object, is_quiet: bool = False) -> None:
            checkpoint = _module("checkpoint.loader").locate(str(folder))
            model = _module("models").describe_decoder(checkpoint.config)
            self.__dict__ = vars(checkpoint.tensors(model.weights_mapper))

    return Tensors


def _module(name: str) -> Any:
    """Imported late, since this module is below all others."""
    return import_module(f"stoker.{name}")


def load_adapted(load: Any, config: Any, checkpoint: Any, model: Any, *rest: int) -> Any:
    """Loads a back end from an entry point, which may expect every model to end in `logits`."""
    if model.head is None:
        size, weights = model.output_size, _module("checkpoint.weights")
        identity = weights.Computed(
            "identity",
            (size, size),
            role=weights.Role.EMBEDDING,
            compute=lambda _, start, count: import_module("numpy").eye(count, size, start, "f4"),
        )
        model = replace(model, head=identity, logit_scale=1, logit_cap=None)
    try:
        backend = load(config, checkpoint, model, *rest)
    except AttributeError as error:
        if error.name not in vars(_module("models.ops").Ops):
            raise
        raise _module("protocol.errors").StokerError(
            f"the back end {config.backend} lacks the op {error.name}, which this model needs"
        ) from None
    return _AdaptedBackend(backend, config.max_num_batched_tokens)


class _AdaptedBackend:
    """Supplies `step_tokens` and `accelerator`, and the present names for the methods of logits."""

    def __init__(self, backend: Any, step_tokens: int) -> None:
        self._backend = backend
        self.step_tokens = getattr(backend, "step_tokens", step_tokens)
        self.accelerator = getattr(backend, "accelerator", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def forward(self, batch: Any) -> Any:
        logits = self._backend.forward(batch)
        return _AdaptedLogits(logits) if hasattr(logits, "draw") else logits


class _AdaptedLogits:
    def __init__(self, logits: Any) -> None:
        self.sample, self.logprobs, self.to_array = logits.draw, logits.score, logits.to_array
