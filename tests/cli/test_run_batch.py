"""`stoker run-batch`. Most tests run it in this process, which spares them its start."""

import errno
import gzip
import json
import logging
import os
import resource
import signal
import subprocess
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from support.embedders import save_pooled_model
from support.server import STOKER, environment, wait_until
from support.tiny import save_tiny_checkpoint

from stoker import LLM, SamplingParams, StokerError
from stoker.cli.main import app
from stoker.engine.pacing import Pacer
from stoker.entrypoints.batch import rows as batch_rows
from stoker.entrypoints.batch.index import BatchIndex
from stoker.entrypoints.batch.output import OutputFile
from stoker.runtime.generation.llm_engine import LLMEngine

FLAGS = ["--threads", "1", "--kv-cache-tokens", "4096"]
HELLO = [{"role": "user", "content": "Hello"}]


def row(custom_id, url="/v1/completions", **body):
    if url == "/v1/completions":
        body = {"prompt": f"row {custom_id}", "max_tokens": 2, "temperature": 0} | body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def lines(rows):
    return b"".join((e if isinstance(e, bytes) else json.dumps(e).encode()) + b"\n" for e in rows)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def message(result):
    return result["error"]["error"]["message"]


class Batch:
    def __init__(self, folder, model):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", model

    def arguments(self, *flags):
        given = ["run-batch", "-i", self.input, "-o", self.output, "--model", self.model]
        return [*map(str, [*given, *FLAGS, *flags])]

    def run(self, rows=None, *flags):
        if rows is not None:
            self.input.write_bytes(rows if isinstance(rows, bytes) else lines(rows))
        app(self.arguments(*flags), standalone_mode=False)
        return read(self.output) if self.output.exists() else None


