"""Streams, embeddings, closing and the async form of stoker.LLM."""

import asyncio
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from support import scripted
from support.calls import save_markup_checkpoint
from support.embedders import TEXTS, read_tokenizer, reference_states, save_pooled_model
from support.server import wait_until
from support.tiny import CHAT_TEMPLATE

import stoker
from stoker import LLM, AsyncLLM, RequestError, SamplingParams, StokerError

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
LONG = replace(GREEDY, max_tokens=480)
ENDLESS = replace(LONG, n=128, temperature=1)  # far more work than a test waits for
HELLO = [{"role": "user", "content": "Hello"}]
SMALL = {"threads": 1, "kv_cache_tokens": 2048}


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, **SMALL) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_pooled_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def embedder(bert):
    with LLM(bert, threads=1, backend="torch") as loaded:
        yield loaded


def tokens(results):
    return [token for result in results for token in result.outputs[0].token_ids]


def test_the_public_surface_is_pinned():
    def methods(kind):
        return {name: each for name, each in inspect.getmembers(kind) if name[0] != "_"}

    names = ["chat", "close", "embed", "generate", "stream", "stream_chat"]
    assert list(methods(LLM)) == list(methods(AsyncLLM)) == names
    for name, method in methods(LLM).items():
        blocking = inspect.signature(method).parameters.values()
        awaited = inspect.signature(getattr(AsyncLLM, name)).parameters.values()
        assert [each for each in blocking if each.name != "use_tqdm"] == list(awaited)
    assert all(getattr(stoker, name) is getattr(stoker.llm, name) for name in stoker.llm.__all__)


def test_the_pieces_of_a_stream_make_the_whole_answer(llm):
    params = SamplingParams(n=2, seed=1, max_tokens=12, logprobs=1, ignore_eos=True)
    for pieces, (whole,) in (
        (list(llm.stream("Hello", params)), llm.generate("Hello", params)),
        (list(llm.stream_chat(HELLO, params)), llm.chat(HELLO, params)),
    ):
        assert len(pieces) > 4
        assert [each.finished for each in pieces] == [False] * (len(pieces) - 1) + [True]
        assert all(each.prompt_token_ids == whole.prompt_token_ids for each in pieces)
        for choice in whole.outputs:
            own = [each.outputs[0] for each in pieces if each.outputs[0].index == choice.index]
            assert "".join(each.text for each in own) == choice.text
            assert [token for each in own for token in each.token_ids] == choice.token_ids
            assert own[-1].cumulative_logprob == pytest.approx(choice.cumulative_logprob)
            assert own[-1].finish_reason == "length"


def test_reasoning_comes_apart_from_the_text(tmp_path, monkeypatch):
    scripted.install(monkeypatch.setattr)
    model, template = save_markup_checkpoint(tmp_path), "{# </think> #}" + CHAT_TEMPLATE
    params, salt = SamplingParams(max_tokens=40), "say:<think>Hm</think>Yes"
    with LLM(model, chat_template=template, **SMALL) as llm:
        (whole,) = llm.chat(HELLO, params, cache_salt=salt)[0].outputs
        pieces = [each.outputs[0] for each in llm.stream_chat(HELLO, params, cache_salt=salt)]
    assert (whole.reasoning, whole.text) == ("Hm", "Yes")
    assert "".join(each.reasoning for each in pieces) == "Hm"


def test_a_half_read_stream_holds_up_no_other_call(llm):
    expected = tokens(llm.generate("a", GREEDY))
    first = next(stream := llm.stream("a", GREEDY))
    assert tokens(llm.generate("a", GREEDY)) == expected
    with ThreadPoolExecutor(1) as pool:
        assert tokens([first, *pool.submit(list, stream).result()]) == expected


def test_leaving_a_stream_stops_it_and_keeps_the_prefix_cache(llm):
    prompt = list(range(3, 70))
    for _ in llm.stream(prompt, replace(LONG, max_tokens=400)):
        break
    (result,) = llm.generate(prompt, GREEDY)
    assert result.num_cached_tokens == 64
    assert not llm._engine.is_busy


def test_an_interrupt_in_a_step_fails_the_other_calls(llm, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    next(stream := llm.stream("a", LONG))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine, "step", interrupt)
        llm.generate("b", GREEDY)
    with pytest.raises(StokerError, match="cut short: KeyboardInterrupt"):
        list(stream)


