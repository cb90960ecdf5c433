import json
import random

import pytest
from PIL import Image
from support.server import error_line, run_stoker

from stoker import StokerError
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
    table = run_stoker(*command, "--policy", "cache-aware").stdout
    assert "Simulated" in table and f"{ours['hit_rate']:.1%}" in table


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


def test_running_like_steps_as_one_changes_nothing(monkeypatch):
    def ttft():
        trace = [TracedRequest(**request) for request in chats()]
        return run_study(trace, 2, HARDWARE, ["least-loaded"], 0.71).outcomes["least-loaded"]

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
