"""Every family and weight format gives the tokens of `stoker serve`, in each host's own engine.

A host is imported once and then forked for each checkpoint, since its imports take most of a start.
"""

import json
from functools import partial

import pytest
from support import quantized
from support.families import FAMILIES
from support.gguf_files import save_llama_gguf
from support.hosts import KINDS, own_tokens, run_script
from support.tiny import random_tokens, save_tiny_checkpoint
from support.vision import VISION_FAMILIES, save_vision_checkpoint

pytestmark = pytest.mark.hosts

COUNT = 6
PROMPT = [token for token in random_tokens(120) if token > 10][:90]  # with no image's token
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
QUANTIZED = {
    "gptq": (quantized.gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "fp8": (quantized.fp8, {"quant_method": "fp8"}),
    "compressed-tensors": (
        partial(quantized.compressed, layout="pack-quantized", **INT4),
        quantized.compressed_config("pack-quantized", **INT4),
    ),
}
SETTINGS = {
    "int6": {"weights": "int6"},
    "int5": {"weights": "int5"},
    "int4": {"weights": "int4"},
    "uncalibrated": {"weights": "int4", "calibration": False, "kv_cache_dtype": "u8"},
}
BY_TYPE = {family.get("model_type", "llama"): name for name, family in FAMILIES.items()}
GROUPS = {
    "formats": [*QUANTIZED, *SETTINGS, "gguf"],
    **{f"families{part}": list(BY_TYPE.values())[part::3] for part in range(3)},
    "towers": [f"{name} with its tower" for name in VISION_FAMILIES],
}

_ENGINES = {
    "vllm": """
import vllm.v1.engine.core, vllm.v1.engine.llm_engine
from vllm import LLM, SamplingParams

def answers(model):
    llm = LLM(model, max_num_seqs=2, num_gpu_blocks_override=16)
    for _ in range(2):
        (result,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0,
            max_tokens=count, min_tokens=count), use_tqdm=False)
        yield list(result.outputs[0].token_ids), result.num_cached_tokens
""",
    "sglang": """
import multiprocessing
from sglang.srt.entrypoints.engine import Engine
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda *_, **__: None

def answers(model):
    engine = Engine(model_path=model, max_running_requests=2, max_total_tokens=512)
    for _ in range(2):
        result = engine.generate(input_ids=prompt, sampling_params={"temperature": 0,
            "max_new_tokens": count, "min_new_tokens": count})
        yield result["output_ids"], result["meta_info"]["cached_tokens"]
    engine.shutdown()
""",
}
_EACH = """
import gc, json, os, sys, traceback
import stoker.plugins.runner

cases, prompt, count = map(json.loads, sys.argv[1:])
gc.freeze()
for number, (name, model, settings) in enumerate(cases):
    if os.fork() == 0:
        os.environ.update({f"STOKER_{key.upper()}": str(each) for key, each in settings.items()})
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] += str(number)
        try:
            found = list(answers(model))
        except BaseException:
            found = traceback.format_exc()[-1000:]
        print("\\nfound", json.dumps([name, found]), flush=True)
        os._exit(0)
    os.wait()
"""


def save_case(name, folder, tiny_llama):
    if name in SETTINGS:
        return tiny_llama
    if name in QUANTIZED:
        return quantized.save_twins(tiny_llama, folder, *QUANTIZED[name])[0]
    if name == "gguf":
        folder.mkdir()
        return save_llama_gguf(folder / "tiny-Q4_0.gguf", tiny_llama, "Q4_0")
    if name in FAMILIES:
        return save_tiny_checkpoint(folder, **FAMILIES[name])
    return save_vision_checkpoint(folder, name.split()[0])


@pytest.fixture(scope="module", params=GROUPS)
def cases(request, tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp(request.param)
    return [
        (name, str(save_case(name, folder / str(number), tiny_llama)), SETTINGS.get(name, {}))
        for number, name in enumerate(GROUPS[request.param])
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_tokens_and_then_a_cache_hit(cases, kind, tmp_path):
    script, arguments = _ENGINES[kind] + _EACH, map(json.dumps, (cases, PROMPT, COUNT))
    printed = run_script(kind, tmp_path, script, *arguments, VLLM_ENABLE_V1_MULTIPROCESSING=0)
    lines = (line for line in printed.splitlines() if line.startswith("found "))
    found = dict(json.loads(line.removeprefix("found ")) for line in lines)
    wrong = {}
    for name, model, settings in cases:
        (tokens,) = own_tokens(model, [PROMPT], COUNT, **settings)
        if found.get(name) != [[tokens, 0], [tokens, 64]]:
            wrong[name] = f"{name}: {found.get(name, printed[-3000:])}, not {tokens}"
    assert not wrong, "\n".join(wrong.values())
