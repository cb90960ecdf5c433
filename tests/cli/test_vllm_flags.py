"""Command lines written for vLLM."""

import json
import logging
import shlex

import pytest
import typer
from support.hub import MODEL, serve_hub
from support.server import Server

from stoker import LLM, SamplingParams, StokerError
from stoker.backends import choice
from stoker.checkpoint.config import Config
from stoker.checkpoint.generation import GenerationDefaults
from stoker.checkpoint.loader import locate
from stoker.cli.main import app
from stoker.config.engine import EngineConfig
from stoker.runtime.model_plan import follow_quantization


@pytest.mark.parametrize(
    ("line", "models"),
    [
        ("--model m", {"m": ("m",)}),
        ("a --model=b c", {"a": ("a",), "b": ("b",), "c": ("c",)}),
        ("m --served-model-name a b --port 1", {"m": ("a", "b")}),
        ("--served_model_name=a b c --model m", {"m": ("a", "b", "c")}),
        ("m n --served-model-name a b", {"m": ("a",), "n": ("b",)}),
        ("--served-model-name a m", {"m": ("a",)}),
        ("m --api-key k n", {"m": ("m",), "n": ("n",)}),
        ("m --served-model-name a n --served-model-name b", {"m": ("a",), "n": ("b",)}),
        ("my_model --served-model-name --model", {"my_model": ("--model",)}),
        ("--port 1 -- --my_model", {"--my_model": ("--my_model",)}),
    ],
)
def test_models_and_their_names(parse, line, models):
    assert [(each.engine.model, each.names) for each in parse(line).models] == list(models.items())


def test_several_keys_after_one_flag_are_not_taken_for_models(parse, monkeypatch):
    served = []
    monkeypatch.setattr("stoker.entrypoints.serve.serve", lambda *given: served.append(given))
    app(["serve", "--api-key", "k", "l", "--model", "m"], standalone_mode=False)
    ((language, _, server),) = served
    assert ([each.names for each in language.models], server.api_keys) == ([("m",)], ("k", "l"))


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--max-model-len 8k", {"max_model_len": 8000}),
        (
            "--max_model_len=8K --max-num-batched-tokens 2.3k",
            {"max_model_len": 8192, "max_num_batched_tokens": 2300},
        ),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--kv-cache-dtype fp8", {}),
        ("--kv-cache-dtype u8", {"kv_cache_dtype": "u8"}),
        ("-tp 1 -pp=1 --data_parallel_size 1 --tokenizer m --load-format auto -q None", {}),
        ("--trust_remote_code --no-enable-chunked-prefill --swap-space 16 -O3", {}),
        ("--compilation-config.mode 3 --uvicorn-log-level warning --disable-log-requests", {}),
        ("--mm-processor-kwargs.size.edge 9", {"mm_processor_kwargs": {"size": {"edge": 9}}}),
        ("--enforce-eager --seed 0", {"static_shapes": False, "seed": 0}),
        ("--scheduling-policy fcfs", {}),
        ("--scheduling-policy priority", {"scheduling_policy": "priority"}),
        ("--task embed", {"runner": "pooling"}),
        ("--runner pooling --convert embed", {"runner": "pooling"}),
        ("--task classify", {"runner": "pooling", "convert": "classify"}),
        ("--task score", {"runner": "pooling", "convert": "classify"}),
        ("""--hf_overrides '{"a": 1}'""", {"runner": "pooling", "hf_overrides": {"a": 1}}),
        ("--hf-overrides {}", {}),
        ("--tool-call-parser llama3_json", {"tool_call_parser": "llama3_json"}),
    ],
)
def test_flags_that_are_followed_or_neutral(parse, flags, settings):
    assert parse(f"m {flags}").models[0].engine == EngineConfig(
        model="m", override_generation_config={}, **settings
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 2", "--tensor-parallel-size other than 1 is not supported.*stoker route"),
        ("-dp 2 --rope-scaling.factor 4", "--data-parallel-size.*--rope-scaling"),
        ("--enable-lora --lora-target-modules o_proj", "--lora-target-modules is not supported"),
        ("--tokenizer other", "--tokenizer is not supported"),
        ("--task generate --runner pooling", "disagree"),
        ("--runner generate --convert classify", "disagree"),
        ("--override-generation-config {", "not valid JSON"),
        ("--override-generation-config []", "must be a JSON object"),
        ("--limit-mm-per-prompt.images 1", "takes image, video and audio, not 'images'"),
        ("--limit-mm-per-prompt.image -1", "image must be 0 or more"),
        ("--max-model-len 0k", "positive integer"),
    ],
)
def test_what_would_change_answers_is_refused_by_name(parse, flags, words):
    with pytest.raises(StokerError, match=words):
        parse(f"m {flags}")


@pytest.mark.parametrize("flags", ["--max-model-len 8q", "--kv-cache-dtype x", "--task reward"])
def test_a_malformed_value(parse, flags):
    with pytest.raises(typer.BadParameter, match=flags.split()[1]):
        parse(f"m {flags}")


