"""Each family that takes images, from a chat to its logits, against transformers."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file, save_file
from support.adapters import save_adapter
from support.steps import relative_error
from support.vision import (
    VISION_FAMILIES,
    logits_of_a_chat,
    random_picture,
    reference_answer,
    reference_processor,
    save_vision_checkpoint,
    user_message,
)

from stoker import LLM, RequestError, SamplingParams, StokerError
from stoker.backends.native import tower as native_tower
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.engine.images import PromptImages
from stoker.models.vision import TOWERS, describe_tower
from stoker.multimodal.processors import Size
from stoker.protocol.request import ChatPrompt
from stoker.runtime.model_plan import plan_model

CONTENT = ["Compare ", random_picture(70, 45), " with ", random_picture(21, 60, 1), "and say why."]
FLOAT = {
    "torch": {"backend": "torch"},
    "openvino": {"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"},
}
# The mean row's relative error on the native kernels, whose bits are the same on every CPU.
NATIVE_ERRORS = {
    "idefics3": 0.041,
    "gemma3": 0.035,
    "gemma4-edge": 0.034,
    "gemma4-large": 0.034,
    "gemma4-unified": 0.030,
    "qwen3-vl": 0.038,
    "qwen3-vl-moe": 0.037,
    "qwen3.5": 0.075,
    "mistral3": 0.046,
}
MARGIN = 1.2
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_vision_checkpoint(tmp_path_factory.mktemp(name), name))


def errors(folder, name, **options):
    token_ids, generated, logits = logits_of_a_chat(folder, CONTENT, **options)
    processor = reference_processor(folder, name)
    expected_ids, expected = reference_answer(folder, processor, CONTENT, generated[:-1])
    assert token_ids == expected_ids
    return relative_error(logits, expected)


def test_every_tower_has_a_tiny_checkpoint():
    tested = {TOWERS[each.config["model_type"]] for each in VISION_FAMILIES.values()}
    assert tested == set(TOWERS.values())


@pytest.mark.parametrize("backend", FLOAT)
@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_ids_and_logits_match_transformers(saved, name, backend):
    assert errors(saved(name), name, **FLOAT[backend]).max() < 1e-4


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_native_logits_have_the_error_of_int8(saved, name):
    assert errors(saved(name), name, backend="native").mean() < MARGIN * NATIVE_ERRORS[name]


@pytest.mark.parametrize(
    ("name", "field"),
    [("gemma3", "lookaheads"), ("qwen3-vl", "axis_positions")],
)
def test_that_limit_shows_a_field_of_the_step_that_is_ignored(saved, name, field, monkeypatch):
    fill = PromptImages.fill
    monkeypatch.setattr(PromptImages, "fill", lambda *given: fill(*given)._replace(**{field: None}))
    assert errors(saved(name), name, backend="native").mean() > MARGIN * NATIVE_ERRORS[name]


@pytest.mark.parametrize("name", ["gemma4-edge", "qwen3-vl"])
def test_native_slices_and_chunks_do_not_change_a_bit(saved, name, monkeypatch):
    whole = logits_of_a_chat(saved(name), CONTENT, backend="native", max_num_batched_tokens=512)
    monkeypatch.setattr(native_tower, "_SLICE_ROWS", 50)
    sliced = logits_of_a_chat(saved(name), CONTENT, backend="native", threads=3)
    assert np.array_equal(whole[2], sliced[2])


@pytest.mark.parametrize("name", ["gemma3", "gemma4-edge", "qwen3.5"])
def test_text_has_the_same_bits_with_and_without_the_tower(saved, name):
    content = ["Only text, and enough of it to fill a block or two of the cache."]
    with_tower, without = (
        logits_of_a_chat(saved(name), content, backend="native", language_model_only=only)[2]
        for only in (False, True)
    )
    assert np.array_equal(with_tower, without)


def test_a_tower_with_exact_gelu_and_experts_stacked_inputs_first(tmp_path):
    vision = VISION_FAMILIES["mistral3"].config["vision_config"] | {"hidden_act": "gelu"}
    folder = save_vision_checkpoint(tmp_path / "a", "mistral3", vision_config=vision)
    assert errors(folder, "mistral3", backend="torch").max() < 1e-4

    folder = save_vision_checkpoint(tmp_path / "b", "qwen3-vl-moe")
    tensors = load_file(path := folder / "model.safetensors")
    flipped = {n: each.swapaxes(1, 2).copy() for n, each in tensors.items() if ".experts." in n}
    assert len(flipped) == 6
    save_file(tensors | flipped, path, {"format": "pt"})
    assert errors(folder, "qwen3-vl-moe", backend="torch").max() < 1e-4


@pytest.mark.parametrize("name", ["idefics3", "gemma4-edge", "qwen3-vl", "mistral3"])
def test_a_picture_of_any_size_has_the_tokens_that_transformers_gives_it(saved, name):
    theirs = reference_processor(saved(name), name)
    ours = describe_tower(locate(str(saved(name))), {}).processor

    @settings(max_examples=60)
    @given(st.integers(6, 300), st.integers(6, 300))
    def check(width, height):
        picture = Image.new("RGB", (width, height))
        layout = ours.layout(Size(width, height))
        expected = theirs(text=[ours.placeholder], images=[[picture]])["input_ids"][0]
        assert theirs.tokenizer.encode(layout.text) == list(expected)
        sizes = [
            (grid.width * ours.token_side, grid.height * ours.token_side) for grid in layout.grids
        ]
        assert [tile.size for tile in ours.tiles(picture)] == sizes
        assert max(np.prod(layout.grids, 1)) <= ours.max_tile_tokens

    check()


@pytest.mark.parametrize("size", [(1, 1), (1, 190), (3000, 16)], ids=str)
@pytest.mark.parametrize("name", ["idefics3", "gemma4-unified", "qwen3-vl", "mistral3"])
def test_specks_and_slivers_are_answered(saved, name, size):
    llm = LLM(saved(name), kv_cache_tokens=512)
    assert len(answer(llm, random_picture(*size)).outputs[0].token_ids) == 4


def answer(llm, *content):
    return llm.chat([user_message(*content)], GREEDY, use_tqdm=False)[0]


@pytest.mark.parametrize(
    ("name", "overrides", "num_tokens"),
    [
        ("idefics3", {"do_image_splitting": False}, 9),
        ("idefics3", {"size": {"longest_edge": 48}}, 45),
        ("qwen3-vl", {"max_pixels": 1024}, 16),
        ("qwen3-vl", {"size": {"longest_edge": 256}}, 4),
        ("gemma4-edge", {"max_soft_tokens": 36}, 36),
    ],
)
def test_the_operator_may_change_the_processor(saved, name, overrides, num_tokens):
    llm = LLM(saved(name), mm_processor_kwargs=overrides, kv_cache_tokens=512)
    assert answer(llm, random_picture(100, 100)).prompt_token_ids.count(3) == num_tokens


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("qwen3-vl", {"max_pixel": 5}, "has max_pixel, but this model takes only .*max_pixels"),
        ("qwen3-vl", {"max_pixels": "many"}, "max_pixels must be a positive integer"),
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan True is not supported"),
        ("gemma4-edge", {"max_soft_tokens": 1120}, "at most 85"),
        ("gemma4-large", {"max_soft_tokens": 80}, "more than the sliding window's 72"),
        ("mistral3", {"image_std": [1, 0, 1]}, "image_std must not be 0"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(saved, name, overrides, cause):
    with pytest.raises(StokerError, match=cause):
        LLM(saved(name), mm_processor_kwargs=overrides)


def test_settings_are_read_where_transformers_5_saves_them(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3-vl"), tmp_path / "copy")
    (old := folder / "preprocessor_config.json").rename(new := folder / "processor_config.json")
    new.write_text(json.dumps({"image_processor": json.loads(new.read_text())}))
    assert not old.exists()
    found, expected = (describe_tower(locate(str(f)), {}) for f in (folder, saved("qwen3-vl")))
    assert found.processor == expected.processor


def test_a_tile_that_is_no_whole_number_of_patches_and_a_sparse_config(tmp_path):
    """As in the 2B SmolVLM models."""
    config = VISION_FAMILIES["idefics3"].config
    vision, text = config["vision_config"] | {"patch_size": 7}, {"num_attention_heads": 32}
    changes = {"scale_factor": 1, "text_config": config["text_config"] | text}
    folder = save_vision_checkpoint(tmp_path, "idefics3", vision_config=vision, **changes)
    saved = json.loads((folder / "config.json").read_text())
    del saved["text_config"]["num_attention_heads"]
    (folder / "config.json").write_text(json.dumps(saved))
    assert errors(folder, "idefics3", backend="torch").max() < 1e-4


def test_an_adapter_that_changes_the_tower_answers_only_text(saved, tmp_path):
    shapes = {
        "text_model.layers.0.self_attn.q_proj": 128,
        "connector.modality_projection.proj": 256,
    }
    tensors = {}
    for module, width in shapes.items():
        tensors[f"base_model.model.model.{module}.lora_A.weight"] = np.ones((4, width), "f")
        tensors[f"base_model.model.model.{module}.lora_B.weight"] = np.full((128, 4), 0.01, "f")
    base = str(saved("idefics3"))
    llm = LLM(save_adapter(tmp_path, tensors=tensors, base_model_name_or_path=base))
    assert answer(llm, "Hi").outputs != answer(LLM(base), "Hi").outputs
    with pytest.raises(RequestError, match="also changes the vision tower"):
        answer(llm, random_picture(9, 9))


def test_a_tower_that_fails_to_load_or_has_no_token_leaves_text(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("gemma3"), tmp_path / "copy")
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<image_soft_token>", "<other>"))
    with pytest.raises(RequestError, match="its tokenizer lacks <image_soft_token>"):
        answer(LLM(folder), random_picture(9, 9))

    def no_room(*_):
        raise StokerError("the weights do not fit")

    monkeypatch.setattr(native_tower, "check_weights_fit", no_room)
    llm = LLM(saved("gemma3"), backend="native")
    assert answer(llm, "Hi").outputs[0].token_ids
    with pytest.raises(RequestError, match="vision tower cannot be used"):
        answer(llm, random_picture(9, 9))


def test_a_checkpoint_without_its_tower_still_serves_text(saved, tmp_path, caplog):
    folder = shutil.copytree(saved("gemma3"), tmp_path / "copy")
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "vision" not in name}, path)
    llm = LLM(folder)
    assert "Serving only text" in caplog.text and "lacks the tensor" in caplog.text
    assert answer(llm, "Hi").outputs == answer(LLM(saved("gemma3")), "Hi").outputs
    with pytest.raises(RequestError, match="vision tower cannot be used"):
        answer(llm, random_picture(9, 9))


@pytest.mark.slow
def test_smolvlm_sees_real_pictures_as_transformers_does():
    """The first is cut into tiles. int8's KL divergence on text alone is about 0.002."""
    import transformers
    from scipy.special import log_softmax
    from sklearn.datasets import load_sample_images

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    pagoda, flower = map(Image.fromarray, load_sample_images().images)
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    renderer = plan_model(EngineConfig(model=name)).renderer
    for picture in pagoda, flower.rotate(90, expand=True), flower.crop((0, 0, 640, 90)):
        text = "<|im_start|>User:<image>Hi<end_of_utterance>\nAssistant:"
        expected = processor(text=[text], images=[[picture]])["input_ids"][0]
        assert renderer.encode(ChatPrompt([user_message(picture, "Hi")])) == list(expected)

    for picture, edge, word in (
        (pagoda.crop((0, 0, 400, 200)), 1024, "roof"),
        (flower, 512, "flower"),
    ):
        content, size = [picture, "Describe this picture in detail."], {"longest_edge": edge}
        options = {"mm_processor_kwargs": {"size": size}, "max_num_batched_tokens": 256}
        _, generated, logits = logits_of_a_chat(name, content, 64, **options)
        processor.image_processor.size = type(processor.image_processor.size)(**size)
        _, expected = reference_answer(name, processor, content, generated[:-1])
        ours, theirs = (log_softmax(each[-64:], 1) for each in (logits, expected))
        assert (np.exp(theirs) * (theirs - ours)).sum(1).mean() < 0.005
        assert word in processor.decode(generated)
