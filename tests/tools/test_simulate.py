import json
import random

import pytest
from PIL import Image
from support.server import error_line, run_stoker

from stoker import StokerError
from stoker.tools.simulate.network import Network
from stoker.tools.simulate.plot import save_plot
from stoker.tools.simulate.study import run_study
from stoker.tools.simulate.traffic import TracedRequest
from stoker.tools.simulate.worker import Hardware, TimedWorker

HARDWARE = Hardware(
    cache_tokens=2048,
    block_size=16,
    prefill_speed=1000,
    decode_speed=50,
    max_num_seqs=8,
    max_num_batched_tokens=128,
)


def chats():
    rng = random.Random(0)
    turns = [(chat, turn) for turn in range(1, 7) for chat in rng.sample(range(12), 12)]
    return [
        {
            "timestamp": 100 * number,
            "input_length": 64 * turn - 3,
            "output_length": rng.randrange(40),
            "hash_ids": [100 * chat + block for block in range(4 * turn)],
        }
        for number, (chat, turn) in enumerate(turns)
    ]


def test_a_trace_as_an_editor_saves_it_gives_figures_and_a_plot(tmp_path):
    lines = ["# chats", "", *map(json.dumps, chats()), ""]
    (tmp_path / "t.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    flags = ["--workers", 4, "--kv-cache-tokens", 2048, "--block-size", 16]
    command = ["simulate", tmp_path / "t.jsonl", *flags]
    report = json.loads(run_stoker(*command, "--json", "--plot", tmp_path / "p.svg").stdout)
    ours, robin = (report["policies"][name] for name in ("cache-aware", "round-robin"))
    assert ours["requests"] == 72
    assert robin["utilization"] == pytest.approx(0.7, abs=0.1)
    assert robin["hit_rate"] < ours["hit_rate"] <= report["pooled_hit_rate"]
    assert "least-loaded" in (tmp_path / "p.svg").read_text()
    assert (report["network"], ours["moved_tokens"]) == (None, 0)
    table = run_stoker(*command, "--policy", "cache-aware").stdout
    assert "Simulated" in table and f"{ours['hit_rate']:.1%}" in table

    flags = ["--kv-transfer", "--kv-bytes-per-token", 1000, "--network-bandwidth", 50]
    moving = json.loads(run_stoker(*command, *flags, "--json").stdout)
    figures = moving["policies"]["round-robin"]
    assert moving["seconds"] == report["seconds"]
    assert figures["hit_rate"] > 1.5 * robin["hit_rate"]
    assert figures["network_bytes"] >= 1000 * figures["moved_tokens"] > 0  # some came too late
    capacity = 4 * 50e6 * moving["seconds"]
    assert figures["network_utilization"] == pytest.approx(figures["network_bytes"] / capacity)


@pytest.mark.parametrize(
    ("name", "saved", "start"),
    [("p.png", "p.png", b"\x89PNG"), ("p", "p.png", b"\x89PNG"), ("p.PDF", "p.PDF", b"%PDF")],
)
def test_a_plot_of_one_request_in_each_format(tmp_path, name, saved, start):
    study = run_study([TracedRequest(1000, 3, 0, [])], 1, HARDWARE, ["round-robin"], None)
    save_plot(study, tmp_path / name)
    assert (tmp_path / saved).read_bytes().startswith(start)
    if saved.endswith("png"):
        assert (0x1F, 0x77, 0xB4) in {
            rgb for _, rgb in Image.open(tmp_path / saved).getcolors(9999)
        }


@pytest.mark.parametrize("name", ["p.txt", "absent/p.svg", "absent/p.png"])
def test_a_plot_that_cannot_be_written_is_named(tmp_path, name):
    study = run_study([TracedRequest(1000, 3, 0, [])], 1, HARDWARE, ["round-robin"], None)
    with pytest.raises(StokerError, match=f"cannot write .*{name}"):
        save_plot(study, tmp_path / name)


def test_times_follow_from_the_speeds():
    trace = [TracedRequest(256, 3, seconds * 1000, list(range(16))) for seconds in (0, 10)]
    outcome = run_study(trace, 1, HARDWARE, ["cache-aware"], None).outcomes["cache-aware"]
    assert outcome.ttft_seconds == pytest.approx([256 / 1000, 1 / 50])
    assert (outcome.hit_tokens, outcome.computed_tokens) == (240, [256 + 16 + 2 * 2])


def moved(trace, num_workers, tokens_per_second, latency=0.0):
    """Under round-robin, so each request goes to the next worker."""
    network = Network(tokens_per_second, latency, 1)
    study = run_study(trace, num_workers, HARDWARE, ["round-robin"], None, network=network)
    return study.outcomes["round-robin"]


def asked(seconds, chat=0, num_blocks=32, num_output_tokens=1):
    ids = [1000 * chat + block for block in range(num_blocks)]
    return TracedRequest(16 * num_blocks + 1, num_output_tokens, seconds * 1000, ids)


def test_a_move_takes_two_round_trips_and_its_bytes():
    outcome = moved([asked(0), asked(10)], 2, 5120, latency=0.003)
    assert outcome.ttft_seconds[1] == pytest.approx(4 * 0.003 + 512 / 5120 + 1 / 50)
    assert (outcome.hit_tokens, outcome.moved_tokens, outcome.computed_tokens[1]) == (512, 512, 1)
    assert outcome.network_bytes == 512


def test_two_pulls_share_their_senders_link():
    outcome = moved([asked(0), asked(10), asked(10)], 3, 5120)
    assert outcome.ttft_seconds[1:] == pytest.approx([0.1 + 1 / 50, 0.2 + 1 / 50])


def test_other_sequences_run_during_a_move():
    trace = [asked(0), asked(10), asked(10, 1, 0), asked(10.01, 2, 0)]
    assert sorted(moved(trace, 2, 1280).ttft_seconds)[:3] == pytest.approx([0.02, 0.02, 0.42])


def test_blocks_that_the_source_evicts_in_mid_move_are_computed():
    outcome = moved([asked(0), asked(10), asked(10.01, 1, 110)], 2, 1280)
    assert outcome.moved_tokens == outcome.hit_tokens == (128 - 111) * 16
    assert outcome.computed_tokens[1] == 513 - outcome.moved_tokens


def test_a_link_that_is_measured_to_be_slower_than_computing_is_given_up():
    outcome = moved([asked(10 * turn, turn // 2) for turn in range(6)], 2, 500)
    assert outcome.moved_tokens == 512


def test_a_hot_prefix_is_computed_once_and_spreads():
    rng = random.Random(0)
    trace = [
        TracedRequest(1024 + 128, 4, 130 * (turn + rng.random()), list(range(64)))
        for turn in range(60)
    ]
    study = run_study(trace, 2, HARDWARE, ["cache-aware"], None, network=Network(25_000, 0.001, 1))
    outcome = study.outcomes["cache-aware"]
    assert outcome.hit_tokens == 59 * 1024
    assert min(outcome.computed_tokens) > 20 * 128


@pytest.mark.parametrize("network", [None, Network(50_000, 0.001, 1)])
def test_running_like_steps_as_one_changes_nothing(monkeypatch, network):
    def ttft():
        trace = [TracedRequest(**request) for request in chats()]
        study = run_study(trace, 2, HARDWARE, ["least-loaded"], 0.71, network=network)
        return study.outcomes["least-loaded"]

    joined = ttft()
    monkeypatch.setattr(TimedWorker, "_num_equal_steps", lambda *_: 1)
    assert sorted(ttft().ttft_seconds) == pytest.approx(sorted(joined.ttft_seconds))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no requests"),
        ('{"input_length": 5}\n{"input_length": -1}', "line 2"),
        ('{"input_length": 400000}', "raise --kv-cache-tokens"),
        ('{"input_length": 64, "hash_ids": [1, 2]}', "set --block-size"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, text, words):
    (tmp_path / "t.jsonl").write_text(text)
    assert words in error_line(run_stoker("simulate", tmp_path / "t.jsonl"))
