"""`stoker buckets`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.command import Command, CommandGroup
from stoker.cli.help import Group
from stoker.cli.options import option
from stoker.config.engine import BucketStrategy, EngineConfig
from stoker.protocol.errors import StokerError

buckets = typer.Typer(cls=CommandGroup, invoke_without_command=True)

_COUNT = {"min": 1, "max": 2**24}
_option = partial(option, Group.OPTIONS)

BlockSize = Annotated[int, typer.Option(help="Tokens in a KV block: 128 on Gaudi.", **_COUNT)]


@buckets.callback()
def show(
    context: typer.Context,
    max_model_len: Annotated[int, _option("The context length.", **_COUNT)] = 4096,
    max_num_seqs: Annotated[
        int, _option("Most sequences running at once.", **_COUNT)
    ] = EngineConfig.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, _option("Most tokens in one step.", **_COUNT)
    ] = EngineConfig.max_num_batched_tokens,
    kv_cache_tokens: Annotated[int | None, _option("Default: room for all.", min=1)] = None,
    block_size: BlockSize = 32,
    bucket_strategy: Annotated[BucketStrategy | None, _option("How buckets are spaced.")] = None,
    bucket_file: Annotated[str | None, _option("A file that lists the buckets.", "FILE")] = None,
) -> None:
    """Print the shapes that --static-shapes pads to, as a bucket file."""
    if context.invoked_subcommand is not None:
        return
    from stoker.backends.bucketing.files import format_buckets
    from stoker.backends.bucketing.shapes import Limits
    from stoker.backends.bucketing.strategies import BucketSettings

    per_sequence = -(-max_model_len // block_size)
    limits = Limits(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        max_model_len=max_model_len,
        block_size=block_size,
        num_blocks=-(-(kv_cache_tokens or 0) // block_size) or max_num_seqs * per_sequence,
    )
    found = BucketSettings.read(bucket_strategy, bucket_file, os.environ).buckets(limits)
    lines = [
        f"# {len(found.prompt)} for prompts: (batch, query tokens, cached blocks of each)",
        *(str(tuple(each)) for each in sorted(found.prompt)),
        f"# {len(found.decode)} for decoding: (batch, 1, blocks of the whole batch)",
        *(str(tuple(each)) for each in sorted(found.decode)),
        f"# So the dense layers take {list(found.tokens)} tokens,",
        f"# and the output layer {list(found.rows)} rows.",
    ]
    print(format_buckets(lines), end="")


@buckets.command(cls=Command)
def fit(
    trace: Annotated[Path, typer.Argument(help="JSON Lines, each with an input_length.")],
    count: Annotated[int, typer.Option(help="Query sizes to choose.", min=1, max=256)] = 8,
    max_num_batched_tokens: Annotated[
        int | None, typer.Option(help="Fit chunks of this size, not whole prompts.", min=2)
    ] = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="Default: the longest prompt.", **_COUNT)
    ] = None,
    block_size: BlockSize = 32,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The bucket file. Default: print it.")
    ] = None,
) -> None:
    """Choose the prompt buckets that waste least on recorded traffic."""
    from stoker.backends.bucketing import fitting
    from stoker.backends.bucketing.files import format_buckets
    from stoker.backends.bucketing.strategies import compact_contexts
    from stoker.tools.simulate.traffic import read_trace

    lengths = [request.input_length for request in read_trace(trace)]
    longest = max_model_len or max(lengths)
    if max(lengths) > longest:
        raise StokerError(f"{trace} has a prompt of {max(lengths)} tokens; raise --max-model-len")
    largest = min(max_num_batched_tokens or longest, longest)
    if sum(lengths) > largest * 10**7:
        raise StokerError(f"{trace} makes over 10 million chunks; raise --max-num-batched-tokens")
    # A chunk of one token runs as decoding.
    chunks = [chunk for chunk in fitting.chunk_lengths(lengths, largest) if chunk > 1]
    if not chunks:
        raise StokerError(f"{trace} has no prompt of more than one token")
    sizes = fitting.fit_sizes(chunks, count, largest)
    contexts = [0, *compact_contexts(longest // block_size)] if largest < longest else 0
    text = format_buckets(f"(1, {size}, {contexts})" for size in sizes)
    try:
        print(text, end="") if output is None else output.write_text(text)
    except OSError as error:
        raise StokerError(f"cannot write {output}: {error.strerror}") from None
    share = fitting.padding(sizes, chunks) / sum(chunks)
    print(f"{len(sizes)} sizes add {share:.1%} to the trace's prompt tokens.", file=sys.stderr)
