"""`stoker serve`."""

from typing import Annotated

from stoker.cli import server_options as shared
from stoker.cli.options import option, with_engine_options
from stoker.core.config import EngineConfig


@with_engine_options
def serve(
    engine: EngineConfig,
    host: shared.Host = shared.DEFAULT_HOST,
    port: shared.Port = shared.DEFAULT_PORT,
    served_model_name: Annotated[
        list[str] | None,
        option("served_model_name", "The model's name in the API. Repeat it for aliases."),
    ] = None,
    api_key: shared.ApiKeys = None,
    share_kv_events: Annotated[
        bool,
        option("share_kv_events", "Let routers read what is cached, prompts included, over HTTP."),
    ] = True,
    kv_events_config: Annotated[
        str | None,
        option("kv_events_config", "Also publish KV events over ZMQ. JSON, with vLLM's keys."),
    ] = None,
) -> None:
    """Serve a model over OpenAI's API."""
    from stoker.api.serve import WorkerConfig, serve
    from stoker.kvevents.publisher import PublisherConfig

    publisher = None if kv_events_config is None else PublisherConfig.parse(kv_events_config)
    worker = WorkerConfig(tuple(served_model_name or ()), share_kv_events, publisher)
    with shared.until_signalled():
        serve(engine, worker, shared.server_config(host, port, api_key))
