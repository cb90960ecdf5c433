"""Help, and flags given as variables."""

import re
import sys

import pytest
import typer
from support.server import Server, error_line, run_stoker

import stoker
from stoker.cli.main import app


@pytest.mark.parametrize("command", [[], ["serve"], ["triton-worker"]])
def test_help_imports_nothing_heavy(command):
    result = run_stoker(*command, "--help", program=[sys.executable, "-Ximporttime", "-mstoker"])
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout
    assert "typer" in imported
    assert not imported & {"openvino", "torch", "transformers", "fastapi", "numpy"}


def test_ctrl_c_during_the_first_imports_shows_no_traceback():
    script = """
import runpy, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == "typer":
            raise KeyboardInterrupt

sys.meta_path.insert(0, Interrupter())
runpy.run_module("stoker", run_name="__main__")
"""
    result = run_stoker("serve", program=[sys.executable, "-c", script])
    assert (result.returncode, result.stderr) == (130, "")


def commands(command, words=()):
    yield pytest.param(command, words, id=" ".join(words) or "stoker")
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize(("command", "words"), list(commands(typer.main.get_command(app))))
def test_help_fits_the_terminal_and_cuts_nothing(command, words, columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    app([*words, "--help"], standalone_mode=False)
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) < columns
    for flag in (each for each in command.params if not each.hidden):
        assert flag.help in " ".join(shown.split())
        if flag.param_type_name == "option":
            assert re.search(rf"^  {flag.opts[0]}\b", shown, re.MULTILINE)


def test_help_groups_flags_by_what_they_are_for(capsys):
    app(["serve", "--help"], standalone_mode=False)
    groups = {each.partition(":")[0]: each for each in capsys.readouterr().out.split("\n\n")}
    assert "--no-enable-prefix-caching" in groups["KV cache"]
    assert "--weights {int8,int6,int5,int4,float}" in groups["Back end and precision"]
    assert "Options" not in groups


def test_no_command_shows_the_commands():
    assert "Commands:\n  serve" in run_stoker().stdout


def test_version():
    assert run_stoker("--version").stdout == f"stoker {stoker.__version__}\n"


def test_every_flag_of_serve_has_a_variable():
    parameters = typer.main.get_command(app).commands["serve"].params
    assert len(parameters) > 10
    assert [p.envvar for p in parameters] == [f"STOKER_{p.name.upper()}" for p in parameters]


def test_variables_configure_a_server_and_flags_win(tiny_llama):
    variables = {
        "STOKER_MODEL": tiny_llama,
        "STOKER_SERVED_MODEL_NAME": "one two",
        "STOKER_API_KEY": "secret",
        "STOKER_MAX_MODEL_LEN": 100,
        "STOKER_KV_CACHE_TOKENS": 128,
        "STOKER_CHAT_TEMPLATE": "{{ '~' * length }}",
    }
    with Server("--max-model-len", 64, env=variables) as server:
        assert server.get("/v1/models").status == 401
        client = server.client.with_options(api_key="secret")
        assert [(m.id, m.max_model_len) for m in client.models.list()] == [("one", 64), ("two", 64)]
        answer = client.chat.completions.create(
            model="two",
            messages=[{"role": "user", "content": "a"}],
            extra_body={"chat_template_kwargs": {"length": 7}},
        )
        assert answer.usage.prompt_tokens == 7
        assert "KV cache: 128 tokens" in server.log


@pytest.mark.parametrize(("flags", "env"), [(["--api-key", ""], {}), ([], {"STOKER_API_KEY": ""})])
def test_an_empty_key_does_not_open_the_server(tiny_llama, flags, env):
    assert "empty" in error_line(run_stoker("serve", tiny_llama, "--port", 0, *flags, env=env))


def test_a_bad_variable_is_named(tiny_llama):
    result = run_stoker("serve", tiny_llama, "--port", 0, env={"STOKER_THREADS": "many"})
    assert result.returncode == 2
    assert "STOKER_THREADS" in result.stderr
