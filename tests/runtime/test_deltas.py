"""A choice's deltas do not depend on how many tokens each step gives."""

from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from stoker import SamplingParams
from stoker.backends.logits import RowLogprobs
from stoker.checkpoint.generation import GenerationDefaults
from stoker.engine.sampler import EngineOutput
from stoker.protocol.outputs import join_deltas
from stoker.protocol.request import GenerationRequest, TextPrompt
from stoker.runtime.generation.input_processor import InputProcessor
from stoker.text.renderer import Renderer

EOS = 2


@cache
def input_processor(folder):
    return InputProcessor(
        Renderer.load(folder, 403), GenerationDefaults(frozenset([EOS]), {}, None), 512
    )


def answer(folder, params, token_ids, step):
    (choice,) = input_processor(folder).prepare(GenerationRequest([TextPrompt("x")], params))
    deltas = []
    for start in range(0, len(token_ids), step):
        tokens = token_ids[start : start + step]
        output = EngineOutput(
            choice.sequence, tokens, [RowLogprobs(token, -1.0, 1, []) for token in tokens]
        )
        if start + step >= len(token_ids):
            output.finish_reason = "stop" if tokens[-1] == EOS else "length"
        deltas.append(choice.process(output))
        if deltas[-1].finish_reason:
            break
    return join_deltas(deltas)[0]


@given(
    text=st.text("abé", min_size=1),
    stop=st.text("abé", min_size=1, max_size=3),
    ending=st.sampled_from([[], [EOS]]),
    step=st.integers(2, 6),
)
def test_several_tokens_a_step(tiny_llama, text, stop, ending, step):
    token_ids = input_processor(tiny_llama).renderer.encode(TextPrompt(text)) + ending
    params = SamplingParams(stop=stop, logprobs=0)
    whole = answer(tiny_llama, params, token_ids, step)
    assert whole == answer(tiny_llama, params, token_ids, 1)
    assert whole.text == text.partition(stop)[0]
    assert whole.finish_reason == ("stop" if ending or stop in text else "length")
    assert [entry.token.token_id for entry in whole.logprobs] == whole.token_ids
