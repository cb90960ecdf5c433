"""Loads a repository's models into a worker, and unloads them."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from stoker.protocol.errors import ModelNotReadyError, StokerError, first_line
from stoker.tensor.call import Runner
from stoker.tensor.catalogue import Catalogue
from stoker.tensor.kserve.protos import ModelConfig, config_pb
from stoker.tensor.model import TensorModel
from stoker.tensor.repository import layout
from stoker.tensor.repository.checks import check_supported, finish_config
from stoker.tensor.repository.ensemble import CONCURRENT_CALLS, EnsembleRunner, step_version
from stoker.tensor.repository.graphs.loader import load_graph
from stoker.tensor.repository.python_backend.runner import start_python_model
from stoker.tensor.worker import TensorWorker, Versions

logger = logging.getLogger(__name__)


class Repository:
    """Loads one model at a time. Only for the event loop."""

    def __init__(self, path: Path, worker: TensorWorker, threads: int, queue_size: int) -> None:
        folders = layout.model_folders(path)
        if (path / layout.CONFIG_FILE).exists() or (
            folders and all(map(_is_version, folders.values()))
        ):
            raise StokerError(f"{path} is one model's folder; give the folder that holds it")
        self._path = path.absolute()
        self._worker = worker
        self._queue_size = queue_size
        self._threads = threads
        self._lock = asyncio.Lock()

    async def start(self, names: Iterable[str]) -> None:
        """Loads `names`, or all for `*`. A model that fails is unavailable; the others serve."""
        folders = layout.model_folders(self._path)
        wanted = list(folders if "*" in names else names)
        if unknown := set(wanted) - folders.keys():
            raise StokerError(f"{self._path} has no model {min(unknown)!r}")
        async with self._lock:
            for name in folders:
                await self._worker.install(name, {"": "it has not been loaded"})
            tried: set[str] = set()
            for name in wanted:
                if name not in tried:
                    await self._load(name, tried)
        self._worker.is_loading = False

    async def load(self, name: str) -> None:
        async with self._lock:
            if name not in layout.model_folders(self._path):
                raise ModelNotReadyError(f"the repository has no model {name!r}")
            if failure := await self._load(name, set()):
                raise StokerError(f"the model {name!r} cannot be loaded: {failure}")

    async def unload(self, name: str) -> None:
        async with self._lock:
            versions = [state.version for state in self._worker.states() if state.name == name]
            if self._is_ready(name):
                await self._worker.install(name, dict.fromkeys(versions, "unloaded"))
                logger.info("Unloaded %s", name)

    def _is_ready(self, name: str) -> bool:
        return any(state.name == name and state.info for state in self._worker.states())

    async def _load(self, name: str, tried: set[str]) -> str | None:
        """Loads a model, or returns why it cannot, in which case its old versions stay."""
        tried.add(name)
        versions = await self._build(self._path / name, tried)
        failures = {version: each for version, each in versions.items() if isinstance(each, str)}
        for version, failure in failures.items():
            logger.warning("Cannot load %s: %s", f"{name} {version}".strip(), failure)
        built = {version: each for version, each in versions.items() if not isinstance(each, str)}
        if failures and self._is_ready(name):
            await asyncio.gather(*(model.close(0) for model in built.values()))
        else:
            await self._worker.install(name, versions)
            for version, model in built.items():
                logger.info("Loaded %s, version %s (%s)", name, version, model.info.platform)
        return next(iter(failures.values()), None)

    async def _build(self, folder: Path, tried: set[str]) -> Versions:
        try:
            written = layout.read_config(folder)
            numbers = layout.choose_versions(folder, written)
        except (StokerError, OSError) as error:
            return {"": first_line(error)}
        versions: dict[str, TensorModel | str] = {}
        for version in numbers:
            config = config_pb.ModelConfig()
            config.CopyFrom(written)
            try:
                versions[version] = await self._build_version(folder / version, config, tried)
            except Exception as error:
                if not isinstance(error, StokerError | OSError):
                    logger.exception("Loading %s failed", folder.name)
                versions[version] = first_line(error)
        return versions

    async def _build_version(
        self, folder: Path, config: ModelConfig, tried: set[str]
    ) -> TensorModel:
        layout.complete_backend(config, folder)
        check_supported(config)
        labels = layout.read_labels(folder.parent, config)
        runners: Sequence[Runner]
        if config.platform == "ensemble":
            runners = [await self._ensemble(config, tried)] * CONCURRENT_CALLS
        elif config.backend == "python":
            path = layout.model_file(config, folder)
            runners = await start_python_model(path, folder, config, self._worker)
        else:
            path = layout.model_file(config, folder)
            runners = await asyncio.to_thread(load_graph, path, config, self._threads)
        try:
            return TensorModel(
                config,
                folder.name,
                runners,
                labels,
                queue_size=self._queue_size,
                folder=folder.parent,
            )
        except StokerError:
            await asyncio.gather(*(runner.close() for runner in set(runners)))
            raise

    async def _ensemble(self, config: ModelConfig, tried: set[str]) -> EnsembleRunner:
        finish_config(config)
        steps = config.ensemble_scheduling.step
        present = layout.model_folders(self._path)
        for name in (step.model_name for step in steps):
            if name in present and name not in tried and not self._is_ready(name):
                await self._load(name, tried)
        if config.name in self._reachable(step.model_name for step in steps):
            raise StokerError("its steps lead back to itself")
        catalogue = Catalogue(self._worker.states())
        infos = [catalogue.find(step.model_name, step_version(step)) for step in steps]
        return EnsembleRunner(config, infos, self._worker)

    def _reachable(self, names: Iterable[str]) -> set[str]:
        """These models, and all that the loaded ensembles among them call."""
        found = set(names)
        for state in self._worker.states():
            if state.name in found and state.info and state.info.platform == "ensemble":
                steps = config_pb.ModelConfig.FromString(state.info.config).ensemble_scheduling.step
                found = found | self._reachable(step.model_name for step in steps)
        return found


def _is_version(folder: Path) -> bool:
    files = layout.MODEL_FILES.values()
    return folder.name.isdecimal() and any((folder / name).exists() for name in files)
