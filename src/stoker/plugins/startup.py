"""How the plugin speaks inside a host's process: its log, its warnings and its refusals."""

import functools
import logging
import sys
from collections.abc import Mapping
from importlib import metadata
from types import TracebackType

from stoker.checkpoint.config import Config
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

TESTED_VERSIONS = {"vllm": ("0.35.0",), "sglang": ("1.0.1",)}


def installed_version(host: str) -> str | None:
    for name in (host, f"{host}-cpu"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def version_warning(host: str, version: str | None) -> str | None:
    # A local version, as in 0.35.0+cpu, is another build of the same source.
    if version and version.partition("+")[0] in TESTED_VERSIONS[host]:
        return None
    return (
        f"the plugin is untested with {host} {version or '(version unknown)'}; "
        f"it is tested with {', '.join(TESTED_VERSIONS[host])}"
    )


@functools.cache
def enter_host(host: str) -> None:
    """Once in each process, before anything that another version of the host could break."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [stoker] %(message)s"))
    own = logging.getLogger("stoker")
    own.addHandler(handler)
    own.setLevel(logging.INFO)
    own.propagate = False

    report = sys.excepthook

    def report_briefly(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, StokerError):
            print(f"error: {error}", file=sys.stderr)
        else:
            report(kind, error, trace)

    sys.excepthook = report_briefly
    if warning := version_warning(host, installed_version(host)):
        logger.warning(warning)


def refuse(options: Mapping[str, object]) -> None:
    """Maps each unsupported option's name to whether it is in use."""
    if message := refusal(options):
        raise StokerError(message)


def warn_of_unused(options: Mapping[str, object]) -> None:
    """As `refuse`, for options that change no answer."""
    if names := [name for name, is_used in options.items() if is_used]:
        logger.warning("With Stoker's plugin, these have no effect: %s", "; ".join(names))


def refuse_with_state(options: Mapping[str, object]) -> None:
    refuse({f"{name} for a model with recurrent layers": used for name, used in options.items()})


def refuse_other_quantization(asked: str, config: Config) -> None:
    """The flag may name the checkpoint's own method, or a GPU kernel for it, as in awq_marlin."""
    method = config.language_model().section("quantization_config").get("quant_method")
    is_own = isinstance(method, str) and method.lower() in asked
    refuse({"--quantization other than the checkpoint's (set STOKER_WEIGHTS)": not is_own})


def refusal(options: Mapping[str, object]) -> str | None:
    used = [name for name, is_used in options.items() if is_used]
    return f"Stoker's plugin does not support {'; '.join(used)}" if used else None
