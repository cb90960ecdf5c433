"""Published configs, at their real sizes and with no weights, read as transformers reads them."""

import copy
import json
import shutil

import numpy as np
import pytest
from support.published import PUBLISHED, SLIDING

from stoker import LLM, SamplingParams
from stoker.checkpoint.config import Config
from stoker.checkpoint.loader import locate
from stoker.checkpoint.views import View
from stoker.models import describe_model
from stoker.models.decoder import Attention
from stoker.models.pooling import describe_pooled_model, resolve_task
from stoker.protocol.errors import StokerError


@pytest.mark.parametrize("name", PUBLISHED)
def test_shapes_windows_and_ropes_match_transformers(name, tmp_path):
    import torch
    import transformers

    config = Config(PUBLISHED[name])
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    assert resolve_task(locate(str(tmp_path))) == "generate"
    ours = describe_model(config)
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name])).get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(settings)

    views = {
        f"model.language_model.{key}": View("BF16", tuple(tensor.shape), None)
        for key, tensor in theirs.state_dict().items()
    }
    stored = ours.weights_mapper(views)
    body = [each for each in ours.weights if each.name != "lm_head.weight"]
    assert [each for each in body if stored[each.name].shape != each.shape] == []
    assert sum(each.size for each in body) == sum(np.prod(view.shape) for view in views.values())
    assert (ours.head is ours.embedding) == settings.tie_word_embeddings
    assert ours.default_len == settings.max_position_embeddings

    rotary = type(theirs.rotary_emb)(settings)
    for layer, own, kind in zip(ours.layers, theirs.layers, settings.layer_types, strict=True):
        mixer = layer.mixer
        assert isinstance(mixer, Attention) == hasattr(own, "self_attn")
        if isinstance(mixer, Attention):
            assert mixer.cache.window == (settings.sliding_window if kind == SLIDING else None)
            assert mixer.scale == own.self_attn.scaling
            prefix = f"{kind}_" * hasattr(rotary, f"{kind}_inv_freq")
            frequencies = mixer.rope.frequencies(ours.default_len)
            np.testing.assert_allclose(frequencies, getattr(rotary, f"{prefix}inv_freq"), 1e-5)
            assert mixer.rope.gain == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


def test_an_embedder_whose_images_alone_are_bidirectional_is_accepted():
    settings = PUBLISHED["gemma-4-31B"]["text_config"]
    assert describe_pooled_model(Config(settings), "embed").output_size == 5376
    with pytest.raises(StokerError, match="bidirectional"):
        describe_pooled_model(Config(settings | {"use_bidirectional_attention": "all"}), "embed")


def test_tokens_that_the_checkpoint_suppresses_are_never_drawn(tiny_llama, tmp_path):
    def generated(folder):
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        return LLM(folder, threads=1).generate("a", params)[0].outputs[0].token_ids

    usual = generated(tiny_llama)
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    path = folder / "generation_config.json"
    path.write_text(json.dumps({"suppress_tokens": [*usual, 258_883]}))
    assert not {*generated(folder)} & {*usual}
    path.write_text(json.dumps({"suppress_tokens": 7}))
    with pytest.raises(StokerError, match="suppress_tokens must be token ids"):
        LLM(folder)
