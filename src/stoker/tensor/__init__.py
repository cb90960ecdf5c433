"""Tensor models: KServe v2 over HTTP and gRPC, Triton's model repositories, and Triton itself.

Other packages use only the names below. Each is imported when it is first used, since protobuf and
gRPC are slow to import, and a server of language models needs neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "Catalogue": "catalogue",
    "REGISTERED_MODELS": "functions",
    "register_model": "functions",
    "kserve_service": "kserve.grpc_service",
    "KServeRoutes": "kserve.http",
    "MODEL_PATH": "kserve.service",
    "KServe": "kserve.service",
    "Repository": "repository.loader",
    "Position": "sequence_controls",
    "idle_seconds": "sequence_controls",
    "TritonWorker": "triton",
    "TensorWorker": "worker",
    "tensor_routes": "worker_routes",
}

if TYPE_CHECKING:
    from stoker.tensor.catalogue import Catalogue as Catalogue
    from stoker.tensor.functions import REGISTERED_MODELS as REGISTERED_MODELS
    from stoker.tensor.functions import register_model as register_model
    from stoker.tensor.kserve.grpc_service import kserve_service as kserve_service
    from stoker.tensor.kserve.http import KServeRoutes as KServeRoutes
    from stoker.tensor.kserve.service import MODEL_PATH as MODEL_PATH
    from stoker.tensor.kserve.service import KServe as KServe
    from stoker.tensor.repository.loader import Repository as Repository
    from stoker.tensor.sequence_controls import Position as Position
    from stoker.tensor.sequence_controls import idle_seconds as idle_seconds
    from stoker.tensor.triton import TritonWorker as TritonWorker
    from stoker.tensor.worker import TensorWorker as TensorWorker
    from stoker.tensor.worker_routes import tensor_routes as tensor_routes
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
