"""The settings of a server that loads models when they are asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.protocol.errors import StokerError

DEFAULT_MAX_LOADED_MODELS = 3
DEFAULT_KEEP_ALIVE_MINUTES = 5


@dataclass(frozen=True)
class ModelSettings:
    """What the config file says of one model, over the server's own settings."""

    engine: EngineConfig  # its `model` is a folder, a file, or the name of a stored model
    adapters: tuple[LoRAModule, ...] = ()
    keep_alive: float | None = None  # None: the server's
    own_flags: frozenset[str] = frozenset()  # those that its section sets, with underscores


@dataclass(frozen=True, kw_only=True)
class OnDemandConfig:
    engine: EngineConfig = field(default_factory=EngineConfig)  # of models without settings
    models: Mapping[str, ModelSettings] = field(default_factory=dict)  # by name in the API
    max_loaded_models: int = DEFAULT_MAX_LOADED_MODELS
    memory_budget: float | None = None  # GiB; None: most of the memory that is free
    keep_alive: float = 60 * DEFAULT_KEEP_ALIVE_MINUTES  # seconds; negative for no limit
    allow_pull: bool = False

    def __post_init__(self) -> None:
        if (count := self.max_loaded_models) < 1:
            raise StokerError(f"--max-loaded-models must be at least 1, not {count}")
        if (size := self.memory_budget) is not None and not 0 < size < 2**30:
            raise StokerError(f"--memory-budget must be a positive number of GiB, not {size:g}")
