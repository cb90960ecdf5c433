"""The recipes of docs/guides/clients.md, as written, with real clients, at a worker and a router.

Clients and servers share a network that has only loopback. A client gets an empty home, and none of
this machine's variables.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support.isolation import loopback_only
from support.routing import Router
from support.scripted import SCRIPTED_STOKER
from support.server import STOKER, Server
from support.tiny import save_tiny_checkpoint
from support.tokenizers_in_use import GRANITE, download_tokenizer

from stoker.checkpoint.loader import locate

pytestmark = pytest.mark.outside

PAGE = (Path(__file__).parents[2] / "docs/guides/clients.md").read_text()
PORT = 8000  # the recipes'
CONTEXT = 32768  # less than Claude Code's prompt and its max_tokens together
QUIET = {
    "DO_NOT_TRACK": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
QUIET_CODEX = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""
NOTE, ANSWER = "The kettle is in the shed.", "It says where the kettle is."


def recipe(title, language):
    section = re.search(rf"^#+ {title}\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL)[1]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def find(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


@contextmanager
def serving(kind, *arguments, program=STOKER, **variables):
    """Yields the prefix for a client's command. The `kind` of server listens at PORT."""
    with loopback_only() as inside, ExitStack() as servers:
        port = PORT if kind == "worker" else 0
        env = {"HF_HUB_OFFLINE": 1, **variables}
        worker = Server(*arguments, "--port", port, program=[*inside, *program], env=env)
        servers.enter_context(worker)
        if kind == "router":
            flags = ["--port", PORT, "--api-key", "secret"]
            router = servers.enter_context(Router([worker], *flags, program=[*inside, *STOKER]))
            router.wait_for_log(" is in: ")
        yield inside


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "home").mkdir()
    return folder


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "notes.txt").write_text(NOTE)
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    return folder