@pytest.fixture
def batch(tmp_path, tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr("stoker.cli.server_options.set_up_logging", lambda *_: None)
    caplog.set_level(logging.INFO, "stoker")
    return Batch(tmp_path, tiny_llama)


def test_each_kind_of_row_gets_the_servers_answer(batch, tiny_llama, tmp_path):
    bert = save_pooled_model(tmp_path / "bert")
    greedy = {"max_tokens": 6, "temperature": 0}
    chat, text, vectors = results = batch.run(
        [
            row("chat", "/v1/chat/completions", model="llm", messages=HELLO, **greedy),
            row("text", prompt="Hello", **greedy),
            row(3, "/v1/embeddings", model="bert", input=["a", "b"], dimensions=4),
        ],
        *("--model", bert, "--served-model-name", "llm", "--served-model-name", "bert"),
    )
    assert [(each["custom_id"], each["error"]) for each in results] == [
        (name, None) for name in ("chat", "text", 3)
    ]
    assert list(chat) == ["id", "custom_id", "response", "error"]
    assert list(chat["response"]) == ["status_code", "request_id", "body"]
    with LLM(tiny_llama, threads=1) as llm:
        params = SamplingParams(**greedy)
        said, written = llm.chat(HELLO, params) + llm.generate("Hello", params)
    choice = ChatCompletion.model_validate(chat["response"]["body"]).choices[0]
    assert choice.message.content == said.outputs[0].text
    choice = Completion.model_validate(text["response"]["body"]).choices[0]
    assert choice.text == written.outputs[0].text
    data = CreateEmbeddingResponse.model_validate(vectors["response"]["body"]).data
    assert [len(each.embedding) for each in data] == [4, 4]


def test_a_bad_row_is_reported_and_stops_no_other(batch, caplog, monkeypatch):
    monkeypatch.setattr(batch_rows, "MAX_LINE_BYTES", 4000)
    cases = [
        (row("a"), "a", 200, None),
        (row("a", prompt="other"), "", 400, "line 2: custom_id 'a' is used on line 1 already"),
        (row("a"), "", 400, "line 3: custom_id 'a' is used on line 1"),
        (row(None), "", 400, "line 4: custom_id is missing"),
        (row(["b"]), "", 400, "a string or an integer"),
        (b'{"custom_id": "c", "url"', "", 400, "line 6: it is not valid JSON"),
        (b'{"custom_id": "\xe9"}', "", 400, "not UTF-8"),
        (b"[1]", "", 400, "not a JSON object"),
        (row("d", prompt="x" * 9000), "", 413, "longer than the limit of 4000"),
        (row("e") | {"method": "GET"}, "e", 400, "method must be POST, not 'GET'"),
        (row("n") | {"method": " post ", "url": "/v1/completions "}, "n", 200, None),
        (row("o", temperature=float("nan")), "o", 400, "body holds NaN or Infinity"),
        (row("f", "/v1/responses"), "f", 400, "url must be one of /v1/chat/completions"),
        (row("g") | {"body": "{}"}, "g", 400, "body must be a JSON object"),
        (row("h", stream=True), "h", 400, "cannot stream"),
        (row("i", model="SECRET"), "i", 404, "'SECRET' does not exist"),
        (row("j", temperature="SECRET"), "j", 400, "temperature"),
        (row("k", SECRET=1), "k", 400, "SECRET"),
        (row("l", prompt=[5] * 600), "l", 400, "maximum context length is 512"),
        (row("m", "/v1/embeddings", input="a"), "m", 400, "does not make embeddings"),
        (row("\x1b[2J\u2028") | {"seed": 1}, "\x1b[2J\u2028", 200, None),
    ]
    results = batch.run([case[0] for case in cases])
    for result, (_, custom_id, status, words) in zip(results, cases, strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (custom_id, status)
        assert words is None or (words in message(result) and not result["response"]["body"])
    assert len({result["id"] for result in results}) == len(cases)
    assert "21 rows" in caplog.text and "18 failed" in caplog.text
    assert "being outside `body`: 'seed'" in caplog.text
    assert "SECRET" not in caplog.text and "\x1b" not in caplog.text


def test_a_later_run_keeps_answers_and_runs_what_failed_or_is_new(batch):
    first = batch.run([row("a"), row("b", max_tokens=-5), row("c")])
    batch.output.chmod(0o640)
    # Saved again by another program, with a row mended and one added.
    rows = [row("new", max_tokens=2.0), row("c", temperature=0.0), row("b"), row("a")]
    spelt = "\ufeff" + "\r\n\r\n".join(json.dumps(e, separators=(" , ", " : ")) for e in rows)
    new, c, b, a = batch.run(spelt.encode())
    assert [a, c] == first[::2]
    assert [(each["custom_id"], each["error"]) for each in (new, b)] == [("new", None), ("b", None)]
    assert batch.output.stat().st_mode & 0o777 == 0o640
    assert sorted(batch.output.parent.iterdir()) == [batch.input, batch.output]


def test_a_damaged_output_is_mended(batch):
    whole = batch.run([row(name) for name in "abc"])
    a, b, c = batch.output.read_bytes().splitlines(keepends=True)
    for damaged in (c + a + b[:5], a + c + b[:-1], c + a + a + b[:60] + b"\0" * 99 + b"\n\0\0"):
        batch.output.write_bytes(damaged)
        results = batch.run()
        assert results[::2] == whole[::2]
        assert (results[1]["custom_id"], results[1]["error"]) == ("b", None)


def test_an_output_of_anything_else_is_left_alone(batch, tmp_path):
    batch.run([row("a"), row("b")])
    own, other = batch.output.read_bytes(), save_tiny_checkpoint(tmp_path / "m", rope_theta=9.0)
    of_vllm = {"id": "vllm-1", "custom_id": "a", "response": {}, "error": None}
    for content, rows, words in (
        (own, [row("a"), row("b", prompt="changed")], "belongs to another input: its line 2"),
        (own, [row("c")], "belongs to another input: its line 1"),
        (own.replace(b"stoker-1-", b"stoker-2-"), [row("a")], "newer Stoker"),
        (b"my notes", [row("a")], "line 1 is not from `stoker run-batch`"),
        (b"\0\0\0\x18ftypmp42", [row("a")], "line 1 is not from"),
        (lines([row("stoker-a")]), [row("a")], "line 1 is not from"),
        (own + lines([of_vllm]), [row("a"), row("b")], "line 3 is not from"),
    ):
        batch.output.write_bytes(content)
        with pytest.raises(StokerError, match=f"{words}.*--overwrite"):
            batch.run(rows)
        assert batch.output.read_bytes() == content
    batch.output.write_bytes(own)
    batch.model = other
    with pytest.raises(StokerError, match="another model's answers"):
        batch.run()
    batch.model = tmp_path / "absent"
    with pytest.raises(StokerError):
        batch.run(None, "--overwrite")
    assert batch.output.read_bytes() == own
    batch.model = other
    assert [each["custom_id"] for each in batch.run([row("c")], "--overwrite")] == ["c"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lines([row("a")]).decode().encode("utf-16"), "save it as UTF-8"),
        (gzip.compress(lines([row("a")]), mtime=0), "is compressed"),
        (json.dumps([row("a")], indent=2).encode(), "Each line must be one JSON object"),
        (lines([row("a"), row("b")]).replace(b"\n", b"\r"), "end lines with LF or CRLF"),
        (lines([{"prompt": "a"}]), "Line 1: custom_id is missing"),
    ],
    ids=["utf-16", "gzip", "array", "cr", "bare"],
)
def test_a_file_of_another_kind_is_refused_before_a_model_loads(batch, content, words):
    batch.model = "/absent"
    with pytest.raises(StokerError, match=words):
        batch.run(content)
    assert not batch.output.exists()


