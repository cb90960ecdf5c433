"""The entry points, the variables and `stoker doctor`, with no host installed."""

import subprocess
import sys

import pytest
from support.server import environment, run_stoker

from stoker.plugins import entry
from stoker.plugins.settings import read_settings
from stoker.plugins.startup import version_warning
from stoker.plugins.vllm.openvino_variables import read_vllm_settings
from stoker.protocol.errors import StokerError

OPENVINO = {"STOKER_BACKEND": "openvino"}


@pytest.mark.parametrize("variables", [{}, {"STOKER_PLUGIN": "0"}, {"STOKER_PLUGIN": ""}])
def test_switched_off_the_entry_points_do_and_import_nothing(variables):
    script = """
import os, sys
before, modules = dict(os.environ), set(sys.modules)
from stoker.plugins import entry
print(entry.vllm_platform(), entry.vllm_general(), entry.sglang_platform(), entry.sglang_general())
entry.warn_if_left_out()
added = {name.partition(".")[0] for name in sys.modules.keys() - modules}
print(os.environ == before, added - sys.stdlib_module_names)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment(**variables))
    assert printed.decode().splitlines() == ["None None None None", "True {'stoker'}"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("VLLM_PLUGINS=other", "vLLM will not use Stoker: VLLM_PLUGINS leaves out stoker"),
        ("VLLM_PLUGINS=", "VLLM_PLUGINS leaves out"),
        ("VLLM_PLUGINS=other, stoker", "VLLM_PLUGINS leaves out"),
        ("VLLM_TARGET_DEVICE=CPU", "turns platform plugins off"),
        ("SGLANG_PLUGINS=other", "SGLang will not use Stoker: SGLANG_PLUGINS leaves out stoker"),
        ("SGLANG_PLATFORM=other", "names another platform"),
        *((each, "") for each in ("VLLM_PLUGINS=other,stoker", "SGLANG_PLUGINS=other, stoker")),
        *((each, "") for each in ("SGLANG_PLUGINS=", "SGLANG_PLATFORM=stoker")),
    ],
)
def test_a_setting_that_leaves_the_plugin_out_is_named(setting, words, monkeypatch, capsys):
    def printed():
        entry.warn_if_left_out()
        return capsys.readouterr().err

    monkeypatch.setenv(*setting.split("="))
    monkeypatch.setenv("STOKER_PLUGIN", "1")
    assert not printed()  # there is no host here
    for host in "vllm", "sglang":
        monkeypatch.setitem(sys.modules, host, sys)
    assert words in printed() if words else not printed()
    monkeypatch.delenv("STOKER_PLUGIN")
    assert not printed()


def test_settings_are_read_as_stoker_serve_reads_them():
    given = {"STOKER_WEIGHTS": "int4", "STOKER_THREADS": "3", "STOKER_STATIC_SHAPES": "no"}
    assert read_settings(given) == {"weights": "int4", "threads": 3, "static_shapes": False}


@pytest.mark.parametrize(
    "name",
    [
        *("STOKER_BACKEND", "STOKER_THREADS", "STOKER_STATIC_SHAPES"),
        *("VLLM_OPENVINO_KVCACHE_SPACE", "VLLM_OPENVINO_KV_CACHE_PRECISION"),
        "VLLM_OPENVINO_ENABLE_QUANTIZED_WEIGHTS",
    ],
)
def test_a_bad_value_is_refused_by_its_variable(name):
    with pytest.raises(StokerError, match=f"^{name}.*'much'"):
        read_vllm_settings(False, OPENVINO | {name: "much"})


def test_vllm_openvinos_variables():
    theirs = {
        "VLLM_OPENVINO_DEVICE": "GPU.1",
        "VLLM_OPENVINO_KVCACHE_SPACE": "2",
        "VLLM_OPENVINO_KV_CACHE_PRECISION": "fp16",
        "VLLM_OPENVINO_ENABLE_QUANTIZED_WEIGHTS": "OFF",
    }
    read = {"backend": "openvino", "device": "GPU.1", "kv_cache_dtype": "f16"}
    assert read_vllm_settings(False, OPENVINO | theirs) == (read | {"weights": "float"}, 2 << 30)
    assert read_vllm_settings(True, OPENVINO | theirs) == (read, 2 << 30)
    assert read_vllm_settings(False, theirs) == ({}, None)
    own = {"STOKER_WEIGHTS": "int4", "STOKER_KV_CACHE_TOKENS": "64"}
    expected = read | {"weights": "int4", "kv_cache_tokens": 64}
    assert read_vllm_settings(False, OPENVINO | theirs | own) == (expected, None)


def test_an_untested_version_is_told_the_tested_ones():
    assert version_warning("vllm", "0.35.0+cpu") is None
    assert version_warning("vllm", "0.36.0").endswith("vllm 0.36.0; it is tested with 0.35.0")


def test_doctor_reports_the_machine():
    result = run_stoker("doctor")
    assert result.returncode == 0, result.stderr
    report = " ".join(result.stdout.split())
    for part in "native kernels: ", "devices: CPU", "state off", "vllm not installed":
        assert part in report


def test_doctor_fails_on_what_would_keep_the_plugin_from_running(tmp_path):
    (tmp_path / "vllm-0.1.dist-info").mkdir()
    (tmp_path / "vllm-0.1.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.1\n")
    variables = {"STOKER_PLUGIN": 1, "STOKER_WEIGHTS": "int3", "VLLM_PLUGINS": "other"}
    result = run_stoker("doctor", env=variables | {"PYTHONPATH": tmp_path})
    assert result.returncode == 1
    for part in "error: STOKER_WEIGHTS", "error: VLLM_PLUGINS leaves out", "untested with vllm 0.1":
        assert part in result.stdout
