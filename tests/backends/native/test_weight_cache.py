import gc
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.families import FAMILIES
from support.steps import open_backend, run_together
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker.backends.native.packing import Packer

PROMPT = random_tokens(40)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def packings(monkeypatch):
    """Grows by one each time that weights are packed."""
    calls, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *arguments: calls.append(pack(*arguments)))
    return calls


def logits(folder, cache, **options):
    backend = open_backend(folder, backend="native", cache_dir=str(cache), **options)
    return run_together(backend, [PROMPT], [40])[0]


def entries(cache):
    return sorted(cache.glob("weights-v1/*"))


def test_a_second_start_maps_the_same_weights(tiny_llama, cache, packings):
    first = logits(tiny_llama, cache)
    assert np.array_equal(logits(tiny_llama, cache, threads=1, max_model_len=64), first)
    assert len(packings) == len(entries(cache)) == 1
    assert entries(cache)[0].parent.stat().st_mode & 0o077 == 0
    assert np.array_equal(logits(tiny_llama, cache / "none", weight_cache_size=0), first)
    assert not (cache / "none").exists()


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-edge", "gpt-oss", "phi4-longrope"])
def test_another_process_finds_the_entry(tmp_path, cache, packings, family):
    folder = save_tiny_checkpoint(tmp_path / "model", **FAMILIES[family])
    program = (  # which writes in the background, and exits at once
        "import sys, stoker.backends.native.weight_cache as cache; cache._QUICK_BYTES = 0;"
        "import stoker; stoker.LLM(sys.argv[1], cache_dir=sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", program, folder, cache], check=True)
    logits(folder, cache)
    assert len(entries(cache)) == 1 and not packings


def test_mapped_weights_do_not_count_as_free_memory(tiny_llama, cache, monkeypatch):
    monkeypatch.setattr("stoker.utils.host.free_memory", lambda: 2**34)
    first = open_backend(tiny_llama, backend="native", cache_dir=str(cache))
    gc.collect()
    before = first.free_memory()
    second = open_backend(tiny_llama, backend="native", cache_dir=str(cache))
    assert before - first.free_memory() >= second.weight_bytes


def test_a_process_with_no_home_keeps_none(tiny_llama, caplog):
    with caplog.at_level(logging.WARNING):
        assert logits(tiny_llama, "~no-such-user/cache").any()
    assert "there is no home folder" in caplog.text


def test_each_format_has_its_own_entry(tiny_llama, cache):
    for options in ({}, {"weights": "int4"}, {"calibration": False}) * 2:
        unkept = logits(tiny_llama, cache, weight_cache_size=0, **options)
        assert np.array_equal(logits(tiny_llama, cache, **options), unkept)
    assert len(entries(cache)) == 3


def test_one_changed_weight_is_noticed_though_the_file_s_time_is_put_back(
    tiny_llama, tmp_path, cache, monkeypatch
):
    monkeypatch.setattr("stoker.checkpoint.base._NUM_SAMPLES", 1)
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    before, path = logits(folder, cache), folder / "model.safetensors"
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(times.st_size // 8 * 4)
        file.write(np.float32(3).tobytes())
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = logits(folder, cache)
    assert np.array_equal(after, logits(folder, cache, weight_cache_size=0))
    assert not np.array_equal(after, before)


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "a flipped bit": lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
    "zeroed": lambda data: bytes(len(data)),
    "other bits": lambda data: data.replace(b"[7,true]", b"[6,true]"),
    "a later version": lambda data: data.replace(b'"version":1', b'"version":2'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(tiny_llama, cache, packings, caplog, damage):
    expected = logits(tiny_llama, cache)
    (path,) = entries(cache)
    whole = path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole))
    with caplog.at_level(logging.WARNING):
        assert np.array_equal(logits(tiny_llama, cache), expected)
    assert str(path) in caplog.text
    assert len(packings) == 2 and path.read_bytes() == whole


def test_the_entry_that_was_loaded_longest_ago_makes_way(tiny_llama, cache, packings):
    logits(tiny_llama, cache)
    (kept,) = entries(cache)
    bound = 2.2 * kept.stat().st_size / 2**30
    for weights in ("int6", "int8", "int5"):
        logits(tiny_llama, cache, weights=weights, weight_cache_size=bound)
    assert len(packings) == 3 and len(entries(cache)) == 2 and kept.exists()


def test_only_an_abandoned_partial_file_is_removed(tiny_llama, cache):
    old, new = (cache / "weights-v1" / f"{name}.partial" for name in ("old", "new"))
    for folder in (old, new):
        folder.mkdir(parents=True)
        (folder / "weights").write_bytes(b"half")
        os.utime(folder, (0, 0))
    os.utime(old / "weights", (0, 0))
    logits(tiny_llama, cache)
    assert new.exists() and not old.exists()


@pytest.mark.parametrize("obstacle", ["too large", "not a folder", "a full disk"])
def test_weights_that_cannot_be_kept_are_served_with_a_warning(
    tiny_llama, cache, caplog, monkeypatch, obstacle
):
    if obstacle == "not a folder":
        cache.write_text("")
    elif obstacle == "a full disk":
        monkeypatch.setattr("stoker.backends.native.weight_cache._SPARE_DISK_BYTES", 2**62)
    with caplog.at_level(logging.WARNING):
        actual = logits(tiny_llama, cache, weight_cache_size=1e-6 if "large" in obstacle else 1)
    assert np.array_equal(actual, logits(tiny_llama, cache, weight_cache_size=0))
    assert "are not kept" in caplog.text and not entries(cache)


def test_workers_that_start_together_leave_one_whole_entry(tiny_llama, cache, packings):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: logits(tiny_llama, cache), range(4)))
    packings.clear()
    results.append(logits(tiny_llama, cache))
    assert all(np.array_equal(each, results[0]) for each in results)
    assert len(entries(cache)) == 1 and not packings
