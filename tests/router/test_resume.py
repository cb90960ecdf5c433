"""A choice that is resumed from any token says what it would have said."""

import pytest
from msgspec.structs import replace

from stoker import SamplingParams
from stoker.config.engine import EngineConfig
from stoker.protocol.outputs import join_deltas
from stoker.protocol.request import GenerationRequest, Progress, TextPrompt
from stoker.runtime.loader import load_llm_engine

LETTERS = dict.fromkeys(range(70, 74), 20)
HALVES = dict.fromkeys([130, 105], 30)  # the bytes of "é"


@pytest.fixture(scope="module")
def engine(tiny_llama):
    config = EngineConfig(model=str(tiny_llama), threads=1, kv_cache_tokens=1024, speculation=False)
    return load_llm_engine(config)


def generate(engine, request):
    (choice,) = engine.input_processor.prepare(request)
    if choice.is_finished:
        return [choice.last_delta]
    engine.add_request([choice])
    deltas = []
    while engine.engine.is_busy:
        deltas += [delta for _, delta in engine.step()]
    return deltas


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"logprobs": 2, "prompt_logprobs": 1},
        {"logit_bias": LETTERS, "presence_penalty": 2, "frequency_penalty": 1},
        {"logit_bias": LETTERS, "repetition_penalty": 1.2, "stop": ["de", "fg", "ddd", "gfe"]},
        {"logit_bias": LETTERS, "stop": "d", "min_tokens": 9, "include_stop_str_in_output": True},
        {"logit_bias": LETTERS, "stop_token_ids": [70], "min_tokens": 5},
        {"logit_bias": HALVES, "temperature": 3},
    ],
)
def test_every_split(engine, settings, echo):
    params = SamplingParams(max_tokens=16, seed=3, ignore_eos=True, **settings)
    request = GenerationRequest([TextPrompt("Once upon")], params, echo=echo)
    deltas = generate(engine, request)
    (whole,) = join_deltas(deltas)
    for split in range(1, len(deltas) + 1):
        (said,) = join_deltas(deltas[:split])
        # Another kind of server may have held back more of the text.
        for count in {len(said.text), len(said.text) // 2}:
            progress = {0: Progress(said.token_ids, count)}
            rest = generate(engine, replace(request, progress=progress))
            (after,) = join_deltas(rest)
            assert said.text[:count] + after.text == whole.text
            assert said.token_ids + after.token_ids == whole.token_ids
            assert (said.logprobs or []) + (after.logprobs or []) == (whole.logprobs or [])
            assert after.finish_reason == whole.finish_reason
            assert after.stop_reason == whole.stop_reason
            assert after.prompt is None
