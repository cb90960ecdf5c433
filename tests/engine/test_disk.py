"""The disk cache, on a back end whose answers show any wrong byte."""

import errno
import gc
import os
import shutil
import stat
import threading

import pytest
from support.fake_backend import BLOCK_SIZE, fake_engine, held_blocks, make_sequence, run_to_end

from stoker.engine.kv_cache.connectors.disk import connector, writer
from stoker.engine.kv_cache.connectors.disk.entries import EntryFolder
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup

PROMPT = [0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0, 2, 2, 4, 4, 1]  # four blocks and a token
OTHER, THIRD = ([first, *PROMPT[1:]] for first in (3, 4))


def ask(folder, prompt=PROMPT, salt=None, **options):
    """In a new engine. Returns the blocks that it did not compute."""
    engine, _ = fake_engine(folder=folder, **options)
    sequence, alone = (make_sequence(prompt, 2, salt, logprobs=1) for _ in range(2))
    scores = [output.logprobs for output in run_to_end(engine, sequence)]
    assert scores == [output.logprobs for output in run_to_end(fake_engine()[0], alone)]
    engine.connector.flush()
    assert not any(held_blocks(engine))
    return sequence.num_cached_tokens // BLOCK_SIZE


def file_of(folder, index, prompt=PROMPT):
    return folder.path / folder.name(
        CacheGroup.FULL, make_sequence(prompt).block_hash(index, BLOCK_SIZE)
    )


@pytest.fixture
def folder(tmp_path):
    return EntryFolder(tmp_path / "cache", b"one model")


def test_blocks_outlive_a_restart_but_not_a_change_of_salt(folder):
    assert [ask(folder), ask(folder), ask(folder, salt="a")] == [0, 4, 0]


@pytest.mark.parametrize("model", [{"window": 6}, {"num_states": 2}])
def test_windows_and_states_are_kept_near_a_prompts_end(folder, model):
    prompt = [*PROMPT, 3]
    assert [ask(folder, prompt, spare_windows=0, **model) for _ in range(2)] == [0, 4]
    assert len(list(folder.path.iterdir())) == 4 + (2 if "window" in model else 1)


def test_blocks_outlive_eviction(folder):
    engine, _ = fake_engine(num_blocks=5, folder=folder)
    sequences = [make_sequence(prompt, 1) for prompt in (PROMPT, OTHER, PROMPT)]
    run_to_end(engine, *sequences)
    assert [each.num_cached_tokens for each in sequences] == [0, 0, 16]
    assert engine.stats().scheduler.loaded_tokens == 16


def test_running_sequences_go_on_while_the_disk_is_read(folder, monkeypatch):
    ask(folder)
    read, may_read = folder.read, threading.Event()
    monkeypatch.setattr(folder, "read", lambda *args: may_read.wait() and read(*args))
    engine, _ = fake_engine(folder=folder)
    engine.add_request([restored := make_sequence(PROMPT, 1), running := make_sequence([5], 10)])
    try:
        assert [output.sequence for _ in range(10) for output in engine.step()] == [running] * 10
    finally:
        may_read.set()
    run_to_end(engine)
    assert restored.num_cached_tokens == 16


def test_any_damaged_byte_is_a_miss_that_heals(folder):
    ask(folder)
    path = file_of(folder, 2)
    whole = path.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for damaged in (*flipped, whole[:-1], whole[:10], b"", file_of(folder, 1).read_bytes()):
        path.write_bytes(damaged)
        assert ask(folder) == 2
        assert path.read_bytes() == whole


def test_another_models_entries_are_misses_and_are_evicted_first(tmp_path, folder):
    ask(folder, OTHER)
    size = sum(path.stat().st_size for path in folder.path.iterdir())
    foreign = EntryFolder(tmp_path / "foreign", b"one model, retrained")  # same file names
    ask(foreign)
    shutil.copytree(foreign.path, folder.path, dirs_exist_ok=True)
    assert ask(folder, THIRD, disk_bytes=2 * size) == 0
    assert ask(folder, OTHER, disk_bytes=2 * size) == 4
    shutil.copytree(foreign.path, folder.path, dirs_exist_ok=True)
    assert ask(folder) == 0


