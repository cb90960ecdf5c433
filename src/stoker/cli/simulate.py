"""`stoker simulate`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

import typer

from stoker.cli.help import Group
from stoker.config.engine import PolicyName
from stoker.protocol.errors import StokerError

_worker = partial(typer.Option, rich_help_panel=Group.WORKERS, min=1)
_workload = partial(typer.Option, rich_help_panel=Group.WORKLOAD)
_network = partial(typer.Option, rich_help_panel=Group.WORKERS)
_output = partial(typer.Option, rich_help_panel=Group.OUTPUT)


def simulate(
    trace: Annotated[Path, typer.Argument(help="Requests in Mooncake's JSON Lines format.")],
    policy: Annotated[
        list[str] | None, typer.Option(help="A routing policy. Repeat it. Default: all three.")
    ] = None,
    workers: Annotated[int, _worker(help="Workers in the fleet.", max=4096)] = 8,
    kv_cache_tokens: Annotated[int, _worker(help="Each worker's KV cache.")] = 300_000,
    max_num_seqs: Annotated[int, _worker(help="Most sequences that a worker runs.")] = 64,
    max_num_batched_tokens: Annotated[int, _worker(help="Most tokens in one step.")] = 8192,
    prefill_speed: Annotated[float, _worker(help="Tokens a second, in full steps.")] = 10_000,
    decode_speed: Annotated[float, _worker(help="A stream's best tokens a second.", min=0.01)] = 50,
    kv_transfer: Annotated[
        bool, _network("--kv-transfer", help="Move KV blocks between workers.")
    ] = False,
    kv_bytes_per_token: Annotated[
        int, _worker(help="A token's keys and values, as they are sent.", max=2**32)
    ] = 131_072,
    network_bandwidth: Annotated[
        float, _worker(help="MB/s of each worker's link, in each direction.", min=0.001)
    ] = 12_500,
    network_latency: Annotated[
        float, _network(help="Milliseconds from one worker to another.", min=0)
    ] = 0.5,
    utilization: Annotated[
        float, _workload(help="Scale arrivals to this load under round-robin. 0 keeps them.", min=0)
    ] = 0.7,
    block_size: Annotated[int, _workload(help="Tokens for each hash id.", min=1)] = 512,
    plot: Annotated[Path | None, _output(help="Draw to this SVG, PNG or PDF file.")] = None,
    as_json: Annotated[bool, _output("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Compare routing policies on recorded traffic, with no model."""
    from rich.console import Console
    from tqdm import tqdm

    from stoker.tools.simulate.network import Network
    from stoker.tools.simulate.study import run_study, table
    from stoker.tools.simulate.traffic import read_trace
    from stoker.tools.simulate.worker import Hardware

    known = get_args(PolicyName)
    if unknown := set(policy or ()).difference(known):
        raise StokerError(f"--policy must be one of {', '.join(known)}, not {min(unknown)!r}")
    if not all(value < 1e12 for value in (utilization, prefill_speed, decode_speed)):
        raise StokerError("--utilization and the speeds must be finite numbers")
    if not all(value < 1e12 for value in (network_bandwidth, network_latency)):
        raise StokerError("--network-bandwidth and --network-latency must be finite numbers")
    network = None
    if kv_transfer:
        network = Network(1e6 * network_bandwidth, network_latency / 1000, kv_bytes_per_token)
    policies = [name for name in known if not policy or name in policy]
    hardware = Hardware(
        cache_tokens=kv_cache_tokens,
        block_size=block_size,
        prefill_speed=prefill_speed,
        decode_speed=decode_speed,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
    )
    requests = read_trace(trace)
    with tqdm(total=len(requests) * len(policies), unit="req", leave=False, disable=None) as bar:
        study = run_study(
            requests, workers, hardware, policies, utilization or None, bar.update, network
        )
    if as_json:
        print(json.dumps(study.summary(), indent=2))
    else:
        Console().print(table(study))
    if plot is not None:
        from stoker.tools.simulate.plot import save_plot

        save_plot(study, plot)