def test_a_config_file_of_vllms(parse, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (path := tmp_path / "vllm.yaml").write_text(
        "model: m\ntensor_parallel_size: 1\ntrust-remote-code: true\nmax-model-len: 4K\n"
        "limit-mm-per-prompt: {image: 0}\noverride-generation-config: {top_k: 5}\n"
    )
    engine = parse(f"--config {path}").models[0].engine
    assert (engine.max_model_len, engine.override_generation_config) == (4096, {"top_k": 5})
    assert "no effect here: --trust-remote-code" in caplog.text
    assert engine.max_images == 0


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("", 100),
        ("--language-model-only", 0),
        ("--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 1", 0),
        ("--limit-mm-per-prompt image=4,video=0", 4),
        ("""--limit-mm-per-prompt '{"image": {"count": 5, "width": 512}, "audio": 0}'""", 5),
        ("""--limit-mm-per-prompt '{"video": 0}'""", 100),
    ],
)
def test_the_limit_on_images(parse, flags, count):
    assert parse(f"m {flags}").models[0].engine.max_images == count


def test_a_whole_command_line_serves(tiny_llama, tmp_path):
    line = (
        f"--model {MODEL} --served-model-name a b -tp 1 --trust-remote-code --max-model-len 0.1k "
        f"--enable-auto-tool-choice --seed 1 --quantization fp8 --download-dir {tmp_path}/hub "
        "--override-generation-config '{\"max_new_tokens\": 3}'"
    )
    with serve_hub(tiny_llama) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        with Server(*shlex.split(line), env=variables) as server:
            assert {m.id: m.max_model_len for m in server.client.models.list()} == {
                "a": 100,
                "b": 100,
            }
            body = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
            reply = server.post("/v1/chat/completions", model="b", **body)
            assert reply.json["usage"]["completion_tokens"] == 3
    assert list((tmp_path / "hub").rglob("model.safetensors"))


def test_a_seed_repeats_a_run_but_no_answer_within_it(tiny_llama):
    def run(seed):
        llm = LLM(tiny_llama, seed=seed, backend="native", threads=1, kv_cache_tokens=512)
        params = [
            SamplingParams(n=2, ignore_eos=True, max_tokens=12, seed=s) for s in (None, None, 7)
        ]
        answers = llm.generate(["a"] * 3, params, use_tqdm=False)
        return [tuple(choice.token_ids) for answer in answers for choice in answer.outputs]

    first, other = run(0), run(1)
    assert run(0) == first
    assert len({*first, *other[:4]}) == 10
    assert other[4:] == first[4:]


def test_default_sampling_is_chosen_and_overridden(tmp_path):
    own = GenerationDefaults(frozenset([2]), {"temperature": 0.6, "top_k": 20}, 9)
    assert own.with_choices("auto", {}) == own
    assert own.with_choices("vllm", {}) == GenerationDefaults(frozenset([2]), {}, None)
    assert own.with_choices("auto", {"top_k": 5}).sampling == {"temperature": 0.6, "top_k": 5}
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 0.5}))
    assert own.with_choices(str(tmp_path), {}).sampling == {"top_p": 0.5}
    for overrides, words in (({"num_beams": 2}, "not num_beams"), ({"top_p": 7}, "top_p")):
        with pytest.raises(StokerError, match=words):
            own.with_choices("auto", overrides)


def test_quantization_must_fit_the_checkpoint():
    def follow(asked, config):
        return follow_quantization(EngineConfig(quantization=asked), config).weights

    awq, plain = Config({"quantization_config": {"quant_method": "awq"}}), Config({})
    assert (follow("awq_marlin", awq), follow("fp8", plain)) == (None, "int8")
    with pytest.raises(StokerError, match="is gptq, but the checkpoint's is awq"):
        follow("gptq", awq)
    with pytest.raises(StokerError, match="not quantised; --weights"):
        follow("bitsandbytes", plain)


def test_dtype_says_what_it_costs_and_needs_no_pytorch(tiny_llama, monkeypatch, caplog):
    def settled(**options):
        return choice.settle_backend(EngineConfig(device="cpu", **options), locate(str(tiny_llama)))

    assert settled(dtype="bfloat16").backend == "torch"
    assert "--dtype bfloat16 selects PyTorch" in caplog.text
    monkeypatch.setattr(choice, "find_spec", lambda _: None)
    assert settled(dtype="bfloat16") == settled()
    assert "--dtype bfloat16 is ignored" in caplog.text


def test_the_pooling_runner_makes_a_language_model_an_embedder(tiny_llama):
    with Server(tiny_llama, "--runner", "pooling") as server:
        (answer,) = server.post("/v1/embeddings", input="a").json["data"]
        assert len(answer["embedding"]) == 128


@pytest.mark.parametrize(
    "line",
    [
        "m --allowed-media-domains a.example B.example",
        "--allowed-media-domains a.example b.example --model m",
        "--allowed-media-domains a.example,b.example m",
        """m --allowed-media-domains '["a.example", "b.example"]'""",
    ],
)
def test_the_hosts_of_images(parse, monkeypatch, line):
    served = []
    monkeypatch.setattr("stoker.entrypoints.serve.serve", lambda *given: served.extend(given))
    app(["serve", *shlex.split(line)], standalone_mode=False)
    language, _, config = served
    assert [model.engine.model for model in language.models] == ["m"]
    assert config.allowed_media_domains == ("a.example", "b.example")
