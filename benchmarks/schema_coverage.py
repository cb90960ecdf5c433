"""How many JSON schemas from a folder are accepted as a structure, and whether answers validate.

python benchmarks/schema_coverage.py FOLDER [--count 100] [--seed 0] [--answers 4]

The model is tiny and random, so it takes turns that a trained one would not. It is biased towards
closing quotes and brackets, so that most answers end. Formats are not validated.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import jsonschema
import tokenizers

import stoker

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny import save_tiny_checkpoint

MAX_TOKENS = 2000
BIAS = {'"': 5, ",": 3, "]": 3, "}": 3}


def verdict(schema, output):
    if output.finish_reason != "stop":
        return "cut off"
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        return "valid" if kind(schema).is_valid(json.loads(output.text)) else "invalid"
    except Exception:  # such as a pattern that Python cannot read
        return "not checked"


def measure(llm, bias, paths, num_answers):
    schemas, answers = Counter(), Counter()
    for path in paths:
        schema = json.loads(path.read_bytes())
        try:
            params = stoker.SamplingParams(
                n=num_answers,
                seed=0,
                max_tokens=MAX_TOKENS,
                logit_bias=bias,
                structured_outputs={"json": schema},
            )
            (result,) = llm.generate("a", params, use_tqdm=False)
        except stoker.StokerError as error:
            outcome = "refused" if isinstance(error, stoker.RequestError) else "failed"
            print(f"{outcome} {path.name}: {str(error)[:160]}")
        else:
            verdicts = [verdict(schema, output) for output in result.outputs]
            answers.update(verdicts)
            outcome = "accepted"
            if "invalid" in verdicts:
                print(f"invalid {path.name}: {result.outputs[verdicts.index('invalid')].text!r}")
        schemas[outcome] += 1
    print(f"schemas: {dict(schemas)}\nanswers: {dict(answers)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--answers", type=int, default=4, help="for each schema")
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("*.json"))
    print(f"{options.count} of {len(paths)} schemas")
    with tempfile.TemporaryDirectory() as name:
        save_tiny_checkpoint(Path(name), max_position_embeddings=2 * MAX_TOKENS)
        tokenizer = tokenizers.Tokenizer.from_file(f"{name}/tokenizer.json")
        bias = {tokenizer.token_to_id(text): amount for text, amount in BIAS.items()}
        llm = stoker.LLM(name, threads=1, speculation=False)
        sample = random.Random(options.seed).sample(paths, options.count)
        measure(llm, bias, sample, options.answers)


if __name__ == "__main__":
    main()
