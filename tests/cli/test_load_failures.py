"""Whatever stops a folder from being served ends in one clear line."""

import json
import shutil
import socket

import pytest
from support.hub import MODEL, serve_hub
from support.server import RIGGED_STOKER, error_line, run_stoker
from support.tiny import save_tiny_checkpoint

from stoker import LLM, StokerError


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("sharded"), shard_size="500KB")


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


def failure(model, *flags, **options):
    return error_line(run_stoker("serve", model, "--port", 0, *flags, **options))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_unsupported_architecture(folder):
    edit_config(folder, model_type="mamba", architectures=["MambaForCausalLM"])
    line = failure(folder)
    assert "MambaForCausalLM" in line
    assert "llama" in line


def test_a_missing_shard(folder):
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    assert f"{shard.name} is missing" in failure(folder)


def test_a_cut_off_shard(folder):
    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard.name} is cut off" in failure(folder)


def test_a_model_too_large_for_memory(folder, tmp_path):
    (tmp_path / "no-memory").touch()
    line = failure(folder, env={"SWITCHES": tmp_path}, program=RIGGED_STOKER)
    assert "the model needs" in line
    assert "is free" in line


@pytest.mark.parametrize("fault", [{"model_type": "mamba"}, {"intermediate_size": 256}])
def test_the_last_model_is_checked_before_anything_is_fetched_or_loaded(
    sharded, folder, tmp_path, fault
):
    edit_config(folder, **fault)
    (broken := tmp_path / "repository" / "broken").mkdir(parents=True)
    (broken / "config.pbtxt").write_text("{")
    with serve_hub(sharded) as hub:
        result = run_stoker(
            *("serve", sharded, MODEL, folder, "--port", 0, "--model-repository", broken.parent),
            env={"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0},
        )
    assert error_line(result).startswith(f"error: {folder}: ")
    assert "Loading" not in result.stderr
    assert "broken" not in result.stderr
    assert "config.json" in hub.downloads
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in failure(folder, "--port", port)


# The rest take the same way out of the command, so they are spared a process each.
@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"a": 1,}', "config.json is not valid JSON.* line 1"),
        ("config.json", b'{"a": "\xe9"}', "config.json is not valid JSON"),
        ("generation_config.json", b"[]", "must hold a JSON object"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "is not a valid tokenizer"),
        ("chat_template.jinja", b"{% for %}", "not valid Jinja"),
        ("model.safetensors.index.json", None, "only safetensors"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../a"}}', "not a file name"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(folder, name, content, words):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes(content)
    with pytest.raises(StokerError, match=words) as caught:
        LLM(folder)
    assert "\n" not in str(caught.value)


def test_a_config_that_does_not_describe_the_weights(folder):
    edit_config(folder, intermediate_size=256)
    with pytest.raises(StokerError, match=r"192.*config\.json implies.*256"):
        LLM(folder)


def test_an_adapter_is_not_left_out_silently(folder):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "acme/base"}')
    with pytest.raises(StokerError, match=r"holds a PEFT adapter.*--lora-modules"):
        LLM(folder)


def test_modelopts_own_file_is_read_before_weights_are_needed(folder):
    path = folder / "hf_quant_config.json"
    path.write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    LLM(folder, kv_cache_tokens=64, threads=1)
    path.write_text('{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}')
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(StokerError, match="quantised with modelopt are not supported"):
        LLM(folder)


@pytest.mark.parametrize(
    ("added", "removed", "words"),
    [
        ("adapter_config.json", None, "holds a PEFT adapter"),
        ("adapter_config.json", "config.json", "lacks peft_type"),
        ("hf_quant_config.json", None, "modelopt"),
    ],
)
def test_those_are_refused_on_the_hub_before_the_download(folder, tmp_path, added, removed, words):
    (folder / added).write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    if removed:
        (folder / removed).unlink()
    with serve_hub(folder) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        assert words in failure(MODEL, env=variables)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def compressed(**settings):
    return {"quant_method": "compressed-tensors", **settings}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes are not supported"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_algo": "NVFP4"}, "modelopt"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"bits": 5}}}, "bits 5"),
        ({"quant_method": "gptq"}, "lacks bits"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed(format="marlin-24"), "'marlin-24'"),
        (compressed(config_groups={"a": {"format": "lut-b"}}), "'lut-b'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compressed(transform_config={"config_groups": {"R4": {}}}), "transform_config"),
        ("gptq", "must be an object"),
    ],
)
def test_a_quantisation_that_we_lack_is_named_before_weights_are_needed(folder, settings, words):
    edit_config(folder, quantization_config=settings)
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(StokerError, match=words):
        LLM(folder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_model_len": 513}, "513 is more than the 512"),
        ({"max_model_len": 512, "kv_cache_tokens": 128}, "does not fit"),
        ({"kv_cache_tokens": 10**13}, "is free"),
        ({"revision": "v2"}, "is a folder"),
    ],
)
def test_options_that_cannot_be_met(sharded, options, words):
    with pytest.raises(StokerError, match=words):
        LLM(sharded, **options)


@pytest.mark.parametrize("path", ["./no/such", "~no-such-user/model", "/" + "x" * 300])
def test_a_folder_that_is_not_there(path):
    with pytest.raises(StokerError, match="there is no folder"):
        LLM(path)
