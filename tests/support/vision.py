"""Tiny random vision checkpoints, with transformers as the oracle for their ids and logits."""

import base64
import io
import json
import sys
from importlib import import_module
from typing import NamedTuple

import numpy as np
from PIL import Image

from stoker.config.engine import EngineConfig
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.sampling_params import SamplingParams
from stoker.runtime.loader import load_llm_engine
from support.families import FAMILIES, MINISTRAL3
from support.tiny import save_tiny_checkpoint, save_tiny_tokenizer

IMAGE_TOKEN_ID = 3  # each family's first special token


class VisionFamily(NamedTuple):
    config: dict
    processor: str  # the start of its classes' names in transformers
    settings: dict  # of the image processor
    tokens: dict  # by the tokenizer's name for each
    placeholder: str  # what the chat template writes for an image


def _text(family, **changes):
    return {k: v for k, v in FAMILIES[family].items() if k != "gain"} | changes


_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_NORMALISED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_IDEFICS_TOKENS = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
_IDEFICS_TOKENS |= {"global_image_token": "<global-img>", "end_token": "<end_of_utterance>"}
_GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}


def _gemma4(model_type, text, vision):
    config = {"model_type": model_type, "text_config": text, "vision_config": vision}
    settings = {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 3}
    return VisionFamily(config, "Gemma4", settings, _GEMMA4_TOKENS, "<|image|>")


def _gemma4_tower(**own):
    return _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256} | own


def _qwen(model_type, text, **own):
    vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2} | own
    vision |= {"patch_size": 4, "out_hidden_size": 128, "num_position_embeddings": 36}
    config = {"model_type": model_type, "text_config": text, "vision_config": vision}
    settings = _NORMALISED | {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 4096}}
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    return VisionFamily(config, "Qwen3VL", settings, _QWEN_TOKENS, placeholder)


