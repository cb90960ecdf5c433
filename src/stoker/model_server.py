"""`ModelServer`, which serves the functions given to `register_model` as tensor models."""

import atexit
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from stoker.config.server import ServerConfig
from stoker.entrypoints.membership import check_membership, joined
from stoker.entrypoints.server import Server
from stoker.protocol.errors import StokerError
from stoker.server.worker_routes import status_route
from stoker.tensor import REGISTERED_MODELS, TensorWorker
from stoker.utils.logs import set_up_logging
from stoker.utils.signals import until_signalled

logger = logging.getLogger(__name__)


@contextmanager
def _naming_port_arguments() -> Iterator[None]:
    """The error for a busy port advises a flag, which this caller does not have."""
    try:
        yield
    except StokerError as error:
        error.args = (
            str(error).replace(" --port", " port=").replace(" --grpc-port", " grpc_port="),
        )
        raise


class ModelServer:
    """Serves the models registered so far, or those of them that are named, over KServe v2.

    `run` blocks. `start`, or a `with` block, serves in the background. With `router`, it joins that
    router using `admin_key` or else `fleet_key` (defaults: STOKER_ADMIN_KEY, STOKER_FLEET_KEY), and
    leaves it on exit. With `discover`, an etcd:// URL, it registers there for routers to find. With
    either, the default port is a free one, and else 8000. `advertise_url` is its address as routers
    see it. Web pages of `allowed_origins` may use it.
    """

    def __init__(
        self,
        models: Iterable[str] | None = None,
        *,
        host: str = "127.0.0.1",
        port: int | None = None,
        grpc_port: int | None = None,
        api_key: str | None = None,
        fleet_key: str | None = None,
        allowed_origins: Iterable[str] = (),
        router: str | None = None,
        admin_key: str | None = None,
        discover: str | None = None,
        advertise_url: str | None = None,
        shutdown_timeout: float = ServerConfig.shutdown_timeout,
        stuck_timeout: float = ServerConfig.stuck_timeout,
        ssl_certfile: str | None = None,
        ssl_keyfile: str | None = None,
        ssl_ca_certs: str | None = None,
        ssl_cert_reqs: int = 0,
    ) -> None:
        names = (
            [models]
            if isinstance(models, str)
            else list(REGISTERED_MODELS if models is None else models)
        )
        if unknown := [name for name in names if name not in REGISTERED_MODELS]:
            raise StokerError(f"no model named {unknown[0]!r} has been registered")
        if not names:
            raise StokerError("there is no model to serve; call stoker.register_model first")
        self._models = {name: REGISTERED_MODELS[name] for name in names}
        self._config = ServerConfig(
            host=host,
            port=(0 if router or discover else 8000) if port is None else port,
            grpc_port=grpc_port,
            api_keys=() if api_key is None else (api_key,),
            fleet_key=os.environ.get("STOKER_FLEET_KEY") if fleet_key is None else fleet_key,
            allowed_origins=(
                (allowed_origins,) if isinstance(allowed_origins, str) else tuple(allowed_origins)
            ),
            router=router,
            admin_key=admin_key or (os.environ.get("STOKER_ADMIN_KEY") if router else None),
            discover=discover,
            advertise_url=advertise_url,
            shutdown_timeout=shutdown_timeout,
            stuck_timeout=stuck_timeout,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
            ssl_ca_certs=ssl_ca_certs,
            ssl_cert_reqs=ssl_cert_reqs,
        )
        check_membership(self._config)
        self._running: ExitStack | None = None
        self.url: str | None = None  # this and grpc_address are set once it has started
        self.grpc_address: str | None = None

    def start(self) -> Self:
        """Returns once the models answer, through a router that it joins too."""
        if self._running is not None:
            raise StokerError("the server is running already")
        server, worker = Server(self._config), TensorWorker()
        server.add_tensor_worker(worker)
        server.app.include_router(status_route(None, worker))
        with ExitStack() as stack:
            with _naming_port_arguments():
                self._http = http = stack.enter_context(server.listen())
            http.run(self._install(worker))
            stack.enter_context(joined(self._config, http.url))
            self._running = stack.pop_all()
        atexit.register(self.stop)
        self.url, self.grpc_address = http.url, server.grpc_address
        logger.info("Serving %s at %s", ", ".join(self._models), self.url)
        return self

    def stop(self) -> None:
        """Leaves its routers, and gives running requests up to `shutdown_timeout` seconds."""
        atexit.unregister(self.stop)
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def run(self) -> None:
        """Serves until Ctrl-C or SIGTERM, and logs to stderr unless logging has been set up."""
        if not logging.getLogger().handlers:
            set_up_logging()
        with until_signalled(), self:
            self._http.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _install(self, worker: TensorWorker) -> None:
        for name, definition in self._models.items():
            model = definition.instantiate()
            await worker.install(name, {model.info.version: model})
        worker.is_loading = False
