"""Safetensors files are read as the library reads them, and damage is named."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from stoker import StokerError
from stoker.checkpoint import safetensors as reader

VALUES = np.arange(5 * 70 * 90, dtype=np.float32).reshape(5, 70, 90)


@pytest.fixture
def path(tmp_path):
    tensors = {"a": VALUES, "scalar": np.array(7), "empty": np.zeros(0), "flags": np.ones(3, bool)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("mapped_bytes", [100, 2**20])
@pytest.mark.parametrize(
    "index", [(), np.s_[1:4,], np.s_[4:5, 3:70], np.s_[0:5, 0:70, 1:90:2], np.s_[2:2,]], ids=str
)
def test_any_part_is_read(path, monkeypatch, index, mapped_bytes):
    monkeypatch.setattr(reader, "_MAPPED_BYTES", mapped_bytes)
    views = reader.file_views(path)
    np.testing.assert_array_equal(views["a"].read(index), VALUES[index], strict=True)
    assert views["scalar"].read_all() == 7


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": {"dtype": "F32", "shape": [2]}},
        {"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}},
        {"a": {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}},
    ],
    ids=str,
)
def test_a_damaged_header(path, header):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(StokerError, match="is cut off or damaged"):
        reader.file_views(path)


def test_a_file_that_is_emptied_after_it_was_opened(path):
    views = reader.file_views(path)
    path.write_bytes(b"")
    for read in (views["a"].read_all, lambda: reader.file_views(path)):
        with pytest.raises(StokerError, match="is cut off or damaged"):
            read()