def test_embeddings_are_those_of_transformers(embedder, bert):
    results = embedder.embed(TEXTS)
    expected = np.array([states.mean(0) for states in reference_states(bert, TEXTS)])
    np.testing.assert_allclose([each.outputs.embedding for each in results], expected, atol=1e-4)
    ids = read_tokenizer(bert).encode(TEXTS[0]).ids
    assert results[0].prompt_token_ids == ids
    for form in (TEXTS[0], ids, np.array([ids]), {"prompt_token_ids": ids}):
        (result,) = embedder.embed(form, dimensions=8)
        assert result.outputs.hidden_size == 8
        np.testing.assert_allclose(result.outputs.embedding, expected[0, :8], atol=1e-4)
    assert len(embedder.embed("word " * 900, truncate_prompt_tokens=9)[0].prompt_token_ids) == 9
    assert embedder.embed([]) == []


def test_a_call_may_embed_more_than_a_request(embedder):
    assert len(embedder.embed(["a"] * 2049, dimensions=1)) == 2049


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm, _: llm.stream(["a", "b"]), "one prompt or conversation, not 2"),
        (lambda llm, _: llm.stream([5] * 600), "512 tokens"),
        (lambda llm, _: llm.embed("a"), 'runner="pooling"'),
        (lambda _, embedder: embedder.chat(HELLO), "is an embedder"),
        (lambda _, embedder: embedder.embed(["a", "word " * 900]), "prompt 1: .* the input has"),
        (lambda _, embedder: embedder.embed("\ud800"), "not valid Unicode"),
        (lambda _, embedder: embedder.embed([[1.5]]), "token"),
        (lambda _, embedder: embedder.embed("a", dimensions="8"), "dimensions must be an integer"),
        (lambda _, embedder: embedder.embed("a", dimensions=999), "dimensions must be from"),
    ],
)
def test_bad_input_is_named(llm, embedder, call, words):
    with pytest.raises(RequestError, match=words):
        call(llm, embedder)


def test_close_frees_the_memory_the_threads_and_the_disk_cache(tiny_llama, tmp_path):
    process, prompt = psutil.Process(), list(range(3, 70))
    options = {"threads": 2, "kv_cache_tokens": 2**18, "kv_disk_cache": tmp_path}
    rss, unnamed = process.memory_info().rss, []
    for num_cached in (0, 64):
        with LLM(tiny_llama, **options) as llm:
            assert llm.generate(prompt, GREEDY)[0].num_cached_tokens == num_cached
            next(stream := llm.stream("a", LONG))
            backend, taken = weakref.ref(llm._engine.engine.backend), process.memory_info().rss
        assert backend() is None
        assert process.memory_info().rss - rss < (taken - rss) / 3
        for use in (lambda: list(stream), lambda: llm.generate("a")):
            with pytest.raises(StokerError, match="has been closed"):
                use()
        llm.close()
        named = {each.native_id: each.name for each in threading.enumerate()}
        assert not [name for name in named.values() if name.startswith("stoker-disk")]
        unnamed.append({each.id for each in process.threads()} - named.keys())
    assert unnamed[1] <= unnamed[0]  # the first starts the tokenizer's pool, which is the process's


def test_close_ends_a_call_on_another_thread(tiny_llama):
    llm = LLM(tiny_llama, **SMALL)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, "a", ENDLESS)
        wait_until(lambda: llm._engine.is_busy)
        llm.close()
        with pytest.raises(StokerError, match="has been closed"):
            running.result()


def test_async_calls_share_steps_and_can_be_cancelled(llm, tiny_llama):
    async def main():
        async with AsyncLLM(tiny_llama, **SMALL) as own:
            engine = own._engine
            endless = asyncio.create_task(own.generate("z", ENDLESS))
            results = await asyncio.gather(*(own.generate(text, GREEDY) for text in "abc"))
            assert [tokens(each) for each in results] == [
                tokens(llm.generate(text, GREEDY)) for text in "abc"
            ]
            expected = tokens(llm.chat(HELLO, GREEDY))
            assert tokens([each async for each in own.stream_chat(HELLO, GREEDY)]) == expected
            assert tokens(await own.chat(HELLO, GREEDY)) == expected
            with pytest.raises(RequestError, match="512 tokens"):
                await own.generate([5] * 600)
            assert not endless.done()

            endless.cancel()
            async for _ in own.stream("z", ENDLESS):
                break
            await own.generate("a", GREEDY)
            assert not engine.is_busy

            await anext(stream := own.stream("z", ENDLESS))
        with pytest.raises(StokerError, match="has been closed"):
            [each async for each in stream]

    asyncio.run(main())
    assert not [each for each in threading.enumerate() if each.name.startswith("stoker-steps")]


def test_the_async_form_embeds_on_any_loop(embedder, bert):
    own = AsyncLLM(bert, threads=1, backend="torch")
    for _ in range(2):
        assert asyncio.run(own.embed(TEXTS)) == embedder.embed(TEXTS)
    asyncio.run(own.close())
