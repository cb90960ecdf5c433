"""Images in the published templates that the `trl` package holds."""

import json
import os
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import tokenizers
import transformers
from support.image_files import calling, noise, parts, said
from support.tiny import save_tiny_tokenizer

from stoker.multimodal import processors
from stoker.multimodal.placement import ImageSupport
from stoker.protocol.request import ChatPrompt
from stoker.text.renderer import Renderer

pytestmark = pytest.mark.outside

FOLDER = Path(os.environ.get("TRL_PATH", "absent"), "trl/chat_templates")
A, B, C = noise(0, 300, 200), noise(1, 90, 410), noise(2, 64, 64)
NAMES = {
    "idefics": {"image_token": "<image>"},
    "gemma3": {"image_token": "<soft>", "boi_token": "<start_of_image>", "eoi_token": "<eoi>"},
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "qwen": {"image_token": "<|image_pad|>"},
    "mistral": {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
}
TEMPLATES = {
    "idefics": ("smolvlm*", "idefics3"),
    "gemma3": ("gemma3*",),
    "gemma4": ("gemma4*",),
    "qwen": ("qwen3_vl*", "qwen3_5*", "qwen3_6*", "qwen3_8*"),
    "mistral": ("mistral_medium*", "mistral_large_4*"),
}
CASES = [
    pytest.param(family, path, id=path.stem)
    for family, patterns in TEMPLATES.items()
    for pattern in patterns
    for path in sorted(FOLDER.glob(f"{pattern}.jinja"))
    if "training" not in path.stem
]


def both_processors(family, tokenizer):
    """Ours, and that of transformers."""
    t, names = transformers, NAMES[family]
    shared = {"token": names["image_token"], "resample": 3}
    frame = {"begin": names.get("boi_token"), "end": names.get("eoi_token")}
    if family == "idefics":
        sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
        return processors.Idefics3Processor(
            **shared, token_side=32, longest_edge=128, tile_side=64, splits=True
        ), t.Idefics3Processor(t.Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=4)
    if family == "gemma3":
        images = t.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        ours = processors.Gemma3Processor(**shared, **frame, token_side=16, side=2)
        return ours, t.Gemma3Processor(images, tokenizer, image_seq_length=4)
    if family == "gemma4":
        images = t.Gemma4ImageProcessorPil(max_soft_tokens=70)
        ours = processors.Gemma4Processor(**shared, **frame, token_side=48, max_soft_tokens=70)
        return ours, t.Gemma4Processor(None, images, tokenizer, None)
    if family == "qwen":
        sizes = {"min_pixels": 2**12, "max_pixels": 2**15}
        images = t.Qwen2VLImageProcessorPil(patch_size=16, **sizes)
        ours = processors.QwenProcessor(**shared, token_side=32, **sizes)
        return ours, t.Qwen3VLProcessor(images, tokenizer, None)
    # Its processor imports one function of sizes from a module that needs torchvision.
    package = "transformers.models.pixtral"
    sizes = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", sizes)
    theirs = import_module(f"{package}.processing_pixtral").PixtralProcessor
    images = t.PixtralImageProcessorPil(size={"longest_edge": 140}, patch_size=14)
    return processors.PixtralProcessor(
        **shared, token_side=28, longest_edge=140, row_break="[IMG_BREAK]", end="[IMG_END]"
    ), theirs(images, tokenizer, patch_size=14, spatial_merge_size=2)


@pytest.fixture
def loaded(family, path, tmp_path, monkeypatch):
    """With a small vocabulary, in which the template's tags are special tokens."""
    source = path.read_text()
    save_tiny_tokenizer(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tags = re.findall(r"<\|?\w+\|>|<\|\w+>|<\w+_of_\w+>|\[/?[A-Z_]{3,}\]", source)
    tags += ["<s>", "<fake_token_around_image>", "<end_of_utterance>", *NAMES[family].values()]
    tokenizer.add_special_tokens(list(dict.fromkeys(tags)))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(named))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, **named, extra_special_tokens=NAMES[family]
    )
    # The processors of video, which some insist on, would need torchvision.
    monkeypatch.setattr(
        transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *_: 0
    )
    ours, oracle = both_processors(family, theirs)
    oracle.chat_template = source
    return Renderer.load(tmp_path, chat_template=source, images=ImageSupport(ours, 9)), oracle


@pytest.mark.parametrize(("family", "path"), CASES)
def test_the_ids_are_those_of_transformers(family, loaded):
    renderer, oracle = loaded
    # Gemma 4's first templates print a system message's parts as Python does.
    system = [("system", "Be brief.")] * (family != "gemma4")
    for turns in (
        [("user", A, "What is it?")],
        [("user", "What is it?\n", B)],
        [("user", C)],
        [*system, ("user", "One: ", A, " two:", B, C, "\nWhich?")],
        [("user", B, "And?"), ("assistant", "Noise."), ("user", "This?", A)],
    ):
        theirs = [
            said(role, *(p if isinstance(p, str) else {"type": "image", "image": p} for p in rest))
            for role, *rest in turns
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        (expected,) = oracle.apply_chat_template(theirs, **options)["input_ids"]
        actual = renderer.encode(ChatPrompt([said(*turn) for turn in turns]))
        assert renderer.decode(actual) == renderer.decode(list(map(int, expected)))
        assert actual == list(expected)


@pytest.mark.parametrize(("family", "path"), CASES)
def test_images_are_shown_in_any_role(loaded):
    renderer, _ = loaded
    result = {"role": "tool", "tool_call_id": "a" * 9, "content": parts("BEFORE", B, "AFTER")}
    messages = [said("system", "Be brief.", A), said("user", "Look."), calling("a" * 9), result]
    messages += [said("assistant", C, "So."), said("user", A)]
    token_ids, images = renderer.encode_with_images(ChatPrompt(messages))
    assert [each.image.size for each in images] == [each.size for each in (A, B, C, A)]
    text = renderer.decode(token_ids)
    assert re.search("Be brief.*Look.*BEFORE.*AFTER.*So", text, re.DOTALL)
    assert "'type'" not in text
