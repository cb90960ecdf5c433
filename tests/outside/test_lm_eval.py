"""lm-eval's local-completions model, on tasks of our own."""

import json

import numpy as np
import pytest
import tokenizers
from support.server import EXACT, Server
from support.tiny import reference_logits

pytestmark = pytest.mark.outside

QUESTIONS = [
    {"question": "The sky is", "answers": ["blue", "a JSON object"], "right": 0},
    {"question": "Two and two make", "answers": ["five", "four"], "right": 1},
    {"question": "Köln lies on the", "answers": ["Rhine", "Seine"], "right": 0},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "answers",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{answers[right]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    folder.mkdir()
    data = folder / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "question",
    }
    for name, task in TASKS.items():  # JSON is YAML
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))


def responses(folder, task):
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    samples = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda s: s["doc_id"])
    return [sample["filtered_resps"] for sample in samples]


def test_loglikelihoods_and_generations(run_program, tiny_llama, tmp_path):
    write_tasks(tmp_path / "tasks")
    with Server(tiny_llama, *EXACT) as server:
        model = f"model={tiny_llama},base_url={server.url}/v1/completions,max_length=512"
        run_program(
            *("lm-eval", "--model", "local-completions", "--model_args", model, "--batch_size", 2),
            *("--include_path", "tasks", "--tasks", ",".join(TASKS)),
            *("--output_path", "out", "--log_samples"),
        )
        greedy = server.complete(
            prompt=[item["question"] for item in QUESTIONS], max_tokens=8, temperature=0, stop="\n"
        )
    assert responses(tmp_path, "write") == [[choice["text"]] for choice in greedy["choices"]]

    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    for item, scores in zip(QUESTIONS, responses(tmp_path, "choose"), strict=True):
        start = len(tokenizer.encode(item["question"]))
        texts = [tokenizer.encode(f"{item['question']} {text}").ids for text in item["answers"]]
        expected = [
            (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[
                np.arange(start - 1, len(ids) - 1), ids[start:]
            ].sum()
            for ids, logits in zip(texts, reference_logits(tiny_llama, texts), strict=True)
        ]
        assert [float(score) for score, _ in scores] == pytest.approx(expected, abs=0.02)
