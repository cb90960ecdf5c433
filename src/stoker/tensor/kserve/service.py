"""What KServe's HTTP routes and gRPC methods share: their answers, in the shape of the JSON."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from stoker.protocol.client_json import Json
from stoker.protocol.errors import ForbiddenError, RequestError, StokerError
from stoker.protocol.predictor import (
    InferRequest,
    InferResponse,
    ModelControl,
    Predictor,
    TensorSpec,
)
from stoker.server.middleware.health import Health
from stoker.version import VERSION

MODEL_PATH = r"/v2/models/(?P<name>.+?)(?:/versions/(?P<version>[^/]+))?"  # a regex

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
]


class KServe:
    def __init__(self, predictor: Predictor, control: ModelControl | None = None) -> None:
        """Without `control`, clients cannot load or unload models."""
        self.predictor = predictor
        self.health = Health()  # a server puts its own here
        self._control = control

    def server_metadata(self) -> Json:
        return {"name": "stoker", "version": VERSION, "extensions": _EXTENSIONS}

    def is_live(self) -> bool:
        try:
            self.health.check_alive()
        except StokerError:
            return False
        return True

    def is_ready(self, name: str | None = None, version: str = "") -> bool:
        """Whether the server is ready, or with `name`, whether that model is."""
        try:
            self.health.check_open()
            self.predictor.check_health() if name is None else self.predictor.info(name, version)
        except StokerError:
            return False
        return name is not None or self.is_live()

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """Runs one request of a gRPC stream. A shutdown waits for these, not for the stream."""
        self.health.check_open()
        self.health.num_running += 1
        try:
            async with aclosing(self.predictor.stream(request)) as responses:
                async for response in responses:
                    yield response
        finally:
            self.health.num_running -= 1

    def model_metadata(self, name: str, version: str) -> Json:
        info = self.predictor.info(name, version)
        ready = (state for state in self.predictor.states() if state.name == name and state.info)
        return {
            "name": name,
            "versions": [version] if version else [state.version for state in ready],
            "platform": info.platform,
            "inputs": list(map(_tensor_metadata, info.inputs)),
            "outputs": list(map(_tensor_metadata, info.outputs)),
        }

    def index(self, only_ready: bool) -> list[Json]:
        entries = (
            {
                "name": state.name,
                "version": state.version,
                "state": "READY" if state.info else "UNAVAILABLE",
                "reason": state.reason,
            }
            for state in self.predictor.states()
            if state.info or not only_ready
        )
        return [{key: value for key, value in entry.items() if value} for entry in entries]

    async def load(self, name: str, parameters: Iterable[str]) -> None:
        control = self._allowed_control()
        if given := sorted(parameters):  # `config` and `file:` would let a client run its own code
            raise RequestError(
                f"the parameter {given[0]!r} is not accepted: models load only from the repository"
            )
        await control.load(name)

    async def unload(self, name: str, unload_dependents: object) -> None:
        control = self._allowed_control()
        if unload_dependents:
            raise RequestError("unload_dependents is not supported; unload each model by name")
        await control.unload(name)

    def _allowed_control(self) -> ModelControl:
        if self._control is None:
            raise ForbiddenError(
                "loading and unloading models is off; `stoker serve` allows it with "
                "--model-control-mode explicit"
            )
        return self._control


def _tensor_metadata(spec: TensorSpec) -> Json:
    return {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape}
