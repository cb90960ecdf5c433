"""The entry points. Hosts load them at every start, even half imported, so nothing loads here."""

import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec

_OFF = ("", "0", "false", "no", "off")


def is_on() -> bool:
    """An unknown value counts as on, since the alternative is the host's own model, unannounced."""
    return os.environ.get("STOKER_PLUGIN", "").strip().lower() not in _OFF


def obstacles(host: str) -> Iterator[str]:
    """The settings with which vLLM or SGLang would not call the plugin, and would not say so."""
    variable = f"{host.upper()}_PLUGINS"
    names = os.environ.get(variable, "stoker").split(",")
    if host == "sglang":  # unlike vLLM, it strips names, and takes an empty list for no limit
        names = [name.strip() for name in names] if names != [""] else ["stoker"]
    if "stoker" not in names:
        yield f"{variable} leaves out stoker"
    if host == "vllm" and os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu":
        yield "VLLM_TARGET_DEVICE=cpu turns platform plugins off"
    if host == "sglang" and os.environ.get("SGLANG_PLATFORM") not in (None, "", "stoker"):
        yield "SGLANG_PLATFORM names another platform"


def warn_if_left_out() -> None:
    """PyTorch calls this as it is imported: a host that leaves the plugin out calls nothing."""
    for host, name in (("vllm", "vLLM"), ("sglang", "SGLang")) if is_on() else ():
        if (causes := "; ".join(obstacles(host))) and (host in sys.modules or find_spec(host)):
            message = f"STOKER_PLUGIN is set, but {name} will not use Stoker: {causes}"
            print(f"WARNING [stoker] {message}", file=sys.stderr)


def vllm_platform() -> str | None:
    return "stoker.plugins.vllm.platform.StokerPlatform" if is_on() else None


def vllm_general() -> None:
    if is_on():
        from stoker.plugins.vllm.registration import register

        register()


def sglang_platform() -> str | None:
    if not is_on():
        return None
    if cause := next(obstacles("sglang"), None):
        # SGLANG_PLATFORM has chosen the platform, which cannot run without the hooks.
        raise SystemExit(f"error: Stoker's plugin does not load: {cause}")
    # SGLang reads this when it first imports its model registry.
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = "stoker.plugins.sglang.models"
    return "stoker.plugins.sglang.platform.StokerPlatform"


def sglang_general() -> None:
    if sglang_platform():
        from stoker.plugins.startup import enter_host

        enter_host("sglang")
        try:
            from stoker.plugins.sglang.hooks import register

            register()
        except Exception as error:
            # SGLang would log any other exception and carry on.
            raise SystemExit(f"error: Stoker's plugin does not load: {error!r}") from error
