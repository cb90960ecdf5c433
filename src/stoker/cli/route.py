"""`stoker route`."""

from typing import Annotated, Any

from stoker.cli.options import option
from stoker.cli.server_options import with_router_options
from stoker.config.engine import DEFAULT_MAX_INDEX_ENTRIES, PolicyName
from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.router.request_limit import DEFAULT_MAX_REQUESTS
from stoker.utils.signals import until_signalled


def _scoring(name: str, help: str, **settings: Any) -> Any:
    return option(name, help, rich_help_panel="Index and scoring", **settings)


@with_router_options
def route(
    server: ServerConfig,
    worker: Annotated[
        list[str] | None,
        option("worker", "URL[,events=ENDPOINT][,replay=ENDPOINT][,ranks=N]. Repeat it for each."),
    ] = None,
    discover: Annotated[
        list[str] | None,
        option(
            "discover",
            "Find workers at k8s://NAMESPACE?selector=LABELS, etcd://HOST:PORT/PREFIX or "
            "dns://NAME:PORT. Repeatable.",
        ),
    ] = None,
    policy: Annotated[PolicyName, option("policy", "How a worker is chosen.")] = "cache-aware",
    worker_api_key: Annotated[
        str | None, option("worker_api_key", "The workers' key. Default: the first --api-key.")
    ] = None,
    allow_keyless_workers: Annotated[
        bool,
        option(
            "allow_keyless_workers",
            "With --fleet-key: also use workers that have none, such as vLLM and SGLang.",
        ),
    ] = False,
    ext_proc_port: Annotated[
        int | None,
        option("ext_proc_port", "Also pick endpoints for an Envoy gateway.", min=0, max=65535),
    ] = None,
    ext_proc_fallbacks: Annotated[
        int,
        option(
            "ext_proc_fallbacks",
            "Further endpoints that a pick lists, for the gateway's retries.",
            min=0,
            max=8,
        ),
    ] = 0,
    max_concurrent_requests: Annotated[
        int,
        option(
            "max_concurrent_requests",
            "Most requests in flight of each kind: generation, pooling, tensor. More get 429.",
            min=1,
        ),
    ] = DEFAULT_MAX_REQUESTS,
    worker_ca_certs: Annotated[
        str | None, option("worker_ca_certs", "A PEM file of the CAs that sign https workers.")
    ] = None,
    health_check_interval: Annotated[
        float, option("health_check_interval", "Seconds between checks.", min=0.01, max=3600)
    ] = 1,
    health_check_timeout: Annotated[
        float,
        option("health_check_timeout", "Seconds that a check may take.", min=0.01, max=3600),
    ] = 4,
    model: Annotated[
        list[str] | None,
        _scoring("model", "NAME or NAME=SOURCE: a tokenizer to load from the hub or a folder."),
    ] = None,
    chat_template: Annotated[
        str | None, _scoring("chat_template", "A Jinja file, or the template, for each --model.")
    ] = None,
    kv_events_listen: Annotated[
        str | None,
        _scoring("kv_events_listen", "A ZMQ endpoint for pods that publish under kv@POD@MODEL."),
    ] = None,
    tier_weight: Annotated[
        list[str] | None, _scoring("tier_weight", "TIER=WEIGHT, as in cpu=0.5. Repeatable.")
    ] = None,
    max_index_entries: Annotated[
        int, _scoring("max_index_entries", "Most blocks to remember, over all holders.", min=1)
    ] = DEFAULT_MAX_INDEX_ENTRIES,
    trust_request_chat_template: Annotated[
        bool, _scoring("trust_request_chat_template", "Let a scoring request bring a template.")
    ] = False,
) -> None:
    """Route requests to the workers that have their prompts cached."""
    from stoker.entrypoints.route import ScoringConfig, route
    from stoker.router.fleet.address import Address
    from stoker.router.fleet.discovery.choice import open_source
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
