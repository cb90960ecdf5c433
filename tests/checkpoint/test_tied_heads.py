"""A config that ties the head, over files that may hold one."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker import LLM, StokerError
from stoker.backends.base import Chunk
from stoker.config.engine import EngineConfig
from stoker.models.weights_mapper import EMBEDDING, HEAD
from stoker.plugins.runner import Runner

PROMPT = random_tokens(40)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture
def with_head(tied, tmp_path):
    def save(make_head, keeps_embedding=True):
        folder = shutil.copytree(tied, tmp_path / "model")
        tensors = load_file(folder / "model.safetensors")
        tensors[HEAD] = np.ascontiguousarray(make_head(tensors[EMBEDDING].copy()))
        if not keeps_embedding:
            del tensors[EMBEDDING]
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return save


def logits(backend):
    return run_together(backend, [PROMPT], [40])[0]


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
def test_a_different_head_gives_the_bits_of_an_untied_config(with_head, backend, caplog):
    folder = with_head(np.flipud)
    actual = logits(open_backend(folder, backend=backend))
    assert "differs from its embedding" in caplog.text
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": False}))
    assert np.array_equal(actual, logits(open_backend(folder, backend=backend)))


def test_a_plugins_runner_agrees_with_transformers(with_head):
    folder = with_head(np.flipud)
    runner = Runner(EngineConfig(model=str(folder), backend="torch", device="cpu", threads=1), 32)
    runner.allocate(2)
    actual = runner.forward([Chunk(PROMPT, 0, [0, 1], 40)]).to_array()
    assert relative_error(actual, reference_logits(folder, [PROMPT])[0]).max() < 1e-4


def test_one_changed_value_in_the_last_row_unties(tied, with_head, monkeypatch):
    def change(head):
        head[-1, -1] += 1
        return head

    monkeypatch.setattr("stoker.checkpoint.quantize._SLAB_VALUES", 128 * 100)
    one, two = (open_backend(each, backend="native") for each in (tied, with_head(change)))
    assert two.weight_bytes > one.weight_bytes


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_an_equal_head_changes_neither_memory_nor_bits(tied, with_head, keeps_embedding):
    folders = tied, with_head(np.copy, keeps_embedding)
    one, two = (open_backend(each, backend="native") for each in folders)
    assert one.weight_bytes == two.weight_bytes
    assert np.array_equal(logits(one), logits(two))


def test_a_head_of_another_shape_is_refused(with_head):
    with pytest.raises(StokerError, match=r"lm_head\.weight has shape"):
        LLM(with_head(lambda head: head[:5]))
