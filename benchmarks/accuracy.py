"""Mean KL divergence from transformers in float32, per token, for each back end and weight format.

python benchmarks/accuracy.py [MODEL] [--backend NAME] [--gguf FILE ...]
"""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from stoker.backends.base import Chunk, PerGroup, StepBatch
from stoker.backends.choice import load_backend
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models import describe_model
from stoker.utils import host

NUM_TOKENS = 384
CHUNK = 128  # so that most tokens attend to cached keys and values
VARIANTS = [
    ("openvino", "float"),
    ("openvino", "int8"),
    ("openvino", "int4"),
    ("native", "int8"),
    ("native", "int4"),
]


def texts():
    """Legal prose, technical prose and code, all at hand in any checkout."""
    licence = (Path(__file__).parents[1] / "LICENSE").read_text()[600:]
    prose = [" ".join(text.split()) for text in (licence, topics["objects"])]
    return [*prose, inspect.getsource(argparse.HelpFormatter)]


def transformers_logprobs(folder, prompts, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )
    with torch.no_grad():
        return model(torch.tensor(prompts), use_cache=False).logits.log_softmax(-1)


def stoker_logprobs(checkpoint, prompts, backend_name, weights):
    config = EngineConfig(model=checkpoint.name, backend=backend_name, weights=weights)
    model = describe_model(checkpoint.config)
    backend = load_backend(config, checkpoint, model, model.default_len, host.usable_cores())
    count = NUM_TOKENS // backend.block_size
    backend.allocate_cache(PerGroup(count, count * bool(backend.block_bytes.window), 1))

    def chunk_logits(prompt, start):
        blocks = range((start + CHUNK) // backend.block_size)
        chunk = Chunk(prompt[start : start + CHUNK], start, blocks, CHUNK)
        return backend.forward(StepBatch.from_chunks([chunk])).to_array().copy()

    starts = range(0, NUM_TOKENS, CHUNK)
    logits = [np.concatenate([chunk_logits(ids, start) for start in starts]) for ids in prompts]
    return torch.from_numpy(np.stack(logits)).log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--backend", choices=sorted(dict(VARIANTS)), help="score only this one")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="llama.cpp files to score")
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    checkpoint = locate(arguments.model)
    checkpoint.fetch_weights()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    prompts = [tokenizer(text).input_ids[:NUM_TOKENS] for text in texts()]
    expected = transformers_logprobs(checkpoint.folder, prompts)

    def report(label, actual):
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        print(f"| {label} | {divergence:.5f} |", flush=True)

    print(f"| {arguments.model} | Mean KL |\n|---|---|")
    for backend, weights in VARIANTS:
        if arguments.backend in (None, backend):
            report(f"{backend}, {weights}", stoker_logprobs(checkpoint, prompts, backend, weights))
    for path in arguments.gguf:
        # Its weights alone, widened to float32. llama.cpp rounds activations too, and does worse.
        report(path.name, transformers_logprobs(path.parent, prompts, gguf_file=path.name))


if __name__ == "__main__":
    main()
