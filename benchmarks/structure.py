"""Decoding under 200 JSON schemas: how many answers are valid, and the speed against free text.

python benchmarks/structure.py [MODEL] [--schemas N]
"""

import argparse
import json
import sys
import time
from pathlib import Path

import jsonschema

import stoker

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.schemas import random_schema

MAX_TOKENS = 96


def timed(llm, prompts, params):
    started_at = time.perf_counter()
    outputs = [result.outputs[0] for result in llm.chat(prompts, params, use_tqdm=False)]
    return time.perf_counter() - started_at, outputs


def compare(llm, seeds, group_size):
    """Each group runs free to the same lengths straight after. Compiling is timed too."""
    seconds, results = [0, 0], []
    for start in range(0, len(seeds), group_size):
        schemas = [random_schema(seed) for seed in seeds[start : start + group_size]]
        prompts = [[{"role": "user", "content": "Describe a product as JSON."}]] * len(schemas)
        bound = [
            stoker.SamplingParams(
                max_tokens=MAX_TOKENS, seed=seed, structured_outputs={"json": schema}
            )
            for seed, schema in enumerate(schemas, start)
        ]
        elapsed, outputs = timed(llm, prompts, bound)
        free = [
            stoker.SamplingParams(max_tokens=len(each.token_ids), ignore_eos=True)
            for each in outputs
        ]
        seconds = [seconds[0] + elapsed, seconds[1] + timed(llm, prompts, free)[0]]
        results += zip(outputs, schemas, strict=True)
    stopped = [(output, schema) for output, schema in results if output.finish_reason == "stop"]
    valid = sum(jsonschema.Draft202012Validator(s).is_valid(json.loads(o.text)) for o, s in stopped)
    print(
        f"{group_size} queued at once: {len(stopped)} of {len(results)} stopped, {valid} of them "
        f"valid, at {seconds[1] / seconds[0]:.0%} of the speed of free text"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--schemas", type=int, default=200)
    options = parser.parse_args()
    llm = stoker.LLM(options.model, speculation=False, max_num_seqs=16, kv_cache_tokens=8192)
    llm.generate("Hi", stoker.SamplingParams(structured_outputs={"choice": ["!"]}), use_tqdm=False)
    compare(llm, range(options.schemas), 50)
    compare(llm, range(min(options.schemas, 12)), 1)