@pytest.fixture
def run(home, project):
    def run(inside, *command, **variables):
        result = subprocess.run(
            [*inside, *command],
            cwd=project,
            env={"HOME": str(home), "PATH": os.environ["PATH"], **QUIET, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run


@pytest.fixture(scope="module", params=["worker", "router"])
def real_models(request):
    _, _, *arguments = shlex.split(recipe("Connect a client", "sh").replace("\\\n", ""))
    for name in arguments[:2]:  # the server cannot download them
        locate(name).fetch_weights()
    with serving(request.param, *arguments, "--kv-cache-tokens", 4096, "--threads", 2) as inside:
        yield inside


@pytest.mark.parametrize(
    ("title", "python", "words"),
    [
        ("OpenAI's SDK", sys.executable, ["Oslo", "Ada"]),
        ("Anthropic's SDK", sys.executable, ["Oslo"]),
        ("LangChain", "clients-python", ["17", "Cats purr."]),
        ("LiteLLM", "clients-python", ["17"]),
        ("Pydantic AI", "pydantic-ai-python", ["17"]),
    ],
    ids=["openai", "anthropic", "langchain", "litellm", "pydantic-ai"],
)
def test_a_python_recipe(real_models, run, title, python, words):
    printed = run(real_models, find(python), "-c", recipe(title, "python"))
    assert all(word in printed for word in words), printed


@pytest.mark.parametrize(
    "options", ["", "providerOptions: { openai: { store: false } },"], ids=["stored", "unstored"]
)
def test_the_vercel_ai_sdk(real_models, run, project, options):
    modules = next(each for each in Path(find("codex")).resolve().parents if (each / "ai").is_dir())
    (project / "node_modules").symlink_to(modules)
    (project / "chat.mjs").write_text(
        recipe("Vercel AI SDK", "js").replace("tools:", f"{options} tools:")
    )
    assert re.search("Oslo.*17.*Rome.*25", run(real_models, "node", "chat.mjs"), re.DOTALL)


@pytest.fixture(scope="module")
def tiny_granite(tmp_path_factory):
    """Granite's tokenizer and template, on weights that read an agent's prompt in a second."""
    folder, real = tmp_path_factory.mktemp("tiny-granite"), download_tokenizer(GRANITE)
    config = json.loads((real / "config.json").read_text())
    ids = {name: config[name] for name in ("vocab_size", "bos_token_id", "eos_token_id")}
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny_checkpoint(
        folder, **ids, **sizes, num_hidden_layers=1, max_position_embeddings=CONTEXT
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(real / name, folder)
    return folder


@pytest.fixture(params=["worker", "router"])
def agent(request, tiny_granite, tmp_path, run):
    """Runs a command against a fresh server, and returns the JSON lines that it printed."""

    def run_agent(command, cues, name="granite", **variables):
        flags = [tiny_granite, "--served-model-name", name, "--api-key", "secret"]
        flags += ["--kv-cache-tokens", 2 * CONTEXT]
        with serving(
            request.param, *flags, program=SCRIPTED_STOKER, CUES=json.dumps(cues)
        ) as inside:
            printed = run(inside, "sh", "-c", command, **variables)
        return [json.loads(line) for line in printed.splitlines()]

    return run_agent


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def codex(agent, home):
    def run_codex(cues, name="granite", flags=""):
        find("codex")
        (home / ".codex").mkdir()
        config = recipe("Codex CLI", "toml").replace("granite", name)
        (home / ".codex/config.toml").write_text(QUIET_CODEX + config)
        *events, end = agent(f"{recipe('Codex CLI', 'sh').strip()} --json {flags}", cues, name)
        assert (end["type"], events[-1]["item"]["text"]) == ("turn.completed", ANSWER), events
        return end["usage"]

    return run_codex


def test_codex_reads_a_file(codex):
    usage = codex({"": "I will look.\n" + call("exec_command", cmd="cat notes.txt"), NOTE: ANSWER})
    # These are sums over the two requests, and the first found nothing cached.
    assert usage["cached_input_tokens"] > 0.45 * usage["input_tokens"] > 5000


def test_codex_searches_for_a_tool_in_a_namespace_and_applies_a_patch(codex, project):
    """It has these tools only for a model whose name it knows."""
    patch = "*** Begin Patch\n*** Add File: new.txt\n+Hello\n*** End Patch\n"
    cues = {
        "": call("tool_search", query="get goal"),
        "goals__get_goal": call("goals__get_goal"),
        '"goal":null': call("apply_patch", input=patch),
        "A new.txt": ANSWER,
    }
    codex(cues, "gpt-5.5", "--sandbox workspace-write")
    assert (project / "new.txt").read_text() == "Hello\n"


@pytest.fixture
def claude_code(agent):
    def run_claude_code(cues):
        find("claude")
        command = f"{recipe('Claude Code', 'sh').strip()} --output-format stream-json --verbose"
        events = agent(f"{command} --max-turns 6", cues)
        assert (events[-1]["is_error"], events[-1]["result"]) == (False, ANSWER), events[-3:]
        return events

    return run_claude_code


def test_claude_code_reads_a_file_and_loads_a_deferred_tool(claude_code, project):
    cues = {
        "": call("Read", file_path=str(project / "notes.txt")),
        NOTE: call("ToolSearch", query="select:CronList"),
        "Tool found: CronList": call("CronList"),
        "No scheduled jobs": ANSWER,
    }
    events = claude_code(cues)
    first, second, *_ = (each["message"]["usage"] for each in events if each["type"] == "assistant")
    assert first["cache_read_input_tokens"] == 0
    assert second["cache_read_input_tokens"] > 0.9 * first["input_tokens"] > 5000


@pytest.mark.parametrize("agent", ["router"], indirect=True)
def test_claude_code_compacts_when_a_prompt_is_too_long(claude_code, project):
    """Each file fits in the context beside Claude Code's own prompt, but not all of them."""
    for name in "abc":
        (project / name).write_text("1 2 3 4 5 6 7 8 9\n" * 400 + f"End of {name}.")
    cues = {
        "": call("Read", file_path=str(project / "a")),
        "End of a.": call("Read", file_path=str(project / "b")),
        "End of b.": call("Read", file_path=str(project / "c")),
        "<summary>": f"<summary>{NOTE}</summary>",
        NOTE: ANSWER,
    }
    assert "compact_boundary" in [event.get("subtype") for event in claude_code(cues)]
