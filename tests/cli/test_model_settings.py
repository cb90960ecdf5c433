"""The flags of models on demand, and `models` in the config file."""

import pytest
import typer

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.keep_alive import parse_keep_alive

CONFIG = """\
max-num-seqs: 8
keep-alive: 1h30m
models:
  acme/a:
    max_model_len: 4k
    no-speculation: true
    keep-alive: -1
    override-generation-config: {temperature: 0.2}
  llama3.2:1b:
  coder:
    model: ./my folder
    max-num-seqs: 2
    chat-template: own.jinja
    lora-modules: [sql=./sql]
"""


@pytest.fixture
def with_config(parse, tmp_path):
    def with_config(text, flags=""):
        (path := tmp_path / "stoker.yaml").write_text(text)
        return parse(f"{flags} --config {path}")

    return with_config


def test_a_section_overrides_the_server_s_settings_for_its_model_alone(with_config):
    config = with_config(CONFIG, "--max-num-seqs 16").on_demand
    first, plain, coder = config.models.values()
    assert list(config.models) == ["acme/a", "llama3.2:1b", "coder"]
    assert (config.keep_alive, first.keep_alive, plain.keep_alive) == (5400, -1, None)
    assert (first.engine.max_model_len, first.engine.speculation) == (4000, False)
    assert first.engine.override_generation_config == {"temperature": 0.2}
    assert (plain.engine.model, coder.engine.model) == ("llama3.2:1b", "./my folder")
    assert [each.engine.max_num_seqs for each in (first, plain, coder)] == [16, 16, 2]
    assert (coder.engine.chat_template, coder.adapters[0].name) == ("own.jinja", "sql")
    assert config.engine.chat_template is plain.engine.chat_template is None


def test_a_named_model_takes_its_section(with_config):
    served = with_config(CONFIG, "coder other")
    coder, other = (each.engine for each in served.models)
    assert (coder.model, coder.max_num_seqs, other.max_num_seqs) == ("./my folder", 2, 8)
    assert (served.adapters[0].base_model_name, served.on_demand) == ("coder", None)


@pytest.mark.parametrize(
    "flag",
    [
        "--mmproj f",
        "--revision r",
        "--chat-template t",
        "--tool-call-parser hermes",
        "--draft-model d",
        "--runner pooling",
        "--lora-modules a=b",
        "--served-model-name n",
        "--generation-config folder",
        "--speculative-config.method mtp",
    ],
)
def test_a_flag_for_one_model_is_not_applied_to_all(parse, flag):
    with pytest.raises(StokerError, match=f"{flag.split()[0].partition('.')[0]} is for one model"):
        parse(flag)
    assert parse(f"m --load-on-demand {flag}").on_demand == parse("").on_demand


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [a, b]", "line 1: models must hold each model's name"),
        ("models:\n  a:\n  max-num-seqs: 2", "line 3: the model max-num-seqs must hold flags"),
        ("models:\n  a:\n    port: 1", "line 3: a model cannot set port"),
        ("models:\n  a:\n    max-model-length: 1", "line 3: .* try max-model-len"),
        ("models:\n  a:\n    keep-alive: soon", "line 3: keep-alive: it must be seconds"),
        ("models:\n  a:\n    model: [b, c]", "line 2: model must be one"),
        ("models:\n  a:\n  a:", "line 3: the model a has two sections"),
        ("models:\nmodels:", "line 2: models is set twice"),
        ("models:\n  a:\n    max-num-seqs: 0", "in the settings of a: max_num_seqs must be"),
        ("models:\n  a:\n    lora-modules: a=b", "two models or adapters are named 'a'"),
    ],
)
def test_a_fault_in_a_section_is_named(with_config, text, message):
    with pytest.raises(StokerError, match=message):
        with_config(text)


@pytest.mark.parametrize(
    "flags",
    ["--no-load-on-demand", "--max-loaded-models 0", "--memory-budget nan", "--keep-alive 5d"],
)
def test_a_bad_flag_is_refused(parse, flags):
    with pytest.raises((StokerError, typer.BadParameter), match=r"MODEL|at least 1|GiB|duration"):
        parse(flags)


def test_keep_alive_is_read_as_ollama_reads_it():
    given = ["90", "1.5m", "1h30m", "250ms", "0", "-1", "-5m", 30, float("inf"), 10**400, None]
    assert list(map(parse_keep_alive, given)) == [90, 90, 5400, 0.25, 0, -1, -1, 30, -1, -1, None]
    for bad in ("", "m", "5 m", "1h30", "nan", float("nan"), "1" * 10**6):
        with pytest.raises(RequestError, match="keep_alive must be"):
            parse_keep_alive(bad)
