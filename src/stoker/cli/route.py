"""`stoker route`."""

from functools import partial
from typing import Annotated

from stoker.cli.help import Group
from stoker.cli.options import option
from stoker.cli.server_options import port_option, with_router_options
from stoker.config.engine import (
    DEFAULT_MAX_INDEX_ENTRIES,
    DEFAULT_MAX_LOCAL_PREFILL_TOKENS,
    PolicyName,
)
from stoker.config.server import DEFAULT_MAX_REQUESTS, ServerConfig
from stoker.protocol.errors import StokerError
from stoker.utils.signals import until_signalled

_workers = partial(option, Group.WORKERS)
_scoring = partial(option, Group.SCORING)
_seconds = partial(option, Group.WORKERS, metavar="SECONDS", min=0.01, max=3600)
_WORKER_HELP = "URL[,events=ENDPOINT][,replay=ENDPOINT][,ranks=N]. Repeat it for each worker."
_DISCOVER_HELP = (
    "Find workers at k8s://NAMESPACE?selector=LABELS, etcd://HOST:PORT/PREFIX or dns://NAME:PORT. "
    "Repeat it for several."
)


@with_router_options
def route(
    server: ServerConfig,
    worker: Annotated[list[str] | None, _workers(_WORKER_HELP, "URL")] = None,
    discover: Annotated[list[str] | None, _workers(_DISCOVER_HELP, "URL")] = None,
    policy: Annotated[PolicyName, _workers("How a worker is chosen.")] = "cache-aware",
    max_local_prefill_tokens: Annotated[
        int, _workers("A prompt with more left to compute goes to a --role prefill worker.", min=0)
    ] = DEFAULT_MAX_LOCAL_PREFILL_TOKENS,
    worker_api_key: Annotated[
        str | None, _workers("The key to send to workers. Default: the first --api-key.", "KEY")
    ] = None,
    allow_keyless_workers: Annotated[
        bool, _workers("With --fleet-key: also use workers that have none, as vLLM and SGLang.")
    ] = False,
    worker_ca_certs: Annotated[
        str | None, _workers("The CAs that sign https workers, in place of the system's.", "FILE")
    ] = None,
    health_check_interval: Annotated[float, _seconds("The time between checks of a worker.")] = 1,
    health_check_timeout: Annotated[float, _seconds("How long a check may take.")] = 4,
    max_concurrent_requests: Annotated[
        int, option(Group.TIMEOUTS, "Most generation, pooling or tensor requests at once.", min=1)
    ] = DEFAULT_MAX_REQUESTS,
    ext_proc_port: Annotated[
        int | None, port_option(Group.GATEWAY, "Also pick endpoints for a gateway, on this port.")
    ] = None,
    ext_proc_fallbacks: Annotated[
        int, option(Group.GATEWAY, "Up to 8 more endpoints in a pick, for retries.", min=0, max=8)
    ] = 0,
    model: Annotated[
        list[str] | None,
        _scoring("A tokenizer from the hub or a folder. Repeat it for several.", "NAME[=SOURCE]"),
    ] = None,
    chat_template: Annotated[
        str | None, _scoring("A Jinja file, or the template itself, for each --model.")
    ] = None,
    kv_events_listen: Annotated[
        str | None, _scoring("A ZMQ socket for pods that publish under kv@POD@MODEL.", "ENDPOINT")
    ] = None,
    tier_weight: Annotated[
        list[str] | None,
        _scoring("From 0 to 1. Default: gpu=1, cpu=0.8, disk=0.5, other=0.3.", "TIER=WEIGHT"),
    ] = None,
    max_index_entries: Annotated[
        int, _scoring("Most blocks to remember, over all holders.", min=1)
    ] = DEFAULT_MAX_INDEX_ENTRIES,
    trust_request_chat_template: Annotated[
        bool, _scoring("Let a scoring request bring a chat template.")
    ] = False,
) -> None:
    """Route requests to the workers that have their prompts cached.

    It needs --worker, --discover, a key with which workers may join, or --model with
    --kv-events-listen.
    """
    from stoker.entrypoints.route import ScoringConfig, route
    from stoker.router.fleet.address import Address
    from stoker.router.fleet.discovery.source import open_source
    from stoker.router.fleet.fleet import FleetConfig

    addresses = {address.url: address for address in map(Address.parse, worker or ())}
    can_be_joined = server.admin_key or server.fleet_key
    if not (addresses or discover or (model and kv_events_listen) or can_be_joined):
        raise StokerError(
            "give --worker URL, --discover URL, --model NAME with --kv-events-listen ENDPOINT, "
            "--fleet-key or --admin-key"
        )
    if chat_template is not None and not model:
        raise StokerError("--chat-template needs --model; Stoker workers supply their own")
    key = (worker_api_key or "").strip() or next(iter(server.api_keys), None)
    if key is not None and not key.isprintable():
        raise StokerError("the workers' API key holds a character that HTTP cannot carry")
    if key is not None and key == server.fleet_key:
        raise StokerError("--worker-api-key must differ from the fleet key, which is never sent")
    fleet = FleetConfig(
        workers=list(addresses.values()),
        sources=[open_source(url) for url in dict.fromkeys(discover or ())],
        worker_api_key=key,
        fleet_key=server.fleet_key,
        allow_keyless_workers=allow_keyless_workers,
        worker_ca_certs=worker_ca_certs,
        kv_events_listen=kv_events_listen,
        health_check_interval=health_check_interval,
        health_check_timeout=health_check_timeout,
    )
    scoring = ScoringConfig(
        tokenizers=dict(map(_tokenizer, model or ())),
        chat_template=chat_template,
        tier_weights=dict(map(_tier_weight, tier_weight or ())),
        max_entries=max_index_entries,
        trust_request_chat_template=trust_request_chat_template,
    )
    with until_signalled():
        route(
            fleet,
            policy,
            scoring,
            server,
            max_concurrent_requests,
            ext_proc_port,
            ext_proc_fallbacks,
            max_local_prefill_tokens,
        )


def _tokenizer(text: str) -> tuple[str, str]:
    name, equals, source = text.partition("=")
    if not name or (equals and not source):
        raise StokerError(f"--model must be NAME or NAME=SOURCE, not {text!r}")
    return name, source or name


def _tier_weight(text: str) -> tuple[str, float]:
    tier, _, weight = text.partition("=")
    try:
        return tier.strip(), float(weight)
    except ValueError:
        raise StokerError(f"--tier-weight must be like cpu=0.5, not {text!r}") from None
