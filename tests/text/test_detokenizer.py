"""Text from tokens, against the tokenizers library."""

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from support.tokenizers_in_use import (
    GRANITE,
    SMOLLM,
    download_tokenizer,
    save_sentencepiece_tokenizer,
)

from stoker.text.detokenizer import Detokenizer
from stoker.text.tokenizer import Tokenizer

FRAGMENTS = [" ", "  ", "\n", "the", " JSON", "é", "日本", "🙂", "</s>", "<|im_end|>", "▁<PRE>"]
LETTERS = st.characters(codec="utf-8", max_codepoint=0x1FFFF)
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | LETTERS).map("".join)


def open_pair(folder):
    return Tokenizer.read(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE, "llama2", "metaspace"])
def pair(request, tmp_path_factory):
    if "/" in request.param:
        return open_pair(download_tokenizer(request.param))
    folder = tmp_path_factory.mktemp(request.param)
    return open_pair(save_sentencepiece_tokenizer(folder, request.param == "metaspace"))


@pytest.fixture(scope="module")
def byte_level(tiny_llama):
    return open_pair(tiny_llama)


def pieces(tokenizer, token_ids, skip=True, starts_text=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip, starts_text=starts_text)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


@given(text=TEXTS, skip=st.booleans())
@example(text="a▁<PRE>b", skip=False)
def test_pieces_join_to_the_whole(pair, text, skip):
    tokenizer, oracle = pair
    token_ids = oracle.encode(text).ids
    streamed = "".join(pieces(tokenizer, token_ids, skip))
    assert streamed == oracle.decode(token_ids, skip_special_tokens=skip)
    assert tokenizer.decode(token_ids) == oracle.decode(token_ids, skip_special_tokens=False)


def test_a_continuation_keeps_its_leading_space(pair):
    tokenizer, oracle = pair
    token_ids, prompt = oracle.encode("a the JSON").ids, oracle.encode("a").ids
    assert "".join(pieces(tokenizer, token_ids[len(prompt) :], starts_text=False)) == " the JSON"


@given(token_ids=st.lists(st.integers(0, 402)))
def test_any_tokens_decode_alike_even_broken_characters_and_padding_rows(byte_level, token_ids):
    tokenizer, oracle = byte_level
    assert "".join(pieces(tokenizer, token_ids)) == oracle.decode(token_ids)


def test_a_character_appears_with_its_last_byte(byte_level):
    tokenizer, oracle = byte_level
    assert pieces(tokenizer, oracle.encode("🙂").ids) == ["", "", "", "🙂", ""]
