"""Mean KL divergence from transformers in float32, per token, for each back end and weight format.

python benchmarks/accuracy.py [MODEL] [--variants NAME ...] [--output accuracy.json]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from contenders import kv_cache_dtype
from held_out import NUM_TOKENS, held_out_prompts
from peers import Peers

from stoker.backends.base import Chunk, PerGroup, StepBatch
from stoker.backends.choice import load_backend
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models import describe_model
from stoker.utils import host

CHUNK = 128  # so that most tokens attend to cached keys and values
# Named as compare.py names its contenders.
VARIANTS = """
    native-int8 native-int8-u8 native-int6 native-int5 native-int4
    native-int8-uncalibrated native-int4-uncalibrated openvino-float openvino-int8 openvino-int4
    openvino-int8-f16 openvino-int8-uncalibrated openvino-int4-uncalibrated
    llama-q8_0 llama-q6_k llama-q5_k_m llama-q4_k_m llama-q4_0
""".split()  # noqa: SIM905
# Stoker on llama.cpp's files. "exact" is the file decoded to float32.
GGUF_VARIANTS = [
    f"{backend}-{quantization}"
    for backend in ("exact", "native", "openvino", "torch")
    for quantization in ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
]


def transformers_logits(checkpoint, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32
    )
    with torch.no_grad():
        return [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in prompts]


def stoker_logits(checkpoint, prompts, backend_name, weights, *options):
    config = EngineConfig(
        model=checkpoint.name,
        backend=backend_name,
        weights=weights,
        calibration="uncalibrated" not in options,
        kv_cache_dtype=kv_cache_dtype(options),
    )
    model = describe_model(checkpoint.config)
    backend = load_backend(config, checkpoint, model, model.default_len, host.usable_cores())
    if hasattr(backend, "weight_bytes"):
        print(f"{backend.description}: {backend.weight_bytes:,} bytes", file=sys.stderr)
    count = NUM_TOKENS // backend.block_size
    backend.allocate_cache(PerGroup(count, count * bool(backend.block_bytes.window), 1))

    def chunk_logits(prompt, start):
        blocks = range((start + CHUNK) // backend.block_size)
        chunk = Chunk(prompt[start : start + CHUNK], start, blocks, CHUNK)
        return backend.forward(StepBatch.from_chunks([chunk])).to_array().copy()

    for ids in prompts:
        yield np.concatenate([chunk_logits(ids, start) for start in range(0, len(ids), CHUNK)])


def gguf_logits(peers, checkpoint, prompts, backend_name, quantization):
    file = locate(str(peers.gguf(checkpoint, quantization.upper())))
    if backend_name == "exact":
        return stoker_logits(file, prompts, "torch", "float")
    return stoker_logits(file, prompts, backend_name, None)


def llama_logits(peers, checkpoint, prompts, quantization):
    """From llama.cpp's own kernels, which round activations too."""
    model, threads = peers.gguf(checkpoint, quantization.upper()), str(host.usable_cores())
    command = [peers.logits_program(), model, threads, str(NUM_TOKENS)]
    tokens = np.array(prompts, np.int32).tobytes()
    output = subprocess.run(command, input=tokens, check=True, capture_output=True).stdout
    return np.frombuffer(output, np.float32).reshape(len(prompts), NUM_TOKENS, -1)


def divergences(expected, actual):
    """`[prompts, tokens]`, from logits."""
    pairs = (
        (wanted.log_softmax(-1), torch.tensor(given).log_softmax(-1))
        for wanted, given in zip(expected, actual, strict=True)
    )
    return np.stack([(p.exp() * (p - q)).sum(-1).numpy() for p, q in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS + GGUF_VARIANTS, default=VARIANTS)
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/stoker-peers")
    parser.add_argument("--output", type=Path, help="write the means to this JSON file")
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    checkpoint = locate(arguments.model)
    checkpoint.fetch_weights()
    kinds = held_out_prompts(transformers.AutoTokenizer.from_pretrained(checkpoint.folder))
    prompts = [ids for each in kinds.values() for ids in each]
    expected = transformers_logits(checkpoint, prompts)

    means = {}
    columns = ["Mean KL", "Without first tokens", *map(str.title, kinds)]
    print(f"| {arguments.model} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in arguments.variants:
        program, *settings = name.split("-")
        if program == "llama":
            actual = llama_logits(Peers(arguments.peers), checkpoint, prompts, *settings)
        elif name in GGUF_VARIANTS:
            actual = gguf_logits(Peers(arguments.peers), checkpoint, prompts, program, *settings)
        else:
            actual = stoker_logits(checkpoint, prompts, program, *settings)
        each = divergences(expected, actual)
        cells = [each.mean(), each[:, 1:].mean(), *each.reshape(len(kinds), -1).mean(1)]
        means[name] = float(cells[0])
        print(f"| {name} | {' | '.join(f'{cell:.5f}' for cell in cells)} |", flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps({"version": 1, "divergences": means}, indent=1))


if __name__ == "__main__":
    main()
