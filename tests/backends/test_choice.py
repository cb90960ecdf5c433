import logging
import sys

import pytest

from stoker import LLM, SamplingParams, StokerError
from stoker.backends.choice import choose_backend
from stoker.backends.native import _kernels
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.utils import host


@pytest.fixture
def choose(tiny_llama, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "stoker")
    monkeypatch.setattr(host, "cpu_flags", set)
    monkeypatch.setattr(_kernels, "instruction_sets", lambda: ["avx2", "portable"])
    return lambda **options: choose_backend(
        EngineConfig(model="", **options), locate(str(tiny_llama))
    )


def test_auto_prefers_native(choose):
    assert (choose(), choose(weights="int4"), choose(device="cpu")) == ("native",) * 3
    assert choose(backend="openvino") == "openvino"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": "float"}, "int5 or int4"),
        ({"device": "GPU"}, "GPU"),
        ({"kv_cache_dtype": "f16"}, "f16"),
    ],
)
def test_what_native_cannot_do_goes_to_openvino_or_is_refused(choose, caplog, options, cause):
    assert choose(**options) == "openvino"
    assert cause in caplog.text
    with pytest.raises(StokerError, match=cause):
        choose(backend="native", **options)


def test_an_8_bit_cache_stays_native(choose):
    assert choose(kv_cache_dtype="u8") == "native"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "openvino"}, "OpenVINO has float, int8 and int4 weights, not int6"),
        ({"backend": "torch"}, "not int6"),
        ({"device": "GPU"}, "--weights int6 cannot be used: the native kernels run on the CPU"),
    ],
)
def test_only_native_has_6_bits(choose, options, cause):
    assert choose(weights="int6") == "native"
    with pytest.raises(StokerError, match=cause):
        choose(weights="int6", **options)


def test_auto_is_native_on_a_cpu_with_amx_too(choose, monkeypatch):
    monkeypatch.setattr(host, "cpu_flags", lambda: {"avx2", "amx_int8", "amx_bf16"})
    assert choose() == "native"


def test_cpu_flags(tmp_path):
    assert host.cpu_flags(tmp_path) == set()
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("processor\t: 0\nflags\t\t: avx2 amx_int8\n")
    assert host.cpu_flags(tmp_path) == {"avx2", "amx_int8"}


def test_without_the_kernels_openvino_serves_and_says_why(tiny_llama, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "stoker")
    monkeypatch.setitem(sys.modules, _kernels.__name__, None)
    monkeypatch.delattr("stoker.backends.native._kernels")
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    (result,) = LLM(tiny_llama).generate("hello", params, use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 3
    assert "Using OpenVINO, because the native kernels were not built" in caplog.text


def test_an_installed_back_end_is_found_by_its_entry_point(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[stoker.backends]\nmine = stoker.backends.native.backend:NativeBackend\nbroken = absent:B"
    )
    monkeypatch.syspath_prepend(tmp_path)
    params = SamplingParams(max_tokens=3, temperature=0)
    mine, native = (LLM(tiny_llama, backend=name) for name in ("mine", "native"))
    assert mine.generate("hello", params) == native.generate("hello", params)
    with pytest.raises(StokerError, match="broken does not load: No module named 'absent'"):
        LLM(tiny_llama, backend="broken")
    with pytest.raises(StokerError, match="torch, broken, mine, not 'other'"):
        LLM(tiny_llama, backend="other")
