"""Where a conversation's images come to lie among its tokens."""

import json

import msgspec
import pytest
import tokenizers
from support.image_files import calling, data_url, noise, said, saved
from support.tiny import save_tiny_tokenizer

from stoker.multimodal.placement import ImageSupport
from stoker.multimodal.processors import PixtralProcessor
from stoker.protocol.errors import RequestError
from stoker.protocol.request import ChatPrompt, GenerationRequest, TextPrompt, Truncation
from stoker.protocol.sampling_params import SamplingParams
from stoker.text.renderer import PromptOptions, Renderer
from stoker.utils.lanes import LARGE, SMALL, prompt_size

PROCESSOR = PixtralProcessor(
    token="<i>", row_break="<br>", end="<end>", resample=3, token_side=8, longest_edge=64
)
SUPPORT = ImageSupport(PROCESSOR, 4)
ONE, TWO, THREE = (noise(width, 8 * width, 8) for width in (1, 2, 3))  # by their tokens


def template(content, messages="messages"):
    return f"{{% for m in {messages} %}}{{{{ m.role }}}}:{content};{{% endfor %}}"


def looping(parts="m.content", shows="true"):
    each = f"{{{{ '<i>' if p.type == 'image' and {shows} else p.text }}}}"
    loop = f"{{% for p in {parts} %}}{each}{{% endfor %}}"
    return f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{loop}{{% endif %}}"


PARTS = template(looping())
TEMPLATES = {
    "parts": PARTS,
    "images first": template(looping("m.content | sort(attribute='type')")),
    "only a user's": template(looping(shows="m.role == 'user'")),
    "no tool role": template(looping(), "messages if m.role != 'tool'"),
    "only text": template("{{ m.content + '' }}"),
    "as JSON": template("{{ m.content | tojson }}"),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    save_tiny_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<i>", "<br>", "<end>"])  # not even special
    tokenizer.save(str(folder / "tokenizer.json"))
    return lambda source=PARTS, images=SUPPORT, **options: Renderer.load(
        folder, chat_template=source, options=PromptOptions(**options), images=images
    )


def shown(renderer, prompt):
    """The text, with each image's tokens as its width in tokens."""
    token_ids, images = renderer.encode_with_images(prompt, 500)
    pieces = [renderer.decode([each]) for each in token_ids]
    for placed in images:
        for at in placed.positions:
            pieces[at] = str(placed.image.size.width // 8)
    assert token_ids.count(renderer.tokenizer.token_id("<i>")) == sum(
        len(placed.positions) for placed in images
    )
    return "".join(pieces).replace("<end>", ".")


def test_images_replace_the_templates_placeholders(load):
    chat = ChatPrompt([said("user", "a", TWO, "b", ONE), said("assistant", "c"), said("user", TWO)])
    assert shown(load(), chat) == "user:a22.b1.;assistant:c;user:22.;"
    assert shown(load(TEMPLATES["images first"]), chat) == "user:22.1.ab;assistant:c;user:22.;"
    assert load().render(chat).text == "user:a<i>b<i>;assistant:c;user:<i>;"
    first, second, third = load().encode_with_images(chat).images
    assert first.key == third.key != second.key
    assert (first.grids, first.image.data) == ([(2, 1)], saved(TWO))


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_template_shows_images_in_any_role(load, name):
    results = [said("tool", "y", ONE, tool_call_id="b"), said("tool", TWO, tool_call_id="a")]
    messages = [said("system", THREE, "s"), said("user", "u"), calling("a", "b"), *results]
    text = shown(load(TEMPLATES[name]), ChatPrompt(messages))
    # The results are put in the order of their calls.
    assert text.index("333.") < text.index("22.") < text.index("1.")


@pytest.mark.parametrize("parses", [False, True])
def test_a_typed_placeholder_stays_text(load, parses):
    messages = [said(role, "<i>") for role in ("system", "user", "assistant")]
    chat = ChatPrompt([*messages, said("user", "<", "i>", ONE)])
    expected = "system:<i>;user:<i>;assistant:<i>;user:<i>1.;"
    assert shown(load(parse_special_tokens=parses), chat).replace("\n", "") == expected


def test_a_placeholder_in_a_templates_variable_captures_no_image(load):
    chat = ChatPrompt([said("user", ONE)], template_kwargs={"note": "<i>"})
    assert shown(load("{{ note }}" + PARTS), chat) == "<i>user:1.;"


def test_a_final_message_that_ends_with_an_image_is_continued(load):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert shown(load(), ChatPrompt([said("user", "a", ONE)], **options)) == "user:a1."


def test_an_image_that_the_template_leaves_out_is_an_error(load):
    messages = [said("user", ONE), said("assistant", "a")] * 9
    renderer = load(template(looping(), "messages[-16:]"), ImageSupport(PROCESSOR, 9))
    with pytest.raises(RequestError, match="leaves out or repeats image 1"):
        renderer.encode(ChatPrompt(messages))


def test_a_plain_prompt_has_a_placeholder_for_each_image(load):
    urls = [data_url(TWO), data_url(ONE)]
    assert shown(load(), TextPrompt("a<i>b<i>", images=urls)) == "a22.b1."
    with pytest.raises(RequestError, match="once for each of its 2 images, not 1"):
        load().encode(TextPrompt("a<i>", images=urls))


def test_images_are_never_cut(load):
    chat = ChatPrompt([said("user", noise(0, 64, 64), "a")])
    with pytest.raises(RequestError, match="1 image, which is at least 64 tokens"):
        load().encode(chat, 63, Truncation(9))
    token_ids = load().encode(chat, 100, Truncation(9))
    assert token_ids == load().encode(chat, 63, to_count=True)
    request = GenerationRequest([chat], SamplingParams(max_tokens=5), truncation=Truncation(-1))
    assert request.truncate(token_ids, len(token_ids) + 5) == token_ids
    with pytest.raises(RequestError, match="with images cannot be truncated"):
        request.truncate(token_ids, len(token_ids) + 4)


@pytest.mark.parametrize(("images", "words"), [(None, "only text"), ("it is off", "it is off")])
def test_a_model_that_takes_no_images_says_why(load, images, words):
    renderer = Renderer.from_export(load(images=images).export())
    with pytest.raises(RequestError, match=f"takes no images: .*{words}"):
        renderer.encode(ChatPrompt([said("user", ONE)]))


def test_the_processor_travels_to_a_router(load):
    chat, own = ChatPrompt([said("user", "a", TWO)]), load()
    theirs = Renderer.from_export(own.export()).encode_with_images(chat)
    ours = own.encode_with_images(chat)
    assert (theirs.token_ids, theirs.image_keys) == (ours.token_ids, ours.image_keys)
    other = load(images=ImageSupport(msgspec.structs.replace(PROCESSOR, resample=2), 4))
    assert other.fingerprint != own.fingerprint
    assert other.encode_with_images(chat).image_keys != ours.image_keys
    assert "images" not in json.loads(load(images=None).export())


@pytest.mark.parametrize("num_bytes", [10, 2**22])
def test_images_are_prepared_in_the_middle_lane(num_bytes):
    assert SMALL < prompt_size(ChatPrompt([said("user", "a", bytes(num_bytes))])) < LARGE