def test_the_least_recently_used_goes_and_its_end_first(folder):
    ask(folder)
    ask(folder, OTHER)
    size = sum(path.stat().st_size for path in folder.path.iterdir())
    for path in folder.path.iterdir():
        os.utime(path, (0, 0))
    assert ask(folder) == 4
    ask(folder, THIRD[:5], disk_bytes=size)
    assert (ask(folder), ask(folder, OTHER)) == (4, 3)


def test_a_full_disk_fails_no_request(folder, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(
            "stoker.engine.kv_cache.connectors.disk.entries._front", refuse
        )  # once the file is open
        assert ask(folder) == 0
    assert caplog.text.count("No space left") == 1
    assert not list(folder.path.iterdir())
    assert [ask(folder), ask(folder)] == [0, 4]


def test_a_folder_that_is_deleted_in_use_fails_no_request(folder):
    ask(folder)
    engine, _ = fake_engine(folder=folder)
    shutil.rmtree(folder.path)
    run_to_end(engine, sequence := make_sequence(PROMPT, 2))
    assert (sequence.num_cached_tokens, sequence.num_generated) == (0, 2)


@pytest.mark.parametrize("pattern", ["cache", "cache/*", "cache/*/*"])
def test_the_cache_fills_again_after_its_folder_or_its_files_are_deleted(
    folder, tmp_path, monkeypatch, pattern
):
    monkeypatch.setattr(connector, "_CHECK_SECONDS", 0)
    engine, _ = fake_engine(num_blocks=5, folder=folder)

    def cached_tokens(*prompts):
        sequences = [make_sequence(prompt, 1) for prompt in prompts]
        run_to_end(engine, *sequences)
        engine.connector.flush()
        return [each.num_cached_tokens for each in sequences]

    cached_tokens(PROMPT, OTHER)
    for path in list(tmp_path.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert cached_tokens(PROMPT, OTHER) == [0, 0]
    assert cached_tokens(PROMPT, OTHER) == [16, 16]
    assert EntryFolder(tmp_path / "cache", b"one model").path != folder.path  # it is locked again


def test_entries_are_private_and_other_files_are_left_alone(folder):
    (notes := folder.path / "notes.txt").write_text("mine")
    ask(folder)
    assert stat.S_IMODE(folder.path.stat().st_mode) == 0o700
    assert stat.S_IMODE(file_of(folder, 0).stat().st_mode) == 0o600
    ask(folder, disk_bytes=0)
    assert list(folder.path.iterdir()) == [notes]


def test_each_holder_has_its_own_subfolder(tmp_path):
    (tmp_path / "blocks-0").symlink_to(tmp_path)
    first, second = (EntryFolder(tmp_path, b"model") for _ in range(2))
    assert (first.path.name, second.path.name) == ("blocks-1", "blocks-2")
    del first
    assert EntryFolder(tmp_path, b"model").path.name == "blocks-1"


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StokerError, match="file as a KV cache"):
        EntryFolder(tmp_path / "file", b"model")


def test_a_window_larger_than_the_writers_backlog_is_saved_as_it_is_computed(folder, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_BACKLOG_BYTES", 6 * BLOCK_SIZE)
    prompt, model = PROMPT * 6, {"window": 64, "max_num_batched_tokens": 8}
    engine, _ = fake_engine(folder=folder, **model)
    engine.scheduler.add(make_sequence(prompt, 1))
    write = folder.write
    between_steps = threading.Event()
    monkeypatch.setattr(folder, "write", lambda *args: between_steps.wait() and write(*args))
    while engine.is_busy:
        between_steps.clear()
        try:
            engine.step()
        finally:
            between_steps.set()
        engine.connector.flush()
    assert ask(folder, prompt, **model) == 25


def test_models_that_share_a_folder_may_restart_in_any_order(tmp_path):
    for order, expected in ([b"one", b"two"], 0), ([b"two", b"one"], 4):
        folders = [EntryFolder(tmp_path, identity) for identity in order]
        assert [ask(each) for each in folders] == [expected] * 2
        del folders
        gc.collect()
