"""vLLM's routes that load and unload LoRA adapters while a worker serves."""

from collections.abc import Callable
from typing import ClassVar, Protocol

from fastapi import APIRouter
from starlette.responses import PlainTextResponse, Response

from stoker.config.lora import LoRAModule
from stoker.protocol.errors import StokerError
from stoker.server.json_routes import json_router
from stoker.server.validation import Body

_LOAD_PATH, _UNLOAD_PATH = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class AdapterControl(Protocol):
    async def load_adapter(self, module: LoRAModule, replaces: bool) -> None: ...

    def unload_adapter(self, name: str) -> None: ...


class LoadAdapterBody(Body):
    # It tells the layouts of experts' adapters apart, and those are refused in either.
    ignored: ClassVar = {"is_3d_lora_weight"}

    lora_name: str
    lora_path: str
    load_inplace: bool = False
    base_model_name: str | None = None


class UnloadAdapterBody(Body):
    ignored: ClassVar = {"lora_int_id", "lora_path"}

    lora_name: str


def lora_routes(control: AdapterControl) -> APIRouter:
    router = json_router()

    @router.post(_LOAD_PATH, response_class=PlainTextResponse)
    async def load_lora_adapter(body: LoadAdapterBody) -> Response:
        """Loads a LoRA adapter. It needs `--allow-runtime-lora-updating`."""
        module = LoRAModule(body.lora_name, body.lora_path, body.base_model_name)
        await control.load_adapter(module, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{module.name}' added successfully.")

    @router.post(_UNLOAD_PATH, response_class=PlainTextResponse)
    async def unload_lora_adapter(body: UnloadAdapterBody) -> Response:
        """Unloads a LoRA adapter, whose running requests go on. It needs the same flag."""
        control.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    return router


def closed_lora_routes(refusal: Callable[[], StokerError]) -> APIRouter:
    """Says why they cannot be used, where a bare 404 would not."""
    router = APIRouter(include_in_schema=False)

    @router.post(_LOAD_PATH)
    @router.post(_UNLOAD_PATH)
    async def refuse() -> Response:
        raise refusal()

    return router
