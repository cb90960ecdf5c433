"""`stoker chat` on a pseudo-terminal, against a server whose answers the tests choose."""

import json
import queue
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pexpect
import pyte
import pytest
from support.image_files import data_url, noise, saved
from support.routing import Router
from support.server import PATIENCE, STOKER, Server, environment, run_stoker
from support.vision import save_vision_checkpoint

from stoker import SamplingParams, StokerError
from stoker.cli.main import app
from stoker.config.engine import EngineConfig
from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.runtime.loader import load_llm_engine
from stoker.tools.chat.history import MAX_ENTRIES, ChatHistory
from stoker.tools.chat.models import LocalModel
from stoker.tools.chat.remote import RemoteModel

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x12"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\x08"


class Scripted(BaseHTTPRequestHandler):
    """Answers "answer N", or as the message asks."""

    def do_GET(self):
        cards = [{"id": "e", "task": "embed"}, {"id": "cold", "loaded": False}, {"id": "warm\x07"}]
        self.begin(200, json.dumps({"data": cards}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.put(body)
        self.server.count += 1
        match body["messages"][-1]["content"]:
            case "refuse":
                error = {"message": f"too long{ESCAPES}", "code": "context_length_exceeded"}
                self.begin(400, json.dumps({"error": error}))
            case "html":
                self.begin(502, "<html>")
            case "break":
                self.begin(200, self.event({"content": "half"}))
            case "hang":
                self.begin(200, self.event({"content": "so far"}))
                self.rfile.read()
                self.server.bodies.put("hung up")
            case "escapes":
                thought = self.event({"reasoning": f"thought{ESCAPES}"})
                self.begin(200, thought + self.event({"content": f"{ESCAPES}said"}, "stop"))
            case _:
                self.begin(200, self.event({"content": f"answer {self.server.count}"}, "stop"))

    def event(self, delta, finish_reason=None):
        chunk = {"choices": [{"delta": delta, "finish_reason": finish_reason}]}
        return f": keep-alive\n\ndata: {json.dumps(chunk)}\n\n"

    def begin(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as own:
        own.bodies, own.count, own.url = queue.Queue(), 0, f"127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        yield own
        own.shutdown()


class Terminal:
    """The program, and the screen of a terminal emulator that reads its output."""

    def __init__(self, child):
        self.child, self.screen, self.raw = child, pyte.Screen(200, 120), ""
        self.screen.write_process_input = child.send  # it asks where the cursor is
        self._stream = pyte.Stream(self.screen)
        self._num_prompts = 0

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait_for(self, words, count=1):
        while self.raw.count(words) < count:
            self.raw += (more := self.child.read_nonblocking(2**16, PATIENCE))
            self._stream.feed(more)

    def type(self, keys):
        """At the next prompt, which begins by turning bracketed paste on."""
        self._num_prompts += 1
        self.wait_for("\x1b[?2004h", self._num_prompts)
        self.child.send(keys)

    def leave(self, keys=CTRL_D):
        self.type(keys)
        with suppress(pexpect.EOF):
            self.wait_for("the end of its output")
        assert self.child.wait() == 0, self.text


@contextmanager
def chatting(state, *flags):
    env = environment(TERM="xterm", XDG_STATE_HOME=state, LC_ALL="C.UTF-8")
    arguments = [*STOKER[1:], "chat", *map(str, flags)]
    child = pexpect.spawn(STOKER[0], arguments, env=env, encoding="utf-8", dimensions=(120, 200))
    child.delaybeforesend = None
    with child:
        yield Terminal(child)


def test_a_chat_at_a_terminal(server, tmp_path):
    def sent(keys):
        terminal.type(keys)
        return [each["content"] for each in server.bodies.get(timeout=PATIENCE)["messages"]]

    (picture := tmp_path / "my cat.png").write_bytes(saved(noise(0)))
    image = {"type": "image_url", "image_url": {"url": data_url(noise(0))}}
    with chatting(tmp_path, "--url", server.url, "--system-prompt", "Hm") as terminal:
        assert sent(f"wörd{LEFT}l{CTRL_A}猫 \r") == ["Hm", "猫 wörld"]
        assert sent(f"{UP}!\r") == ["Hm", "猫 wörld", "answer 1", "猫 wörld!"]
        assert sent('"""one\r\r  /exit\r"""\r')[-1] == "one\n\n  /exit"
        assert sent("one\x1b\rtwo\r")[-1] == "one\ntwo"
        assert sent("\x1b[200~  a\r\n\tb\r/clear\r\x1b[201~c\r")[-1] == "  a\n\tb\n/clear\nc"
        assert sent(" /no_think secret\r")[-1] == "/no_think secret"

        terminal.type("/clear\r")
        terminal.type("/system Be brief\r")
        terminal.type(f"dropped{CTRL_C}")
        assert sent("hang\r") == ["Be brief", "hang"]
        terminal.wait_for("so far")
        terminal.child.send(CTRL_C)
        assert server.bodies.get(timeout=PATIENCE) == "hung up"
        for failing in ("refuse", "html", "break"):
            assert sent(f"{failing}\r") == ["Be brief", "hang", "so far", failing]
        sent("escapes\r")

        terminal.type("/image absent.png\r")
        terminal.type(f"/image {picture}\r")
        terminal.type(f"'{picture}' \r")
        assert sent("What?\r")[-1] == [image, image, {"type": "text", "text": "What?"}]
        terminal.type("/help\r")
        terminal.leave("/bye\r")
    for words in (
        *("Chatting with warm.", "> 猫 wörld\nanswer 1", "> one\n. two", "/system TEXT"),
        *("Thinking...\nthought", "31msaid", "; /clear starts over", "status 502"),
        *("half\nerror: ", "broke off its answer", "cannot read absent.png: No such file"),
    ):
        assert words in terminal.text
    assert not terminal.screen.title and "\x1b[2J" not in terminal.raw
    assert "\x07" not in terminal.raw and "\x9b" not in terminal.raw

    history = tmp_path / "stoker/chat_history.jsonl"
    assert [each.stat().st_mode & 0o777 for each in (history, history.parent)] == [0o600, 0o700]
    assert "secret" not in history.read_text() and "dropped" not in history.read_text()
    with chatting(tmp_path, "--url", server.url) as terminal:
        terminal.type("")
        terminal.wait_for(">")
        terminal.child.send(f"{CTRL_R}two")
        terminal.wait_for("one")
        terminal.child.send("\r\r")
        assert server.bodies.get(timeout=PATIENCE)["messages"][0]["content"] == "one\ntwo"
        terminal.leave()
    before = history.read_text()
    with chatting(tmp_path, "--url", server.url, "--no-history") as terminal:
        assert sent(f"{UP}private\r") == ["private"]
        terminal.leave()
    assert history.read_text() == before


def test_the_history_is_bounded_and_survives_damage(tmp_path, capsys):
    entries = [json.dumps({"version": 1, "text": str(at)}) for at in range(MAX_ENTRIES + 5)]
    (path := tmp_path / "history").write_text("\n".join([*entries, "[", '{"version": 2}', ""]))
    path.chmod(0o644)
    assert ChatHistory(path).load_history_strings() == list(map(str, range(1004, 6, -1)))
    assert len(path.read_text().splitlines()) == MAX_ENTRIES
    assert path.stat().st_mode & 0o777 == 0o600
    unwritable = ChatHistory(path / "below a file")
    unwritable.store_string("a")
    unwritable.store_string("b")
    assert capsys.readouterr().err.count("history is not kept") == 1


def test_one_message_and_what_goes_wrong_before_it(server, tmp_path, capsys):
    def chat(*flags):
        app(["chat", *map(str, flags)], standalone_mode=False)

    chat("--url", f"http://{server.url}/v1/", "--model-name", "m", "-q", "escapes", "--stats")
    assert server.bodies.get_nowait()["model"] == "m"
    printed = capsys.readouterr()
    assert printed.out == "]0;title[2J31msaid\n" and "first token after" in printed.err
    (tmp_path / "a.png").write_text("no picture")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for flags, words in (
            (
                ["--url", f"u:secret@127.0.0.1:{unused.getsockname()[1]}"],
                r"reach http://127.*refused$",
            ),
            (["--url", "ftp://127.0.0.1"], "--url must be"),
            (["--url", server.url, "-q", "refuse"], r"too long]0;title\[2J31m$"),
            (["--url", server.url, "-q", "\udcff"], "not valid Unicode"),
            (["--url", server.url, "--image", tmp_path / "a.png"], "a.png"),
            (["--url", server.url, "--image", tmp_path], "is not a file"),
        ):
            with pytest.raises(StokerError, match=words):
                chat(*flags)


@pytest.fixture
def heeds_ctrl_c():
    """A shell's background job ignores it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.usefixtures("heeds_ctrl_c")
def test_ctrl_c_in_a_step_waits_for_its_end_and_so_keeps_the_prefix_cache(tiny_llama, monkeypatch):
    engine = load_llm_engine(EngineConfig(model=str(tiny_llama), threads=1, kv_cache_tokens=1024))
    params, pieces = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True), []
    messages, step = [{"role": "user", "content": "Hello " * 20}], engine.step

    def interrupted_step():
        if len(pieces) == 2:
            signal.raise_signal(signal.SIGINT)
        return step()

    monkeypatch.setattr(engine, "step", interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        LocalModel("m", engine, params).answer(messages, pieces.append)
    assert len(pieces) == 3 and not engine.is_busy
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    _, first = next(engine.run([GenerationRequest([ChatPrompt(messages)], params)]))
    assert first.prompt.num_cached_tokens >= 32


@pytest.mark.slow
def test_a_model_answers_alike_here_on_a_worker_and_through_a_router(tmp_path):
    model = save_vision_checkpoint(tmp_path / "model", "idefics3")
    (picture := tmp_path / "a.png").write_bytes(saved(noise(0)))
    flags = ["--temperature", 0, "--max-tokens", 12, "--image", picture]
    keys = {"STOKER_API_KEY": "key", "STOKER_FLEET_KEY": "0123456789abcdef" * 2}
    here = run_stoker("chat", model, *flags, "--threads", 1, stdin="one\ntwo")
    assert here.stdout.strip() and "error" not in here.stderr, here.stderr
    secured = ["--api-key", "key", "--fleet-key", keys["STOKER_FLEET_KEY"]]
    with Server(model, env=keys) as worker, Router([worker], *secured) as router:
        for url in (worker.url, router.url):
            there = run_stoker("chat", "--url", url, *flags, stdin="one\ntwo", env=keys)
            assert there.stdout == here.stdout, there.stderr
        with pytest.raises(StokerError, match="needs a valid key"):
            RemoteModel(router.url, None, "wrong", SamplingParams())