_GEMMA4_LARGE = _text("gemma4-unified", sliding_window=72, use_bidirectional_attention="vision")
_QWEN3_VL = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": _QWEN_ROPE | {"mrope_section": [6, 5, 4]},
}
_QWEN3_5_ROPE = _QWEN_ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
VISION_FAMILIES = {
    "idefics3": VisionFamily(
        {
            "model_type": "idefics3",
            "scale_factor": 2,
            "text_config": {"model_type": "llama"},
            "vision_config": _TOWER | {"image_size": 24},
        },
        "Idefics3",
        _NORMALISED | {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
        _IDEFICS_TOKENS,
        "<image>",
    ),
    "gemma3": VisionFamily(
        {
            "model_type": "gemma3",
            "mm_tokens_per_image": 36,
            "text_config": _text("gemma3"),
            "vision_config": _TOWER | {"image_size": 48, "vision_use_head": False},
        },
        "Gemma3",
        _NORMALISED | {"size": {"height": 48, "width": 48}},
        {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "<start_of_image>",
    ),
    "gemma4-edge": _gemma4("gemma4", _text("gemma4-edge"), _gemma4_tower(use_clipped_linears=True)),
    "gemma4-large": _gemma4(
        "gemma4",
        _GEMMA4_LARGE | {"model_type": "gemma4_text"},
        _gemma4_tower(standardize=True),
    ),
    "gemma4-unified": _gemma4(
        "gemma4_unified",
        _GEMMA4_LARGE,
        {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 70},
    ),
    "qwen3-vl": _qwen("qwen3_vl", _QWEN3_VL, deepstack_visual_indexes=[0, 1]),
    "qwen3-vl-moe": _qwen(
        "qwen3_vl_moe",
        _QWEN3_VL | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
        deepstack_visual_indexes=[1],
    ),
    "qwen3.5": _qwen("qwen3_5", _text("qwen3.5", rope_parameters=_QWEN3_5_ROPE)),
    "mistral3": VisionFamily(
        {
            "model_type": "mistral3",
            "multimodal_projector_bias": True,
            "text_config": MINISTRAL3 | {"tie_word_embeddings": True},
            "vision_config": _TOWER
            | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"},
        },
        "Pixtral",
        _NORMALISED | {"size": {"longest_edge": 64}, "patch_size": {"height": 4, "width": 4}},
        {
            "image_token": "[IMG]",
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
        },
        "[IMG]",
    ),
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_vision_checkpoint(folder, name, **changes):
    """`changes` replace keys of its config."""
    family = VISION_FAMILIES[name]
    is_index = family.config["model_type"] in ("gemma3", "mistral3")
    token = {"image_token_index" if is_index else "image_token_id": IMAGE_TOKEN_ID}
    save_tiny_checkpoint(
        folder, gain=1.0, **json.loads(json.dumps(family.config | token | changes))
    )
    _fill_buffers(folder / "model.safetensors")
    save_tiny_tokenizer(folder, list(family.tokens.values()))
    template = _TEMPLATE.replace("PLACEHOLDER", family.placeholder)
    config = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": template}
    config["extra_special_tokens"] = family.tokens
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(_image_processor(family).to_json_string())
    return folder


def _fill_buffers(path):
    """Gemma 4's limits and statistics, so that each changes the result."""
    from safetensors.numpy import load_file, save_file

    tensors, random = load_file(path), np.random.default_rng(0)
    for name, values in tensors.items():
        if name.endswith(("put_min", "put_max", "std_scale")):
            sign = -1 if name.endswith("min") else 1
            tensors[name] = np.array(sign * random.uniform(1, 2, values.shape), values.dtype)
        elif name.endswith("std_bias"):
            tensors[name] = random.normal(0, 4, values.shape).astype(values.dtype)
    save_file(tensors, path, {"format": "pt"})


def _image_processor(family, **changes):
    import transformers

    name = family.processor.replace("Qwen3VL", "Qwen2VL")
    return getattr(transformers, f"{name}ImageProcessorPil")(**family.settings | changes)


def reference_processor(folder, name):
    """The family's processor in transformers, without those for video and sound."""
    import transformers

    family = VISION_FAMILIES[name]
    # The 12B's own needs torchvision. It cuts the same pixels into patches as large as a token.
    changes = {"patch_size": 12, "pooling_kernel_size": 1} if name == "gemma4-unified" else {}

    # Pixtral's imports one function of sizes from a module that needs torchvision.
    pixtral = "transformers.models.pixtral.image_processing"
    sys.modules.setdefault(f"{pixtral}_pixtral", import_module(f"{pixtral}_pil_pixtral"))
    package = family.processor.lower().replace("vl", "_vl")
    module = import_module(f"transformers.models.{package}.processing_{package}")

    class Processor(getattr(module, f"{family.processor}Processor")):
        def check_argument_for_proper_class(self, *arguments):
            pass

    options = {
        "Idefics3": {"image_seq_len": 9},
        "Gemma3": {"image_seq_length": 36},
        "Gemma4": {"feature_extractor": None, "video_processor": None},
        "Pixtral": {"patch_size": 4, "spatial_merge_size": 2},
    }
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return Processor(
        image_processor=_image_processor(family, **changes),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        **options.get(family.processor, {}),
    )


def reference_answer(folder, processor, content, later_ids=()):
    """The ids of a chat of one message, and float32 logits for those and for `later_ids`.

    `content` is texts and pictures.
    """
    import torch
    import transformers

    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in content
    ]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    pictures = [each for each in content if not isinstance(each, str)]
    inputs = processor(text=[text], images=[pictures], return_tensors="pt")
    token_ids = inputs["input_ids"][0].tolist()
    later = torch.tensor([later_ids], dtype=torch.long)
    for key in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[key] = torch.cat([inputs[key], later * (key == "input_ids")], 1)
    inputs = {k: v for k, v in inputs.items() if k != "attention_mask" and torch.is_tensor(v)}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return token_ids, model(**inputs, use_cache=False).logits[0].numpy()


def logits_of_a_chat(folder, content, num_generated=4, **options):
    """The prompt's ids, the tokens that follow, and the logits of all but the last of those."""
    sizes = {"kv_cache_tokens": 2048, "max_num_batched_tokens": 50, "max_num_seqs": 2}
    config = EngineConfig(model=str(folder), speculation=False, **sizes | options)
    engine, rows = load_llm_engine(config), []
    forward = engine.engine.backend.forward

    def spy(batch):
        rows.append((logits := forward(batch)).to_array().copy())
        return logits

    engine.engine.backend.forward = spy
    chat = ChatPrompt([user_message(*content)])
    params = SamplingParams(
        max_tokens=num_generated, temperature=0, prompt_logprobs=0, ignore_eos=True
    )
    deltas = engine.run([GenerationRequest([chat], params)])
    generated = [token for _, delta in deltas for token in delta.token_ids]
    return engine.input_processor.renderer.encode(chat), generated, np.concatenate(rows)


def random_picture(width, height, seed=0):
    """Blotches of colour, some pixels wide."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 5 + 1, width // 5 + 1, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize((width, height), Image.BICUBIC)


def data_url(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def user_message(*content):
    """In OpenAI's format, from texts and pictures."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_url(each)}}
        for each in content
    ]
    return {"role": "user", "content": parts}
