"""The entry points. Hosts load them at every start, even half imported, so nothing loads here."""

import os

_OFF = ("", "0", "false", "no", "off")


def is_on() -> bool:
    """An unknown value counts as on, since the alternative is the host's own model, unannounced."""
    return os.environ.get("STOKER_PLUGIN", "").strip().lower() not in _OFF


def vllm_platform() -> str | None:
    return "stoker.plugins.vllm.platform.StokerPlatform" if is_on() else None


def vllm_general() -> None:
    if is_on():
        from stoker.plugins.vllm.registration import register

        register()


def sglang_platform() -> str | None:
    if not is_on():
        return None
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
