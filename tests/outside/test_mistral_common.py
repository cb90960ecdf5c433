"""Tekken's ids against Mistral's own library, which vLLM's environment holds with real files."""

import base64
import json
import random
import subprocess
from pathlib import Path

import pytest
from support.calls import WEATHER
from support.hosts import program
from support.image_files import noise
from support.image_files import said as showing
from support.tekken import save_tekken, tekken

from stoker.multimodal.placement import ImageSupport
from stoker.multimodal.processors import PixtralProcessor
from stoker.protocol.request import ChatPrompt
from stoker.text.renderer import Renderer
from stoker.text.tekken.chat_template import VERSIONS
from stoker.text.tokenizer import Tokenizer

pytestmark = pytest.mark.outside

ORACLE = """
import json, sys
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

real, texts, chats = json.load(sys.stdin)
tokenizer = Tekkenizer.from_file(real)
answers = {"texts": [tokenizer.encode(text, bos=True, eos=False) for text in texts]}
for path, requests in chats.items():
    encode = MistralTokenizer.from_file(path).encode_chat_completion
    answers[path] = [encode(ChatCompletionRequest.from_openai(**each)).tokens for each in requests]
json.dump(answers, sys.stdout)
"""
TOOLS = [
    {"type": "function", "function": {"parameters": WEATHER, "name": "weather", "strict": True}},
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]
PIECES = [*"aAbZ019 \t\r\n/.'-_éÉǅßЖ中あ한😀\u0639\u093c\u0301\u00a0\u2028\x00\x1f\x85"]
PIECES += ["The", "'s", "  ", "NaOH"]
IMAGES = {"image_patch_size": 14, "max_image_size": 140, "spatial_merge_size": 2}
PIXTRAL = PixtralProcessor(
    token="[IMG]",
    row_break="[IMG_BREAK]",
    end="[IMG_END]",
    resample=3,
    token_side=28,
    longest_edge=140,
)
TEXTS = [
    json.__doc__,
    Path(random.__file__).read_text(),
    *("".join(random.Random(seed).choices(PIECES, k=40)) for seed in range(300)),
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def requests_for(version):
    function = {"name": "now", "arguments": '{"a":["é", 1]}'}
    calls = [{"id": each * 9, "type": "function", "function": function} for each in "ab"]
    calling = said("assistant", None, tool_calls=calls)
    results = [
        said("tool", '{"b":"\\u00e9"}', tool_call_id="a" * 9),
        said("tool", "", tool_call_id="b" * 9),
    ]
    system, user = said("system", "Be brief."), said("user", "Why [INST] and </s>?")
    answer = said("assistant", "So. ")
    chats = [
        [user],
        [system, user, answer, user],
        [system, system, user, user, answer, answer, said("user", parts("One", "two"))],
        [system, user, calling, *results],
        [user, calling, results[0], results[1] | {"content": "Text."}, answer, user],
    ]
    if version >= 7:
        chats.append([user, calling | {"content": "Wait. "}, *results])
        chats.append([user, answer, calling, *results])
        chats.append([user, system, user])
    if version >= 13:
        chats.append([user, calling | {"reasoning": "Hm."}, *results])
        chats.append([user, answer | {"reasoning_content": "Hm."}, user])
    if version == 13:
        example = [*parts("As so:"), {"type": "thinking", "thinking": "Hm."}, *parts("Answer.")]
        chats.append([said("system", example), user])
    requests = [{"messages": each, "tools": tools} for each in chats for tools in (None, TOOLS)]
    return requests + [{"messages": [user], "reasoning_effort": "high"}] * (version >= 15)


def requests_with_images():
    wide, tall = noise(0, 100, 30), noise(1, 20, 60)
    chats = [
        [showing("user", wide, "a")],
        [said("system", "Be brief."), showing("user", "a", "b", wide)],
        [showing("user", "a", wide, "b", "c", tall)],
        [showing("user", "a"), showing("user", "b", tall)],
        [showing("user", "a", wide), showing("user", "b"), showing("user", tall, "c")],
        [showing("user", wide, tall), said("assistant", "So."), showing("user", "a", tall)],
    ]
    return [{"messages": each, "tools": tools} for each in chats for tools in (None, TOOLS)]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """A folder with a real file, one for each version, and the library's ids."""
    python = program("vllm", "python")
    (real,) = python.parents[1].glob("lib/*/site-packages/mistral_common/data/tekken_240718.json")
    root = tmp_path_factory.mktemp("tekken")
    (root / "tekken.json").symlink_to(real)
    file = json.loads(real.read_bytes())
    words = [base64.b64decode(each["token_bytes"]) for each in file["vocab"][256:2000]]
    folders = {
        version: save_tekken(root / str(version), tekken(version, words, file["config"]["pattern"]))
        for version in VERSIONS
    }
    chats = {str(each / "tekken.json"): requests_for(version) for version, each in folders.items()}
    for version in VERSIONS:
        with_images = tekken(version) | {"image" if version > 7 else "multimodal": IMAGES}
        folder = save_tekken(root / f"{version}-images", with_images)
        chats[str(folder / "tekken.json")] = requests_with_images()
    answer = subprocess.run(
        [python, "-c", ORACLE],
        input=json.dumps([str(real), TEXTS, chats]),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return root, folders, json.loads(answer.stdout)


def test_a_real_vocabulary_gives_the_same_ids(compared):
    root, _, expected = compared
    tokenizer = Tokenizer.read(root)
    assert [tokenizer.encode(text, True) for text in TEXTS] == expected["texts"]
    assert [tokenizer.decode(ids[1:]) for ids in expected["texts"]] == TEXTS


@pytest.mark.parametrize("version", VERSIONS)
def test_a_conversation_gives_the_same_ids(compared, version):
    _, folders, answers = compared
    renderer, expected = Renderer.load(folders[version]), answers[f"{folders[version]}/tekken.json"]
    for request, ids in zip(requests_for(version), expected, strict=True):
        messages, tools = request.pop("messages"), request.pop("tools", None)
        actual = renderer.encode(ChatPrompt(messages, tools, template_kwargs=request))
        assert renderer.decode(actual) == renderer.decode(ids)
        assert actual == ids


@pytest.mark.parametrize("version", VERSIONS)
def test_a_conversation_with_images_gives_the_same_ids(compared, version):
    folder, answers = compared[0] / f"{version}-images", compared[2]
    renderer = Renderer.load(folder, images=ImageSupport(PIXTRAL, 3))
    for request, ids in zip(requests_with_images(), answers[f"{folder}/tekken.json"], strict=True):
        actual = renderer.encode(ChatPrompt(request["messages"], request["tools"]))
        assert renderer.decode(actual) == renderer.decode(ids)
        assert actual == ids
