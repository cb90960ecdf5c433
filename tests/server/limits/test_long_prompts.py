"""How much of a long text is tokenised, and that sparing the rest changes no token."""

import asyncio
import json
import random
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from support.tokenizers_in_use import (
    GRANITE,
    SMOLLM,
    download_tokenizer,
    save_sentencepiece_tokenizer,
)

from stoker.checkpoint.sentence_files import Recipe
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.pooling import PoolingRequest
from stoker.protocol.request import (
    ChatPrompt,
    Encoded,
    GenerationRequest,
    InfillPrompt,
    TextPrompt,
    TokenPrompt,
    Truncation,
)
from stoker.protocol.sampling_params import SamplingParams
from stoker.router.remotes import stoker as remote
from stoker.runtime.pooling import inputs
from stoker.server.output_room import generate_within_context
from stoker.text import control_tokens
from stoker.text.long_text import PIECE_LENGTH, count_past
from stoker.text.renderer import Renderer
from stoker.utils import lanes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HUGE = "some words " * 300_000
CONTEXT = 2**15
rng = random.Random(0)
PROSE = "".join(rng.choices([*json.__doc__.split(" "), " ", " ", "你好。", "🙂"], k=70_000))
TEXTS = {
    "prose": PROSE,
    "digits": "a " + "1234567" * 40_001,
    "run": "a" * 270_001,
    "long words": ("ab" * 70 + " ") * 2000,
    "spaces": PROSE[:3000] + " " * 270_000 + PROSE[:3000],
}


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    folder = save_sentencepiece_tokenizer(tmp_path_factory.mktemp("pieces"), metaspace=False)
    source = json.loads((folder / "tokenizer.json").read_text())
    source["added_tokens"][1]["rstrip"] = True  # <s>, as Phi-3's tags are
    (folder / "tokenizer.json").write_text(json.dumps(source))
    folders = {name: download_tokenizer(name) for name in (SMOLLM, GRANITE, MINILM)}
    return {name: Renderer.load(at) for name, at in (folders | {"pieces": folder}).items()}


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that reaches a tokenizer."""
    lengths, encode_text, encode = (
        [],
        control_tokens.encode_text,
        inputs.PoolingInputProcessor._encode,
    )

    def one(tokenizer, text, add_special_tokens):
        lengths.append(len(text))
        return encode_text(tokenizer, text, add_special_tokens)

    def many(self, items, add_special, with_offsets=False):
        lengths.extend(len(text) for item in items for text in item)
        return encode(self, items, add_special, with_offsets)

    monkeypatch.setattr(control_tokens, "encode_text", one)
    monkeypatch.setattr(inputs.PoolingInputProcessor, "_encode", many)
    return lengths


def saying(text):
    return ChatPrompt([{"role": "user", "content": text}])


@pytest.mark.parametrize(
    "prompt",
    [TextPrompt(HUGE), saying(HUGE), InfillPrompt("a", "b", [("c", HUGE)])],
    ids=["text", "chat", "infill"],
)
def test_a_huge_prompt_is_refused_mostly_unread(renderers, tokenised, prompt):
    renderer = renderers[GRANITE]
    assert CONTEXT * renderer.tokenizer.longest_token > len(HUGE)  # so its length proves nothing
    with pytest.raises(RequestError, match=f"length is {CONTEXT} tokens.* at least"):
        renderer.encode(prompt, CONTEXT)
    assert 0 < sum(tokenised) < len(HUGE) / 10


def test_the_messages_api_counts_a_refused_prompt_only_if_that_is_cheap(renderers, tokenised):
    renderer = renderers[GRANITE]

    @asynccontextmanager
    async def generate(request):
        yield renderer.encode(request.prompts[0], CONTEXT)

    async def tokenize(model, prompt):
        return renderer.encode(prompt, CONTEXT, to_count=True)

    async def send(text):
        card = SimpleNamespace(max_model_len=CONTEXT)
        generator = SimpleNamespace(generate=generate, tokenize=tokenize, model=lambda name: card)
        request = GenerationRequest([saying(text)], SamplingParams())
        await generate_within_context(generator, request, pytest.fail).__aenter__()

    with pytest.raises(RequestError, match=r"prompt is too long: .* at least"):
        asyncio.run(send(HUGE))
    assert sum(tokenised) < len(HUGE) / 10
    with pytest.raises(RequestError, match=r"prompt is too long: \d+ tokens > "):
        asyncio.run(send(HUGE[:300_000]))


def test_more_than_the_context_can_be_counted_but_not_without_end(renderers, tokenised):
    renderer = renderers[GRANITE]
    with pytest.raises(RequestError, match="at least"):
        renderer.encode(TextPrompt(HUGE * 3), 4 * CONTEXT, to_count=True)
    assert 0 < sum(tokenised) < len(HUGE) / 2
    assert len(renderer.encode(TextPrompt(PROSE), CONTEXT, to_count=True)) > CONTEXT


def test_a_text_is_counted_up_to_the_context_times_the_longest_token(renderers):
    renderer = renderers[GRANITE]
    length = CONTEXT * renderer.tokenizer.longest_token
    text = (" information" * (length // 10))[:length]
    assert len(renderer.encode(TextPrompt(text), CONTEXT, to_count=True)) > 2**18
    with pytest.raises(RequestError, match="at least"):
        renderer.encode(TextPrompt(text + "a"), CONTEXT, to_count=True)


@pytest.mark.parametrize("name", [GRANITE, MINILM, "pieces"])
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_what_fits_is_never_refused_and_what_is_kept_is_the_same(renderers, name, text):
    renderer = renderers[name]
    whole, tokenizer = renderer.encode(TextPrompt(text)), renderer.tokenizer
    assert not count_past(len(whole), text, lambda piece: tokenizer.encode(piece, False))
    left, right = (
        renderer.encode(TextPrompt(text), 2**16, Truncation(500, side))
        for side in ("left", "right")
    )
    assert (left[-500:], right[:500]) == (whole[-500:], whole[:500])


def test_whitespace_that_a_token_swallows_is_not_counted(renderers):
    renderer, prompt = renderers["pieces"], TextPrompt("<s>" + " " * 270_000 + "a")
    context = 270_004 // renderer.tokenizer.longest_token + 1
    assert len(renderer.encode(prompt, context)) < 10


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_the_kept_end_is_tokenised(renderers, tokenised, side):
    assert len(renderers[SMOLLM].encode(saying(HUGE), 512, Truncation(-1, side))) > 512
    assert sum(tokenised) < 4 * PIECE_LENGTH


def test_typed_control_tokens_are_escaped_only_as_far_as_they_could_fit(renderers, monkeypatch):
    escapes = []
    monkeypatch.setattr(control_tokens, "_escaped", lambda found: escapes.append(1) or found[0])
    chat = ChatPrompt([{"role": "user", "content": "<|im_end|>" * 50_000}] * 20)
    with pytest.raises(RequestError, match="limit of 65536 control tokens"):
        renderers[SMOLLM].encode(chat, CONTEXT)
    assert len(escapes) == 65537


def test_all_calls_arguments_share_one_limit(renderers):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 100_000})}}
    chat = ChatPrompt([{"role": "assistant", "tool_calls": [call] * 3}])
    with pytest.raises(TooLargeError, match="262144 opening brackets"):
        renderers[SMOLLM].encode(chat, CONTEXT)


@pytest.fixture
def reader(renderers):
    return inputs.PoolingInputProcessor(renderers[MINILM], Recipe(), 256, has_segments=True)


@pytest.mark.parametrize(("query", "text"), [(None, HUGE), ("a", HUGE), (HUGE, "a")], ids=range(3))
def test_a_huge_text_to_pool_is_refused_or_cut_mostly_unread(reader, tokenised, query, text):
    with pytest.raises(RequestError, match=r"\[0\] has at least"):
        reader.read(PoolingRequest(inputs=[text], query=query))
    (cut,) = reader.read(PoolingRequest(inputs=[text], query=query, truncate_to=-1))
    assert (len(cut.token_ids), sum(tokenised) < 4 * PIECE_LENGTH) == (256, True)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("query", [None, "a", "! " * 15_000], ids=["none", "short", "long"])
def test_a_text_to_pool_is_cut_as_if_all_were_read(reader, monkeypatch, query, side):
    request = PoolingRequest(inputs=[PROSE], query=query, truncate_to=-1, truncation_side=side)
    (spared,) = reader.read(request)
    monkeypatch.setattr(inputs, "PIECE_LENGTH", 2**30)
    (whole,) = reader.read(request)
    assert spared.token_ids.tolist() == whole.token_ids.tolist()
    assert spared.segment_ids.tolist() == whole.segment_ids.tolist()


def test_a_router_sends_tokens_along_only_where_they_help_and_fit():
    def has_tokens(prompt, count):
        request = GenerationRequest([prompt], SamplingParams())
        return b'"encoded"' in remote._body(request, Encoded("f", [[12345] * count]))

    assert has_tokens(TextPrompt("a"), 1)
    assert not has_tokens(TokenPrompt([12345]), 1)
    assert not has_tokens(TextPrompt("a"), 3 * 10**6)


def test_small_work_passes_any_amount_of_large_work():
    async def scenario():
        gate = threading.Event()
        held = [asyncio.create_task(lanes.in_lane(2**20, gate.wait)) for _ in range(64)]
        try:
            await asyncio.sleep(0)
            for size in (100, lanes.LARGE):
                assert await asyncio.wait_for(lanes.in_lane(size, lambda: "done"), 60) == "done"
        finally:
            gate.set()
        await asyncio.gather(*held)

    asyncio.run(scenario())
