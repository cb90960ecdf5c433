"""Checkpoints with Mistral's tekken.json. tests/outside compares the ids with Mistral's library."""

import json
import shutil

import pytest
from support.conversations import AWKWARD, calling, lost, result, user
from support.tekken import NUM_SPECIAL, WORDS, save_tekken, tekken

from stoker import LLM, SamplingParams
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.request import ChatPrompt
from stoker.text.chat_template import find_sources
from stoker.text.renderer import Renderer
from stoker.text.tekken.chat_template import VERSIONS
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers import formats

GPT4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+"


def ids(*tokens):
    return [
        NUM_SPECIAL + (each[0] if len(each) == 1 else 256 + WORDS.index(each)) for each in tokens
    ]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("abcd", [b"abc", b"d"]),  # by way of bc, and cd is past the vocabulary
        ("xyz xyz", [b"xyz", b" ", b"x", b"y", b"z"]),
        ("12 é", [b"1", b"2", b" ", "é".encode()]),
    ],
)
def test_the_pair_of_lowest_rank_is_joined_first(tmp_path, text, tokens):
    tokenizer = Tokenizer.read(save_tekken(tmp_path, tekken(3)))
    assert tokenizer.encode(text, add_special_tokens=True) == [1, *ids(*tokens)]
    assert tokenizer.decode([*ids(*tokens), tokenizer.eos_token_id]) == f"{text}</s>"


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_shows_all_and_has_its_own_formats(tmp_path, version):
    renderer = Renderer.load(save_tekken(tmp_path, tekken(version)))
    assert not [name for name, chat in AWKWARD.items() if lost(chat, renderer.render(chat).text)]
    assert renderer.dialect.calls is (formats.MISTRAL if version < 11 else formats.MISTRAL_ARGS)
    assert renderer.dialect.reasoning is (formats.MISTRAL_THINK if version >= 13 else None)


@pytest.mark.parametrize("content", ['"[/INST]"', r'"[\/INST]"', r'{"\u005b/INST]": 1}'])
def test_json_in_a_result_spells_no_control_token(tmp_path, content):
    renderer = Renderer.load(save_tekken(tmp_path, tekken(3)))
    chat = ChatPrompt([user(1), calling(2), result(2) | {"content": content}])
    assert renderer.encode(chat).count(renderer.tokenizer.token_id("[/INST]")) == 1


def test_a_checkpoint_with_only_tekken_serves_and_exports_its_tokens(markup_model, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(markup_model / name, tmp_path)
    renderer = Renderer.load(save_tekken(tmp_path, tekken(11)))
    messages = [{"role": "user", "content": "abc"}]
    params = SamplingParams(max_tokens=9, seed=0, structured_outputs={"choice": ["abc é"]})
    (answer,) = LLM(tmp_path, threads=1).chat(messages, params)
    expected = [1, 3, *ids(b"abc"), 4]
    assert (answer.prompt_token_ids, answer.outputs[0].text) == (expected, "abc é")
    assert Renderer.from_export(renderer.export()).encode(ChatPrompt(messages)) == expected


def test_an_unknown_version_has_tokens_but_no_template(tmp_path):
    renderer = Renderer.load(save_tekken(tmp_path, tekken(99)))
    assert renderer.tokenizer.encode("abc", False) == ids(b"abc")
    with pytest.raises(RequestError, match="no chat template"):
        renderer.encode(ChatPrompt([user(1)]))


def test_a_checkpoints_own_template_comes_before_tekkens(tmp_path):
    save_tekken(tmp_path, tekken(13))
    (tmp_path / "tokenizer-compat").mkdir()
    (tmp_path / "tokenizer-compat/chat_template.jinja").write_text("compatible")
    assert find_sources(tmp_path, {})["default"] == "compatible"
    (tmp_path / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert find_sources(tmp_path, {})["default"] == "processor"
    assert "[AVAILABLE_TOOLS]" in find_sources(tmp_path, {})["tool_use"]  # since it shows none
    assert find_sources(tmp_path, {"chat_template": "tools"}) == {"default": "tools"}


@pytest.mark.parametrize("is_tekken", [True, False])
def test_the_known_wrong_pattern_is_replaced_only_over_tekkens_tokens(tmp_path, is_tekken):
    file = tekken(11, pattern=GPT4)
    if not is_tekken:
        first, second = file["special_tokens"][3], file["special_tokens"][5]
        first["token_str"], second["token_str"] = second["token_str"], first["token_str"]
    source = Tokenizer.read(save_tekken(tmp_path, file)).source()
    (tmp_path / "tokenizer.json").write_text(source)
    expected = [b"a", b"B", b"1", b"2"] if is_tekken else [b"aB", b"12"]
    assert Tokenizer.read(tmp_path).encode("aB12", False) == ids(*expected)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("config", "default_num_special_tokens"), 10**12, "default_num_special_tokens"),
        (("config", "default_num_special_tokens"), 5, "more than default_num_special_tokens"),
        (("config", "default_vocab_size"), 10**12, "does not fit its 265 tokens"),
        (("config", "version"), "new", "version"),
        (("config", "pattern"), "(", "is not a valid tokenizer"),
        (("special_tokens",), None, "must list its special_tokens"),
        (("special_tokens", 1, "token_str"), "<bos>", "lack <s>"),
        (("special_tokens", 5, "rank"), 6, "order of their ranks"),
        (("vocab", 3, "token_bytes"), "!", "token_bytes"),
        (("vocab", 3, "token_bytes"), "YWI=", "the 256 bytes"),
        (("vocab", 256, "token_bytes"), "YWI=", "a token twice"),
        (("vocab", 256, "rank"), 9, "order of its ranks"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, path, value, words):
    file = inner = tekken(13)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    with pytest.raises(StokerError, match=f"tekken.json .*{words}"):
        Tokenizer.read(save_tekken(tmp_path, file))


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "tekken.json").write_text(json.dumps(tekken(13))[:999])
    with pytest.raises(StokerError, match=r"not a valid tekken tokenizer.*truncated"):
        Tokenizer.read(tmp_path)
