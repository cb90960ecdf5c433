"""A set of loaded models as a Predictor."""

import asyncio
from collections.abc import AsyncGenerator, Mapping

from stoker.config.server import BUSY_STEP_FACTOR, ServerConfig
from stoker.protocol.errors import UnavailableError
from stoker.protocol.predictor import InferRequest, InferResponse, ModelInfo, ModelState, Statistics
from stoker.tensor.catalogue import Catalogue
from stoker.tensor.model import TensorModel

_UNLOAD_GRACE_SECONDS = 30

# By version: the model, or why it is unavailable. An empty version stands for all.
Versions = Mapping[str, TensorModel | str]


class TensorWorker:
    """Belongs to the event loop."""

    def __init__(self) -> None:
        self.is_loading = True
        self.stuck_timeout = ServerConfig.stuck_timeout  # a server sets its own
        self._entries: dict[str, Versions] = {}
        self._models: dict[tuple[str, str], TensorModel] = {}
        self._catalogue = Catalogue()
        self._retiring: set[TensorModel] = set()

    async def install(self, name: str, versions: Versions) -> None:
        """The versions that these replace finish their requests first."""
        replaced = {model for key, model in self._models.items() if key[0] == name}
        self._entries[name] = versions
        states, self._models = [], {}
        for each_name, each in self._entries.items():
            for version, model in each.items():
                if isinstance(model, str):
                    states.append(ModelState(each_name, version, reason=model))
                else:
                    states.append(ModelState(each_name, version, model.info))
                    self._models[each_name, version] = model
        self._catalogue = Catalogue(states)
        self._retiring |= replaced
        await asyncio.gather(*(model.close(_UNLOAD_GRACE_SECONDS) for model in replaced))
        self._retiring -= replaced

    def models(self) -> list[TensorModel]:
        return list(self._models.values())

    def abort(self) -> None:
        """Ends the requests in flight with an error."""
        for model in (*self.models(), *self._retiring):
            model.abort()

    async def close(self) -> None:
        await asyncio.gather(*(model.close(0) for model in (*self.models(), *self._retiring)))

    def check_alive(self) -> None:
        """Whether a user's model is at work cannot be seen, so it gets the time of a busy step."""
        for model in self._models.values():
            if (seconds := model.blocked_seconds) > BUSY_STEP_FACTOR * self.stuck_timeout:
                raise UnavailableError(
                    f"the model {model.info.name!r} is stuck: a batch has taken {seconds:.0f} s"
                )

    def check_health(self) -> None:
        self._check_loaded()
        self.check_alive()

    def states(self) -> list[ModelState]:
        return self._catalogue.states

    def info(self, name: str, version: str) -> ModelInfo:
        if info := self._catalogue.get(name, version):
            return info
        self._check_loaded()
        return self._catalogue.find(name, version)

    async def statistics(self, name: str, version: str) -> list[Statistics]:
        chosen = self._catalogue.select(name, version)
        return [self._models[info.name, info.version].statistics() for info in chosen]

    async def infer(self, request: InferRequest) -> InferResponse:
        return await self._model(request).infer(request)

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        return self._model(request).stream(request)

    def _check_loaded(self) -> None:
        if self.is_loading:
            raise UnavailableError("the models are still loading")

    def _model(self, request: InferRequest) -> TensorModel:
        return self._models[request.model, self.info(request.model, request.version).version]