def test_wrong_paths_are_named(batch, tmp_path):
    with pytest.raises(StokerError, match=r"cannot read .*in\.jsonl: No such file"):
        batch.run()
    assert batch.run([]) == []
    for output, words in (
        (batch.input, "are the same file"),
        (tmp_path, "Is a directory"),
        (tmp_path / "absent/out", "No such file"),
    ):
        with pytest.raises(StokerError, match=words):
            batch.run([row("a")], "-o", output)
    with pytest.raises(StokerError, match="every row failed"):
        batch.run([row("a", model="gpt-4o")])


def test_rows_that_share_a_prefix_run_together(batch):
    """The cache holds one document, and the input takes turns among four."""
    documents = [[3 + number] * 200 for number in range(4)]
    rows = [row(f"{at}", prompt=[*documents[at % 4], 9 + at]) for at in range(12)]
    results = batch.run(rows, "--kv-cache-tokens", 256, "--max-inflight", 1)
    assert [each["custom_id"] for each in results] == list(map(str, range(12)))
    usages = [each["response"]["body"]["usage"] for each in results]
    assert [each["prompt_tokens_details"]["cached_tokens"] for each in usages].count(192) == 8


def test_no_step_is_kept_short_for_a_request_that_might_arrive(batch, monkeypatch):
    monkeypatch.setattr(Pacer, "pace", lambda *_: pytest.fail("a step was paced"))
    assert batch.run([row("a")])[0]["error"] is None


def test_a_full_disk_ends_the_run_with_whole_rows(batch, monkeypatch):
    start, limits = OutputFile.start, resource.getrlimit(resource.RLIMIT_FSIZE)

    def start_with_little_room(output):
        start(output)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    rows = [row(at) for at in range(8)]
    with monkeypatch.context() as patch, pytest.raises(StokerError, match="Its rows are kept"):
        patch.setattr(OutputFile, "start", start_with_little_room)
        try:
            batch.run(rows)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = read(batch.output)
    assert 0 < len(kept) < 8
    rows.append(rows.pop(kept[0]["custom_id"]))  # so the output is sure to need sorting
    with monkeypatch.context() as patch, pytest.raises(StokerError, match="every row is answered"):
        patch.setattr(os, "replace", full)
        batch.run(rows)
    assert sorted(batch.output.parent.iterdir()) == [batch.input, batch.output]
    results = batch.run()
    assert [each["custom_id"] for each in results] == [each["custom_id"] for each in rows]
    assert all(each in results for each in kept)


