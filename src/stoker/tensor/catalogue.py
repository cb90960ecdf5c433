"""Finding a version of a tensor model by the name and the version that a client gives."""

from collections.abc import Iterable

from stoker.protocol.errors import ModelNotReadyError
from stoker.protocol.predictor import ModelInfo, ModelState


class Catalogue:
    def __init__(self, states: Iterable[ModelState] = ()) -> None:
        self.states = sorted(states, key=lambda state: (state.name, int(state.version or 0)))
        self._ready: dict[tuple[str, str], ModelInfo] = {}
        for state in self.states:
            if state.info is not None:  # the highest version comes last
                self._ready[state.name, state.version] = self._ready[state.name, ""] = state.info

    def get(self, name: str, version: str) -> ModelInfo | None:
        return self._ready.get((name, version))

    def find(self, name: str, version: str) -> ModelInfo:
        if info := self._ready.get((name, version)):
            return info
        known = [state for state in self.states if state.name == name]
        if not known:
            raise ModelNotReadyError(f"there is no model {name!r}")
        for state in reversed(known):
            if not version or state.version in ("", version):
                raise ModelNotReadyError(f"the model {name!r} is unavailable: {state.reason}")
        raise ModelNotReadyError(f"the model {name!r} has no version {version!r}")

    def select(self, name: str, version: str) -> list[ModelInfo]:
        """The ready versions that match, where an empty name or version matches all."""
        if name:
            self.find(name, version)
        return [
            state.info
            for state in self.states
            if state.info and name in ("", state.name) and version in ("", state.version)
        ]
