"""`--config FILE`."""

import json
import os

import pytest
import typer

from stoker.cli.main import app
from stoker.protocol.errors import StokerError

CONFIG = """\
# A comment.
model: ./my model
port: 8001
max_num_seqs: 4
served-model-name: [one, "no"]
api-key: 0123

no-enable-prefix-caching: true
share-kv-events: no
kv-events-config:
  enable_kv_cache_events: true
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("STOKER_")]:
        monkeypatch.delenv(name)

    def parse(content, *flags, command="serve"):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        parser = typer.main.get_command(app).commands[command]
        return parser.make_context(command, [*flags, "--config", str(path)]).params

    return parse


@pytest.mark.parametrize("content", [CONFIG, CONFIG.replace("\n", "\r\n").encode("utf-8-sig")])
def test_values_are_read_as_on_the_command_line(parse, content):
    values = parse(content)
    assert list(values["model"]) == ["./my model"]
    assert (values["port"], values["max_num_seqs"]) == (8001, 4)
    assert [*values["served_model_name"], *values["api_key"]] == ["one", "no", "0123"]
    assert values["enable_prefix_caching"] is values["share_kv_events"] is False
    assert json.loads(values["kv_events_config"]) == {"enable_kv_cache_events": True}


def test_flags_beat_variables_which_beat_the_file(parse, monkeypatch):
    monkeypatch.setenv("STOKER_PORT", "2")
    monkeypatch.setenv("STOKER_MAX_NUM_SEQS", "2")
    values = parse(CONFIG, "other", "--port", "3", "--api-key", "k", "--enable-prefix-caching")
    assert (values["port"], values["max_num_seqs"], values["enable_prefix_caching"]) == (3, 2, True)
    assert [*values["model"], *values["api_key"]] == ["other", "k"]
    assert list(values["served_model_name"]) == ["one", "no"]


def test_each_server_command_has_its_own_keys(parse):
    routed = parse("worker:\n- http://127.0.0.1:1\n- http://127.0.0.1:2", command="route")
    assert len(routed["worker"]) == 2
    assert list(parse("flags: [--a=1]", command="triton-worker")["flags"]) == ["--a=1"]
    with pytest.raises(StokerError, match="route has no flag 'max-num-seqs'"):
        parse("max-num-seqs: 1", command="route")


@pytest.mark.parametrize("content", ["# nothing\n", "---\n"])
def test_a_file_without_keys_changes_nothing(parse, content):
    assert parse(content)["port"] == 8000


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("port: 1\nmax-num-seq: 4", "line 2: serve has no flag 'max-num-seq'; try max-num-seqs"),
        ("config: other.yaml", "no flag 'config'"),
        ("port: many", "line 1: port: .*integer"),
        ("port: true", "line 1: port: .*integer"),
        ("port: 70000", "line 1: port: .*65535"),
        ("port: [1, 2]", "port: expected one value, not a list"),
        ("chat-template: {a: b}", "not a mapping"),
        ("backend: fast", "backend: .*native"),
        ("speculation: maybe", "speculation: .*bool"),
        ("api-key:", "api-key: it has no value"),
        ("api-key: []", "api-key: the list is empty"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("speculation: true\nno-speculation: true", "set twice"),
        ("kv-events-config: {a: !!python/name:os.getcwd ''}", "JSON lacks"),
        ("\n", "is empty"),
        ("- port", "must hold flags"),
        ("port: 1\n---\nport: 2", "line 2: not valid YAML: expected a single document"),
        ("api-key: secret: 1", "line 1: not valid YAML"),
        ("port: 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_place(parse, content, words):
    with pytest.raises(StokerError, match=rf"config\.yaml.*{words}") as caught:
        parse(content)
    assert "secret" not in str(caught.value)