def test_a_dead_engine_stops_the_run_and_fails_no_row(batch, monkeypatch):
    monkeypatch.setattr(LLMEngine, "step", lambda _: 1 / 0)
    with pytest.raises(StokerError, match="the engine died"):
        batch.run([row("a"), row("b")])
    assert read(batch.output) == []


def test_the_index_holds_no_row_in_memory_and_sees_a_change(tmp_path):
    (path := tmp_path / "in").write_bytes(lines(row(at, prompt="x" * 10**5) for at in range(100)))
    with path.open("rb") as file:
        index = BatchIndex(file, "in")
        tracemalloc.start()
        try:
            index.read_input()
            entries = list(index.unanswered())
            assert tracemalloc.get_traced_memory()[1] < 2 * 10**6
        finally:
            tracemalloc.stop()
        assert [index.row(each).custom_id for each in entries] == list(range(100))
        path.write_bytes(path.read_bytes().replace(b"xx", b"xy"))
        with pytest.raises(StokerError, match="changed while the batch ran"):
            index.row(entries[0])


def test_files_at_urls_and_a_failed_upload(batch, tmp_path, caplog):
    uploads = []

    class Storage(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(lines([row("a")]))

        def do_PUT(self):
            uploads.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(403 if len(uploads) == 1 else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Storage) as storage:
        threading.Thread(target=storage.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{storage.server_port}"
        flags = ["-i", f"{url}/in?SECRET", "--output-tmp-dir", tmp_path / "kept"]
        flags += ["--enable-metrics", "--port", 0]
        try:
            with pytest.raises(StokerError, match=f"cannot upload to {url}/out: HTTP 403"):
                batch.run(None, *flags, "-o", f"{url}/out?SECRET")
            batch.run(None, *flags, "-o", f"{url}/out?SECRET=a%2Fb")
        finally:
            storage.shutdown()
    assert uploads[1] == ("/out?SECRET=a%2Fb", uploads[0][1])
    assert json.loads(uploads[1][1])["custom_id"] == "a"
    assert "Metrics are at http://127.0.0.1:" in caplog.text and "SECRET" not in caplog.text
    assert list((tmp_path / "kept").iterdir()) == []


def test_pipes(batch, tmp_path, capfd):
    os.mkfifo(batch.input)
    threading.Thread(target=batch.input.write_bytes, args=[lines([row("a"), row("b")])]).start()
    batch.run(None, "-o", "-")
    assert [json.loads(e)["custom_id"] for e in capfd.readouterr().out.split("\n")[:-1]] == [*"ab"]


@pytest.mark.slow
def test_2000_rows_that_are_killed_twice_and_stopped_end_with_each_row_once(batch):
    batch.input.write_bytes(lines(row(at, max_tokens=1 + at % 7) for at in range(2000)))
    batch.output.touch()
    earlier = set()
    for count, number in ((200, signal.SIGKILL), (600, signal.SIGKILL), (1000, signal.SIGTERM)):
        command = [*STOKER, *batch.arguments()]
        with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as process:
            try:
                wait_until(lambda count=count: batch.output.read_bytes().count(b"\n") > count)
                process.send_signal(signal.SIGSTOP)
                with pytest.raises(StokerError, match="another `stoker run-batch` is writing"):
                    batch.run()
            finally:
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
            log = process.stderr.read().decode()
        earlier |= set(batch.output.read_bytes().split(b"\n")[:-1])
    assert process.returncode == 130 and "the same command goes on" in log, log
    assert len(earlier) < 2000
    results = batch.run()
    assert [(each["custom_id"], each["error"]) for each in results] == [
        (at, None) for at in range(2000)
    ]
    assert earlier < set(batch.output.read_bytes().split(b"\n"))
